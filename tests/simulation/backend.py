"""The modelled YARN, as the scheduler and a master call it."""

from dataclasses import replace

from simulation import yarn
from simulation.storage import MemoryStore
from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.backends.backend import Ending
from yarn_gpu_scheduler.core.model.events import NodeReport
from yarn_gpu_scheduler.files.stores import Stores

# The real backend also calls a node down once YARN has not heard it for a while.
_QUIET_NODE_S = 10


class Backend:
    def __init__(self, world, settings):
        self._world, self._yarn = world, world.yarn
        self.settings = replace(settings, master=yarn.MASTER)
        self.stores = Stores(opener=lambda url: MemoryStore(world.storage, url))

    def _reach(self, *, driver=False):
        world = self._world
        world.clock.block(0.002 + world.rng.random() * (0.5 if driver else 0.02))
        if not world.network.reaches(world.clock.process.host, yarn.HOST):
            raise YarnGpuError("The ResourceManager does not answer.")
        if driver and (self._yarn.driver_down or self._yarn.recovering):
            raise YarnGpuError("skein's driver got no answer.")

    def nodes(self):
        self._reach()
        quiet_s = self._world.clock.now_s - _QUIET_NODE_S
        return [
            NodeReport(
                node.name,
                node.total,
                self._yarn.used(node),
                problem="YARN has lost it." if node.lost or node.heard_s < quiet_s else "",
            )
            for node in self._yarn.nodes.values()
            if not self._yarn.recovering
        ]

    def headroom(self):
        return {}

    def has_spare_master(self, queue):
        """Always, as where the limit is one that the real backend cannot see."""
        return True

    def launch(self, launch):
        world = self._world
        world.promises.launched(launch)
        self._reach(driver=True)
        application_id = self._yarn.submit(launch)
        world.moment("launch", world.clock.process)
        world.clock.block(world.rng.random() / 2)
        if self._yarn.launches_to_lose:
            self._yarn.launches_to_lose -= 1
            world.count("launch answer lost", application_id)
            world.harm(0, *launch.nodes)
            raise YarnGpuError("skein's driver died before it answered.")
        return application_id

    def applications(self, expected=()):
        self._reach()
        listed = {
            key: application.launch.label
            for key, application in self._yarn.applications.items()
            if not (application.ending or self._yarn.recovering)
        }
        # The answer is old by the time that it is read.
        self._world.clock.block(0.05)
        return listed

    def kill(self, application_id):
        self._reach(driver=True)
        self._world.promises.killed(self._yarn.applications[application_id])
        self._yarn.end(self._yarn.applications[application_id], "KILLED", exited=False)

    def ending(self, application_id):
        self._reach()
        ending = self._yarn.applications[application_id].ending
        if self._yarn.recovering:
            return Ending(f"YARN no longer knows {application_id}.", False)
        return Ending(*ending or ("RUNNING", False))

    def explain_delay(self, application_id, wanted):
        self._reach()
        unplaced = not self._yarn.applications[application_id].master.granted
        return "Masters hold all they may." * (unplaced and self._yarn.masters_are_at_limit())


class Containers:
    def __init__(self, world, container):
        self._world, self._application = world, container.application
        self.application_id = container.application.id
        self.node = self.host = container.node.name

    def request(self, worker, slot, env):
        self._world.promises.requested(self._application, slot)
        self._world.clock.block(0.01)
        self._world.yarn.request(self._application, worker, slot, env)

    def poll(self):
        return list(self._application.news)
