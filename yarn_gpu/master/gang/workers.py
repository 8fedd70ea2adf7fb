"""What the master knows of each worker, and what it says of one that is late or lost."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from yarn_gpu.containers.events import ContainerExited
from yarn_gpu.master.gang.save_coordinator import SaveCoordinator
from yarn_gpu.v1 import job_pb2 as job
from yarn_gpu.v1 import worker_pb2 as wire
from yarn_gpu.v1.gang_pb2 import Outcome
from yarn_gpu.v1.spec_pb2 import Runtime


@dataclass
class WorkerState:
    index: int
    node: str
    granted: bool = False
    # YARN has ended its container; and its node has seen the process go.
    ended: bool = False
    exited: bool = False
    silent: bool = False
    # By the master's listening clock.
    heard_s: float | None = None
    # By its real clock. No lease that the worker holds can last longer.
    lease_end_s: float = 0
    # By the worker's own clock.
    sent_s: float = 0
    lease_from_s: float = 0
    report: wire.WorkerReport = field(default_factory=wire.WorkerReport)
    order: wire.WorkerOrder = field(default_factory=wire.WorkerOrder)

    @property
    def name(self) -> str:
        return f"Worker {self.index} on {self.node}"

    @property
    def gone(self) -> bool:
        """Known to have no rank left."""
        return self.exited or self.report.phase == wire.WORKER_PHASE_CLEAN

    @property
    def lost(self) -> bool:
        return self.ended or self.silent

    def is_ready(self, checkpoint: str) -> bool:
        return self.report.phase == wire.WORKER_PHASE_READY and self.report.restored == checkpoint


def _ambiguous_addresses(workers: Sequence[WorkerState]) -> list[str]:
    """Such as that of Docker's bridge. Two nodes on one host have all their addresses in common."""
    hosts = {frozenset(worker.report.host_addresses) for worker in workers}
    counts = Counter(address for host in hosts for address in host)
    return sorted(address for address, count in counts.items() if count > 1)


def has_downloads(runtime: Runtime) -> bool:
    sources = (runtime.venv, runtime.conda, runtime.requirements, runtime.image)
    return any((*sources, runtime.files, runtime.archives))


def _has_own_archives(runtime: Runtime) -> bool:
    """The scheduler has checked those that were uploaded, so their failure is the node's."""
    return bool(runtime.archives) or "://" in runtime.venv + runtime.conda


def is_downloading(workers: Sequence[WorkerState]) -> bool:
    """A worker reports its ports once its runtime is ready."""
    return all(w.granted for w in workers) and not all(w.report.ports for w in workers)


def rendezvous(workers: Sequence[WorkerState]) -> wire.Start:
    """How the ranks find each other."""
    leader = workers[0].report
    return wire.Start(
        addresses=[peer.report.address for peer in workers],
        port=leader.ports[0] if leader.ports else 0,
        rank_ports=[port for peer in workers for port in peer.report.ports[1:]],
        ambiguous_addresses=_ambiguous_addresses(workers),
    )


def first_checkpoint_dir_owner(workers: Sequence[WorkerState]) -> int:
    """The lowest worker that stores a checkpoint folder."""
    return next((worker.index for worker in workers if worker.report.keeps_checkpoint_dir), 0)


def explain_exit(worker: WorkerState, event: ContainerExited, runtime: Runtime) -> Outcome | None:
    """None if all that is known is that the worker was lost."""
    if event.reason == job.END_REASON_OUT_OF_MEMORY:
        advice = "used more than its memory, and YARN ended it. Raise resources.memory."
        return Outcome(reason=event.reason, message=f"{worker.name} {advice}")
    if event.reason == job.END_REASON_YARN_PREEMPTED:
        message = f"{worker.name} was preempted by YARN, for another queue."
        return Outcome(reason=event.reason, message=message)
    if worker.heard_s is None and event.missing_python:
        return _no_python(worker, event, runtime.image)
    if event.bad_archive and _has_own_archives(runtime):
        said = f"{worker.name} could not unpack an archive of the job's runtime. Pack it again."
        return Outcome(reason=job.END_REASON_LAUNCH_FAILED, message=f"{said} {event.diagnostics}")
    return None


def note_leases(outcome: Outcome, workers: Sequence[WorkerState], now_s: float) -> None:
    """Tells the scheduler whose ranks may still run, and for how long."""
    unconfirmed = [worker for worker in workers if not worker.gone]
    outcome.unconfirmed_workers.extend(worker.index for worker in unconfirmed)
    left_s = max(worker.lease_end_s for worker in unconfirmed) - now_s
    outcome.lease_left.FromMilliseconds(math.ceil(max(0, left_s) * 1000))


def why_unsaved(
    saves: SaveCoordinator, workers: Sequence[WorkerState], master_failed: bool
) -> job.EndReason.ValueType:
    """Only a save that failed with all else well is the job's own fault."""
    if saves.last_was_outage:
        return job.END_REASON_STORAGE_LOST
    if master_failed:
        return job.END_REASON_MASTER_LOST
    if saves.lost_worker or any(w.lost or not w.gone for w in workers):
        return job.END_REASON_NODE_LOST
    return job.END_REASON_CHECKPOINT_FAILED if saves.idle else job.END_REASON_STORAGE_LOST


def _no_python(worker: WorkerState, event: ContainerExited, image: str) -> Outcome:
    needs = f"no Python {event.missing_python}, which yarn-gpu's own worker needs"
    if image:
        message = f"The image {image} has {needs}. Add it to the image. {event.diagnostics}"
        return Outcome(reason=job.END_REASON_LAUNCH_FAILED, message=message.strip())
    message = (
        f"Node {worker.node} has {needs}. The operator must install it, or name it in yarn.python. "
        f"{event.diagnostics}"
    )
    return Outcome(reason=job.END_REASON_START_FAILED, message=message.strip(), worker=worker.index)


def start_timed_out(
    workers: Sequence[WorkerState], late: Sequence[WorkerState], address: str
) -> Outcome:
    if missing := [worker for worker in workers if not worker.granted]:
        nodes = ", ".join(sorted({worker.node for worker in missing})[:5])
        granted = f"{len(workers) - len(missing)} of {len(workers)} containers"
        message = f"YARN granted {granted} within the start timeout; the rest were for {nodes}."
        return Outcome(reason=job.END_REASON_NOT_GRANTED, message=message)
    if not late:
        message = "The gang was ready, but the scheduler or the job folder did not answer."
        return Outcome(reason=job.END_REASON_START_FAILED, message=message)
    first = min(late, key=lambda worker: worker.heard_s is not None)
    what = "made no contact" if first.heard_s is None else "was still preparing"
    message = f"{first.name} got its container but {what} by the start timeout."
    if first.heard_s is None:
        message += unreachable_advice(address)
    return Outcome(reason=job.END_REASON_START_FAILED, message=message, worker=first.index)


def unreachable_advice(address: str) -> str:
    return (
        f" It has to reach its master at {address}. If it cannot, set yarn.nodemanager.hostname "
        "on the master's node to a name that every node can reach."
    ) * bool(address)


def news_in(report: wire.WorkerReport) -> wire.WorkerReport:
    """Without what only shows progress."""
    news = wire.WorkerReport()
    news.CopyFrom(report)
    news.ClearField("transferred_bytes")
    news.ClearField("gpu_use")
    news.ClearField("kept_files")
    news.library.ClearField("progress")
    news.library.ClearField("pulses")
    news.library.ClearField("logged")
    return news
