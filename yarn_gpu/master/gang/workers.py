"""What the master knows of each worker, and how it explains the exit of one. Pure."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from yarn_gpu.containers.interface import ContainerExited
from yarn_gpu.protocol.slots import worker_name
from yarn_gpu.v1 import job_pb2 as job
from yarn_gpu.v1 import worker_pb2 as wire
from yarn_gpu.v1.gang_pb2 import Outcome, Slot
from yarn_gpu.v1.spec_pb2 import Runtime


@dataclass
class WorkerState:
    """The master's view of one worker: its container, its lease, its last report and order."""

    index: int
    slot: Slot
    granted: bool = False
    # YARN has ended the container.
    ended: bool = False
    # The container's node has seen the process exit.
    exited: bool = False
    silent: bool = False
    # When its last message came, by the master's listening clock.
    heard_s: float | None = None
    # No lease that the worker holds lasts beyond this time of the master's real clock.
    lease_end_s: float = 0
    # By the worker's own clock: when it sent its last message, and when its lease was renewed.
    sent_s: float = 0
    lease_from_s: float = 0
    report: wire.WorkerReport = field(default_factory=wire.WorkerReport)
    order: wire.WorkerOrder = field(default_factory=wire.WorkerOrder)

    @property
    def node(self) -> str:
        return self.slot.node

    @property
    def name(self) -> str:
        return worker_name(self.index, self.slot)

    def with_role(self, message: str) -> str:
        """Adds the worker's role, if it has one, to a message about a failure of its ranks."""
        if not self.slot.role:
            return message
        kind, role = "helper" if self.slot.helper else "role", self.slot.role
        # The job's own key would have no effect on a role that has its own resources.
        message = message.replace(" resources.memory", f" roles.{role}.resources.memory")
        return f"In the {kind} {role}: {message}"

    @property
    def gone(self) -> bool:
        """The worker is known to have no rank left."""
        return self.exited or self.report.phase == wire.WORKER_PHASE_CLEAN

    @property
    def lost(self) -> bool:
        """The worker takes no more orders, though its ranks may still run."""
        return self.ended or self.silent

    def is_ready(self, checkpoint: str) -> bool:
        return self.report.phase == wire.WORKER_PHASE_READY and self.report.restored == checkpoint

    def for_next_generation(self, now_s: float) -> "WorkerState":
        """The worker keeps its container and its lease, and reports afresh."""
        return WorkerState(
            self.index,
            self.slot,
            granted=True,
            heard_s=now_s,
            lease_end_s=self.lease_end_s,
            sent_s=self.sent_s,
            lease_from_s=self.lease_from_s,
        )


def explain_exit(worker: WorkerState, event: ContainerExited, runtime: Runtime) -> Outcome | None:
    """The cause of a container's exit, or None if all that is known is that it was lost."""
    if event.reason == job.END_REASON_OUT_OF_MEMORY:
        advice = (
            "was ended by YARN's own check of memory, which counts shared pages again for each "
            "forked data loader. Raise resources.memory, use fewer loaders, or ask the operator "
            "to turn that check off as `yarn-gpu doctor` explains."
        )
        return Outcome(reason=event.reason, message=worker.with_role(f"{worker.name} {advice}"))
    if event.reason == job.END_REASON_YARN_PREEMPTED:
        message = f"{worker.name} was preempted by YARN, for another queue."
        return Outcome(reason=event.reason, message=message)
    if worker.heard_s is None and event.missing_python:
        return _no_python(worker, event, runtime.image)
    # The scheduler has checked the archives that were uploaded, so their failure is the node's.
    has_unchecked_archives = runtime.archives or "://" in runtime.venv + runtime.conda
    if event.bad_archive and has_unchecked_archives:
        said = f"{worker.name} could not unpack an archive of the job's runtime. Pack it again."
        return Outcome(reason=job.END_REASON_LAUNCH_FAILED, message=f"{said} {event.diagnostics}")
    return None


def _no_python(worker: WorkerState, event: ContainerExited, image: str) -> Outcome:
    cannot = f"cannot run Python {event.missing_python}, which the scheduler sent for its worker"
    if image:
        message = (
            f"The image {image} {cannot}. The usual cause is an old glibc, or none as in Alpine. "
            f"Use a newer base image, or add that Python to it. {event.diagnostics}"
        )
        return Outcome(reason=job.END_REASON_LAUNCH_FAILED, message=message.strip())
    message = (
        f"Node {worker.node} {cannot}. The usual cause is an older glibc. The operator must "
        "install the scheduler on conda-forge's Python, as the install guide does. "
        f"{event.diagnostics}"
    )
    return Outcome(reason=job.END_REASON_START_FAILED, message=message.strip(), worker=worker.index)


def unreachable_advice(master_address: str) -> str:
    """Advice for a worker that never called. A cluster on one machine has no address to check."""
    if not master_address:
        return ""
    return (
        f" It has to reach its master at {master_address}. If it cannot, set "
        "yarn.nodemanager.hostname on the master's node to a name that every node can reach."
    )


def new_warnings(before: wire.WorkerReport, report: wire.WorkerReport) -> Iterator[str]:
    """What the owner should hear of a worker's new report. Each text follows the worker's name."""
    if report.log_error and not before.log_error:
        yield f"lost the end of its log: {report.log_error}."
    yield from report.warnings[len(before.warnings) :]
    if report.changed_data and not before.changed_data:
        yield report.changed_data


def without_progress(report: wire.WorkerReport) -> wire.WorkerReport:
    """A copy of the report without the fields that change all the time."""
    rest = wire.WorkerReport()
    rest.CopyFrom(report)
    for name in ("transferred_bytes", "fetching", "gpu_use", "kept_files"):
        rest.ClearField(name)
    for name_in_library in ("progress", "pulses", "logged"):
        rest.library.ClearField(name_in_library)
    return rest
