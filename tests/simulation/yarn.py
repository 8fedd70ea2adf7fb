"""A model of YARN: a ResourceManager that knows only what its nodes have been able to tell it."""

import math
import signal
from dataclasses import dataclass, field

from simulation.clock import Process
from yarn_gpu.containers.interface import ContainerExited, ContainerGranted
from yarn_gpu.v1.job_pb2 import END_REASON_UNSPECIFIED
from yarn_gpu_scheduler.core.model.resources import NOTHING, Resources

HOST = "rm"
MASTER = Resources(0, 1, 512)


@dataclass(eq=False)
class Node:
    name: str
    total: Resources
    gpus: list[str]
    # By other applications.
    crowd: Resources = NOTHING
    broken_gpus: list[str] = field(default_factory=list)
    # Its NodeManager is dead. Containers outlive that.
    unmanaged: int = 0
    heard_s: float = 0
    lost: bool = False


@dataclass(eq=False)
class Application:
    id: str
    launch: object
    submit_s: float
    label: str
    # None until it has ended: YARN's words, and whether the master was seen to exit.
    ending: tuple[str, bool] | None = None
    master: "Container | None" = None
    # Every worker's container that it has asked for, and the allocations that it has served.
    workers: list = field(default_factory=list)
    served: list = field(default_factory=list)
    # What its master has learnt, and has yet to.
    news: list = field(default_factory=list)
    unsent: list = field(default_factory=list)


@dataclass(eq=False)
class Container:
    application: Application
    # None for the master.
    worker: int | None
    size: Resources
    node: Node | None = None
    # A worker's position among all the containers that its application has asked for.
    name: int = 0
    # What its master has left for it.
    message: bytes = b""
    # How many workers it has had before its current process.
    earlier: int = 0
    gpus: list[str] = field(default_factory=list)
    process: Process | None = None
    # A worker's, for its current round.
    context: object = None
    library: object = None
    granted: bool = False
    # The ResourceManager counts it as gone. Its node ends it once it hears of that.
    finished: bool = False
    signalled: bool = False
    exit_reason: int = END_REASON_UNSPECIFIED

    @property
    def running(self):
        return self.process is not None and not self.process.dead


class Yarn:
    def __init__(self, world, nodes, gpu_mode, expiry_s):
        """`gpu_mode` is "isolates", "counts" or "ignores"."""
        self.world, self.gpu_mode, self._expiry_s = world, gpu_mode, expiry_s
        self.nodes = {node.name: node for node in nodes}
        self.applications = {}
        self.containers = []
        # Just after a restart it answers, but lists nothing.
        self.recovering = 0
        # skein's driver, through which the scheduler launches and kills.
        self.driver_down = 0
        self.launches_to_lose = 0
        # Its nodes report exits, but are slow to obey a kill.
        self.sluggish = False
        self.max_masters = math.inf
        self.shows_master_limit = False
        self._due = False

    def submit(self, launch):
        application = Application(
            f"application_{len(self.applications) + 1}",
            launch,
            self.world.clock.now_s,
            launch.label,
        )
        self.applications[application.id] = application
        application.master = Container(application, None, MASTER)
        self.containers.append(application.master)
        self.stir()
        return application.id

    def request(self, application, slot):
        size = Resources(slot.resources.gpus, slot.resources.cpus, slot.resources.memory_mib)
        container = Container(
            application, -1, size, self.nodes[slot.node], len(application.workers)
        )
        container.finished = application.ending is not None
        application.workers.append(container)
        self.containers.append(container)
        self.stir()
        return container.name

    def used(self, node):
        used = node.crowd
        for container in self.containers:
            if container.node is node and container.granted and not container.finished:
                used = used.plus(container.size)
        return used._replace(gpus=0) if self.gpu_mode == "ignores" else used

    def masters_are_at_limit(self, spare=0):
        masters = (c for c in self.containers if c.worker is None and c.granted and not c.finished)
        return sum(1 for _ in masters) + spare >= self.max_masters

    def end(self, application, words, *, exited):
        if application.ending is None:
            application.ending = (words, exited)
            for container in (application.master, *application.workers):
                container.finished = True
            self.stir()

    def finish(self, container, words, *, exited, reason=END_REASON_UNSPECIFIED):
        if container.worker is None:
            self.end(container.application, words, exited=exited)
        elif not container.finished:
            container.finished = True
            event = ContainerExited(container.name, words, reason, confirmed=exited)
            container.application.unsent.append(event)
            self.stir()

    def forget_all(self):
        """A restart with no recovery."""
        for application in self.applications.values():
            application.unsent.clear()
            self.end(application, "YARN no longer knows it.", exited=False)

    def stir(self):
        if not self._due:
            self._due = True
            self.world.clock.after(self.world.rng.uniform(0.05, 0.6), self.heartbeat)

    def heartbeat(self):
        self._due = False
        now_s, reaches = self.world.clock.now_s, self.world.network.reaches
        if self.recovering or (HOST,) in self.world.network.cuts:
            for node in self.nodes.values():
                node.heard_s = now_s
            return
        for node in self.nodes.values():
            if not node.unmanaged and reaches(node.name, HOST):
                node.heard_s, node.lost = now_s, False
            node.lost |= now_s - node.heard_s > self._expiry_s
        for container in list(self.containers):
            self._advance(container, now_s)
        for application in self.applications.values():
            master = application.master
            if application.unsent and not master.finished and reaches(master.node.name, HOST):
                application.news += application.unsent
                application.unsent.clear()

    def _advance(self, container, now_s):
        node = container.node
        if container.finished and not container.running:
            self.containers.remove(container)
        elif not container.granted:
            self._grant(container, now_s)
        elif node.lost:
            self.finish(container, "Container released on a *lost* node.", exited=False)
        elif node.heard_s < now_s:
            pass
        elif container.finished:
            self.terminate(container)
        elif container.process is None:
            self._launch(container)
        elif container.process.dead:
            self.finish(container, "It exited.", exited=True, reason=container.exit_reason)

    def _grant(self, container, now_s):
        if container.worker is None and self.masters_are_at_limit():
            return
        nodes = [container.node] if container.node else list(self.nodes.values())
        fits = [
            node
            for node in nodes
            if node.heard_s == now_s and node.total.minus(self.used(node)).holds(container.size)
        ]
        if fits:
            container.node, container.granted = self.world.rng.choice(fits), True
            if container.worker is not None:
                container.application.unsent.append(ContainerGranted(container.name))
            self.stir()

    def _launch(self, container):
        node = container.node
        container.gpus = node.gpus
        if self.gpu_mode == "isolates":
            taken = {g for c in self.containers if c.running for g in c.gpus}
            container.gpus = [gpu for gpu in node.gpus if gpu not in taken][: container.size.gpus]
            if len(container.gpus) < container.size.gpus:
                return
        self.start_process(container)

    def start_process(self, container):
        node, world = container.node, self.world
        role = "master" if container.worker is None else f"worker {container.worker}"
        name = f"{role} of {container.application.label}"
        container.process = Process(world.clock, name, node.name)
        container.process.container = container
        container.process.on_exit.append(self.stir)
        world.start_container(container)

    def terminate(self, container):
        process = container.process
        if not (container.signalled or self.sluggish):
            container.signalled = True
            if handler := process.signal_handlers.get(signal.SIGTERM):
                process.call_soon(handler)
            self.world.clock.after(0.25, process.kill)
