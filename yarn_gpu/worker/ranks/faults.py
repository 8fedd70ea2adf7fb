"""Turns the way in which a process ended into a fault for the master.

A fault that may only follow from another rank's death is a secondary failure, which the protocol
calls an `echo`.
"""

import re
import signal

from yarn_gpu.base.units import format_size
from yarn_gpu.v1 import job_pb2 as job
from yarn_gpu.v1.worker_pb2 import Fault
from yarn_gpu.worker.ranks.diagnoses import diagnose

# What Gloo, NCCL, torch's store and MPI say when a peer has died.
_PEER_FAILURE = re.compile(
    r"connection (reset|closed) by (remote )?peer|broken pipe|remote process exited"
    r"|ncclRemoteError|DistNetworkError|failed to recv, got 0 bytes"
    r"|MPI_ERR_PROC_FAILED|OFI poll failed|process failed",
    re.IGNORECASE,
)
# A rank of Open MPI that loses a peer can exit with 14, its unknown error, and say nothing.
_PEER_FAILURE_CODES = (-signal.SIGPIPE, 14)
# MPICH's MPI_Abort has the launcher kill the rank, whose exit then says nothing of the cause.
_ABORT = re.compile(r"application called MPI_Abort\(.*, (-?\d{1,9})\)")
# What torch's data loader, torchrun, `subprocess` and shells say of a child that got SIGKILL.
_CHILD_KILLED = re.compile(r"killed by signal: Killed|SIGKILL|\bKilled\b")
_LAST_LINES = 20


def abort_fault(rank: int, node: str, lines: list[str]) -> Fault | None:
    last_lines = lines[-_LAST_LINES:]
    for number, line in enumerate(last_lines):
        if match := _ABORT.search(line):
            failure = job.RankFailure(
                rank=rank, host=node, exit_code=int(match[1]), last_lines=last_lines[: number + 1]
            )
            message = f"Rank {rank} on {node} called MPI_Abort with code {match[1]}."
            message += f" {diagnose(None, failure.last_lines)}".rstrip()
            return Fault(reason=job.END_REASON_RANK_FAILED, message=message, failure=failure)
    return None


def rank_fault(rank: int, node: str, code: int | None, lines: list[str], advice: str = "") -> Fault:
    """`advice` takes the place of what the lines alone would suggest."""
    last_lines = lines[-_LAST_LINES:]
    failure = job.RankFailure(rank=rank, host=node, last_lines=last_lines)
    if code is not None and code >= 0:
        failure.exit_code = code
    else:
        failure.signal = _signal_name(code)
    is_secondary = code in _PEER_FAILURE_CODES or any(map(_PEER_FAILURE.search, last_lines))
    advice = advice or diagnose(code, lines)
    if _was_killed(code):
        advice = "If nobody killed it, the node was probably short of memory: look at its dmesg."
    return Fault(
        reason=job.END_REASON_RANK_FAILED,
        message=f"Rank {rank} on {node} {_how(code)}. {advice}".rstrip(),
        failure=failure,
        echo=is_secondary,
    )


def memory_fault(
    rank: int, node: str, code: int | None, lines: list[str], memory_mib: int
) -> Fault | None:
    """The fault after the kernel has killed for lack of memory, if this rank lost a process."""
    if not (_was_killed(code) or any(map(_CHILD_KILLED.search, lines[-2 * _LAST_LINES :]))):
        return None
    message = (
        f"Rank {rank} on {node} ran out of main memory, and the kernel killed a process of it. "
        f"Raise resources.memory, now {format_size(memory_mib)} a worker, or load less at once."
    )
    failure = rank_fault(rank, node, code, lines).failure
    return Fault(reason=job.END_REASON_OUT_OF_MEMORY, message=message, failure=failure)


def node_fault(rank: int, node: str, code: int | None, lines: list[str], cause: str) -> Fault:
    message = f"Rank {rank} on {node} {_how(code)} because of its node: {cause}. Tell its operator."
    failure = rank_fault(rank, node, code, lines).failure
    return Fault(reason=job.END_REASON_NODE_LOST, message=message, failure=failure)


def timeout_fault(rank: int, node: str, code: int | None, lines: list[str]) -> Fault:
    """The rank is the victim of a stall, whose cause the master looks for."""
    message = f"Rank {rank} on {node} waited for other ranks until its collective timed out."
    failure = rank_fault(rank, node, code, lines).failure
    return Fault(reason=job.END_REASON_STALLED, message=message, failure=failure)


def limit_fault(worker: int, node: str, used_mib: int, limit_mib: int) -> Fault:
    message = (
        f"Worker {worker} on {node} used {format_size(used_mib)} of main memory, more than its "
        f"{format_size(limit_mib)}, so its ranks were killed. Raise resources.memory, or load less "
        "at once."
    )
    return Fault(reason=job.END_REASON_OUT_OF_MEMORY, message=message)


def launcher_fault(name: str, node: str, code: int | None, lines: list[str]) -> Fault:
    """A launcher's fault is always secondary, since it also fails when a rank does."""
    said = " ".join(line.strip() for line in lines[-_LAST_LINES:] if line.strip(" -="))[-1000:]
    return Fault(
        reason=job.END_REASON_LAUNCH_FAILED,
        message=f"{name} on {node} {_how(code)}." + (f" It said: {said}" if said else ""),
        echo=True,
    )


def _was_killed(code: int | None) -> bool:
    # A shell reports a death by signal as 128 more than its number.
    return code in (None, -signal.SIGKILL, 128 + signal.SIGKILL)


def _how(code: int | None) -> str:
    if code is not None and code >= 0:
        return f"exited with code {code}"
    return f"was killed by {_signal_name(code)}"


def _signal_name(code: int | None) -> str:
    # A shim survives every other signal, so one that vanished was killed, and its rank with it.
    number = signal.SIGKILL if code is None else -code
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")
