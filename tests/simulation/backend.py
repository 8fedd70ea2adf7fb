"""The modelled YARN, as the scheduler and a master call it."""

import math
from dataclasses import replace

from simulation import storage, yarn
from simulation.storage import MemoryStore
from yarn_gpu.containers import assignments
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.storage.store import OutageError
from yarn_gpu_scheduler.backends.backend import Ending
from yarn_gpu_scheduler.core.model.events import NodeReport
from yarn_gpu_scheduler.files.stores import Stores

# The real backend also calls a node down once YARN has not heard it for a while.
_QUIET_NODE_S = 10


class Backend:
    def __init__(self, world, settings):
        self._world, self._yarn = world, world.yarn
        self.settings = replace(settings, master=yarn.MASTER)
        # The labels that this scheduler has written or read.
        self._labels = {}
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
        """A limit that the real backend could not see is ignored."""
        return not (self._yarn.shows_master_limit and self._yarn.masters_are_at_limit(spare=1))

    def application_lifetime_s(self, queue):
        return math.inf

    def file_versions(self, task):
        self._world.clock.block(0.01)
        return self._world.runtime_version

    def relabel(self, application_id, label):
        self._world.clock.block(0.05)
        if not self._world.network.reaches(self._world.clock.process.host, storage.HOST):
            raise OutageError("The NameNode does not answer.")
        self._labels[application_id] = self._yarn.applications[application_id].label = label

    def read_label(self, application_id):
        self._world.clock.block(0.05)
        return self._labels.setdefault(
            application_id, self._yarn.applications[application_id].label
        )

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
            world.harm(0, *(place.node for place in launch.declared))
            raise YarnGpuError("skein's driver died before it answered.")
        return application_id

    def applications(self, expected=()):
        self._reach()
        listed = {
            key: self._labels.get(key, application.launch.label)
            for key, application in self._yarn.applications.items()
            if not (application.ending or self._yarn.recovering)
        }
        # The answer is old by the time that it is read.
        self._world.clock.block(0.05)
        return listed

    def kill(self, application_id):
        self._world.promises.kill_sent(self._yarn.applications[application_id])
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

    def request(self, slot):
        self._world.promises.requested(self._application, slot)
        self._world.clock.block(0.01)
        return self._world.yarn.request(self._application, slot)

    def assign(self, name, assignment):
        self._world.clock.block(0.005)
        container = self._application.workers[name]
        if assignment:
            self._world.promises.assigned(container, assignment)
            container.worker = assignment.worker
        container.message = assignments.encode(assignment)

    def poll(self, workers):
        """The model's news names each container where the real ones name a worker."""
        news = (event for event in self._application.news if event.worker in workers)
        return [replace(event, worker=workers[event.worker]) for event in news]

    def kill(self, name):
        self._world.yarn.finish(self._application.workers[name], "Killed.", exited=False)

    def show_job(self, job_id):
        pass
