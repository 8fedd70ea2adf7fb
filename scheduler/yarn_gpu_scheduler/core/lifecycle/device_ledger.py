"""Assigns GPUs to a gang whose workers are all ready."""

from collections.abc import Sequence, Set
from dataclasses import replace
from typing import NamedTuple

from yarn_gpu.gpu.device_lists import is_mig_instance
from yarn_gpu_scheduler.core.cluster.cluster import Cluster
from yarn_gpu_scheduler.core.model import messages
from yarn_gpu_scheduler.core.model.gangs import group_of_each_worker
from yarn_gpu_scheduler.core.model.jobs import Allocation, Attempt, Gpu, Job


class StartProblem(NamedTuple):
    """Why a gang that is ready cannot start."""

    worker: int
    message: str
    # It counts as a failed start. Otherwise the job is only placed again.
    faulty: bool


class _View(NamedTuple):
    """What one worker has found on its node."""

    node: str
    needed: int
    # How many GPUs the node is said to have.
    counted: int
    # The devices that the worker sees, without the MIG instances that no job may be given.
    offered: Sequence[Gpu]
    # By UUID, what keeps a device from being used.
    unfit: dict[str, str]
    # YARN has picked the worker's devices, and denies it all others.
    is_isolated: bool

    @property
    def problems(self) -> list[str]:
        return [f"{uuid} {problem}" for uuid, problem in self.unfit.items()]


class DeviceLedger:
    """Records which GPUs running attempts own, so that no GPU is given to two of them."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._owned = cluster.pinned_devices.owned
        # When each GPU was last freed. A worker may have seen it while our job still used it.
        self._freed_s: dict[str, float] = {}

    def own(self, attempt: Attempt) -> None:
        self._owned.update(_uuids(attempt))

    def free(self, attempt: Attempt, now_s: float) -> None:
        self._owned.difference_update(uuids := _uuids(attempt))
        self._freed_s.update(dict.fromkeys(uuids, now_s))

    def assign(
        self, job: Job, allocation: Allocation, visible: Sequence[Sequence[Gpu]], now_s: float
    ) -> list[tuple[Gpu, ...]] | StartProblem:
        counts = [slot.size.gpus for slot in allocation.slots]
        if not any(counts):
            return [()] * len(counts)
        nodes = self._cluster.nodes
        # What a worker with no GPU sees says nothing about its node.
        views = {
            worker: self._view(allocation, slot.node, visible[worker], counts[worker])
            for worker, slot in enumerate(allocation.slots)
            if counts[worker]
        }
        for view in views.values():
            nodes.learn(view.node, view.offered)
        groups = group_of_each_worker(job.request.groups, len(counts))
        for worker, view in views.items():
            if nodes.gpus_suit(view.node, groups[worker].constraints) is False:
                message = messages.wrong_gpus(view.node, view.offered)
                return StartProblem(worker, message, faulty=False)
        chosen = self._choose(job, counts, visible, list(views.values()))
        if job.request.devices and list(map(len, chosen)) != counts:
            fit = {
                g.uuid for view in views.values() for g in view.offered if g.uuid not in view.unfit
            }
            if fit.issuperset(job.request.devices):
                return StartProblem(0, "Another job took the GPUs that it may use.", faulty=False)
        start_problem = None
        for worker, view in views.items():
            short = view.needed - len(chosen[worker])
            if view.unfit or short:
                is_closed = self._report_lost_gpus(view, now_s)
                if short and not start_problem:
                    message = messages.missing_gpus(
                        view.node, view.needed, short, len(view.offered), view.problems
                    )
                    # The job cannot be sent back to a node that was closed, so it pays nothing.
                    start_problem = StartProblem(worker, message, faulty=not is_closed)
        return start_problem or chosen

    def _view(self, allocation: Allocation, node: str, seen: Sequence[Gpu], needed: int) -> _View:
        report = self._cluster.health.reports.get(node)
        counted = report.total.gpus if report else 0
        whole = [gpu for gpu in seen if not is_mig_instance(gpu.uuid)]
        has_plugin = report is not None and report.has_gpu_plugin and len(whole) <= needed
        # A node whose count of GPUs leaves out its instances keeps them from all jobs.
        offered = whole if has_plugin or 0 < counted <= len(whole) else seen
        unfit = {
            gpu.uuid: problem
            for gpu in offered
            if (gpu.defect or gpu.occupied) and (problem := self._problem(gpu, allocation))
        }
        if has_plugin:
            cause = "is a MIG instance, but YARN's plugin grants only whole GPUs"
            unfit |= {gpu.uuid: cause for gpu in seen if is_mig_instance(gpu.uuid)}
        # A firewall may keep the node from saying that it has the plugin.
        is_isolated = has_plugin or len(seen) == needed < counted
        return _View(node, needed, counted, offered, unfit, is_isolated)

    def _choose(
        self, job: Job, counts: list[int], visible: Sequence[Sequence[Gpu]], views: list[_View]
    ) -> list[tuple[Gpu, ...]]:
        pinned_devices = self._cluster.pinned_devices
        uuids = [gpu.uuid for seen in visible for gpu in seen]
        closed = pinned_devices.closed_to(job, uuids).union(*(view.unfit for view in views))
        if instances := set(filter(is_mig_instance, uuids)):
            # A process can use only one instance, and NCCL cannot join two.
            usable = (gpu.uuid for view in views for gpu in view.offered if sum(counts) == 1)
            closed |= instances.difference(usable)
        taken = self._owned | closed if closed else self._owned
        chosen = choose_gpus(counts, visible, taken)
        # A whole GPU is better than an instance, and one that no other job waits for is best.
        wanted = pinned_devices.wanted()
        for avoided in filter(None, (instances, wanted, wanted and wanted | instances)):
            spare = choose_gpus(counts, visible, taken | avoided)
            chosen = spare if list(map(len, spare)) == counts else chosen
        return chosen

    def _problem(self, gpu: Gpu, allocation: Allocation) -> str:
        ours = gpu.uuid in self._owned or self._freed_s.get(gpu.uuid, -1) >= allocation.start_s - 10
        return gpu.defect or ("" if ours else gpu.occupied)

    def _report_lost_gpus(self, view: _View, now_s: float) -> bool:
        """Counts the node as having fewer GPUs, so that later gangs are not sent there in vain.

        Returns True if the node now takes no job that needs a GPU.
        """
        seen, problems = len(view.offered), view.problems
        if seen < (view.needed if view.is_isolated else view.counted):
            problems.append(f"NVML shows only {seen}")
        if not (problems and view.counted):
            return False
        health, cause = self._cluster.health, "; ".join(problems[:3])
        if view.is_isolated:
            health.lose_all_gpus(view.node, cause, now_s)
        else:
            health.lose_gpus(view.node, view.counted - seen + len(view.unfit), cause, now_s)
        return view.is_isolated


def choose_gpus(
    counts: Sequence[int], visible: Sequence[Sequence[Gpu]], taken: Set[str]
) -> list[tuple[Gpu, ...]]:
    """Chooses up to `counts` GPUs for each worker, from those that it sees and nobody has taken.

    Where YARN isolates GPUs, a worker sees exactly its own, so the same rule works there.
    """
    given: set[str] = set()
    chosen = []
    for count, gpus in zip(counts, visible, strict=True):
        indexes = {gpu.uuid: index for index, gpu in enumerate(gpus)}
        free = [index for uuid, index in indexes.items() if uuid not in taken and uuid not in given]
        if 0 < count < len(free) and all(len(gpu.near) == len(gpus) for gpu in gpus):
            free = _closest(count, free, [gpu.near for gpu in gpus])
        picked = [gpus[index] for index in free[:count]]
        chosen.append(
            tuple([_without_context(gpu) if gpu.near or gpu.occupied else gpu for gpu in picked])
        )
        given.update([gpu.uuid for gpu in picked])
    return chosen


def _without_context(gpu: Gpu) -> Gpu:
    """Drops the fields that are true only for the report that the GPU came in."""
    return replace(gpu, near=(), occupied="")


def _closest(count: int, free: list[int], near: list[tuple[int, ...]]) -> list[int]:
    """Returns the group of GPUs that are closest to each other.

    Among equal groups it takes the farthest from the other GPUs, so that those stay close together.
    """

    def grown_from(seed: int) -> list[int]:
        group = [seed]
        while len(group) < count:
            others = (index for index in free if index not in group)
            group.append(min(others, key=lambda index: sum(near[index][g] for g in group)))
        return sorted(group)

    def spread(group: list[int]) -> tuple[int, int]:
        inside = sum(near[a][b] for a in group for b in group if a != b)
        return inside, -sum(near[a][b] for a in group for b in free if b not in group)

    return min(map(grown_from, free), key=spread)


def _uuids(attempt: Attempt) -> list[str]:
    return [gpu.uuid for gpus in attempt.gpus for gpu in gpus]
