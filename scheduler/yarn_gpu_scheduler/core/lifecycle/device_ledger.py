"""Assigns GPUs to a gang whose workers are all ready."""

from collections.abc import Sequence, Set
from dataclasses import replace
from typing import NamedTuple

from yarn_gpu_scheduler.core.cluster.cluster import Cluster
from yarn_gpu_scheduler.core.model import messages
from yarn_gpu_scheduler.core.model.jobs import Allocation, Attempt, Gpu, Job


class StartProblem(NamedTuple):
    """Why a gang that is ready cannot start."""

    worker: int
    message: str
    # The node has a fault. Otherwise the node only does not suit this job.
    faulty: bool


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
        if not job.request.size.gpus:
            return [()] * job.workers
        nodes, workers = self._cluster.nodes, list(zip(allocation.nodes, visible, strict=True))
        for node, seen in workers:
            nodes.learn(node, seen)
        for worker, (node, seen) in enumerate(workers):
            if nodes.gpus_suit(node, job.request.constraints) is False:
                return StartProblem(worker, messages.wrong_gpus(node, seen), faulty=False)
        unfit = {
            gpu.uuid: problem
            for seen in visible
            for gpu in seen
            if (gpu.defect or gpu.occupied) and (problem := self._problem(gpu, allocation))
        }
        counts = [size.gpus for size in job.worker_sizes]
        pinned_devices = self._cluster.pinned_devices
        closed = pinned_devices.closed_to(job, (gpu.uuid for seen in visible for gpu in seen))
        taken = self._owned | closed | unfit.keys() if unfit or closed else self._owned
        chosen = choose_gpus(counts, visible, taken)
        if wanted := pinned_devices.wanted():
            spare = choose_gpus(counts, visible, taken | wanted)
            chosen = spare if list(map(len, spare)) == counts else chosen
        if job.request.devices and list(map(len, chosen)) != counts:
            fit = {gpu.uuid for seen in visible for gpu in seen} - unfit.keys()
            if fit.issuperset(job.request.devices):
                return StartProblem(0, "Another job took the GPUs that it may use.", faulty=False)
        start_problem = None
        for worker, (node, seen) in enumerate(workers):
            short = counts[worker] - len(chosen[worker])
            if unfit or short:
                problems = [f"{gpu.uuid} {unfit[gpu.uuid]}" for gpu in seen if gpu.uuid in unfit]
                self._mark(node, len(seen), counts[worker], problems, now_s)
                if short and not start_problem:
                    message = messages.missing_gpus(
                        node, counts[worker], short, len(seen), problems
                    )
                    start_problem = StartProblem(worker, message, faulty=True)
        return start_problem or chosen

    def _problem(self, gpu: Gpu, allocation: Allocation) -> str:
        ours = gpu.uuid in self._owned or self._freed_s.get(gpu.uuid, -1) >= allocation.start_s - 10
        return gpu.defect or ("" if ours else gpu.occupied)

    def _mark(self, node: str, seen: int, needed: int, problems: list[str], now_s: float) -> None:
        """Counts the node as having fewer GPUs, so that later gangs are not sent there in vain."""
        if (facts := self._cluster.nodes.facts.get(node)) is None:
            return
        counted = facts.total.gpus + facts.lost_gpus
        # A worker that sees exactly its share may be isolated, so it cannot tell that GPUs are
        # missing.
        missing = 0 if seen == needed else max(0, counted - seen)
        lost = min(counted, missing + len(problems))
        if missing:
            problems = [*problems, f"NVML shows only {seen}"]
        if problems:
            self._cluster.health.lose_gpus(node, lost, "; ".join(problems[:3]), now_s)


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
