"""Jobs and log lines as text for people."""

from collections.abc import Iterable, Sequence

from google.protobuf.timestamp_pb2 import Timestamp

from yarn_gpu.base.output import local_time, table
from yarn_gpu.base.units import counted, format_bytes, format_duration
from yarn_gpu.cli.render import checkpoints as render_checkpoints
from yarn_gpu.cli.render import gpus as render_gpus
from yarn_gpu.cli.render import workers as render_workers
from yarn_gpu.protocol.plain import end_reason_name, state_name
from yarn_gpu.v1 import job_pb2
from yarn_gpu.v1.api_pb2 import DeleteJobResponse, LogLine
from yarn_gpu.v1.job_pb2 import JOB_STATE_FAILED, Attempt, Gpu, Job

_NAME_WIDTH = 40
# An attempt that ends like this has no chance to store its latest files.
_LOSES_WORK = (
    job_pb2.END_REASON_NODE_LOST,
    job_pb2.END_REASON_MASTER_LOST,
    job_pb2.END_REASON_STORAGE_LOST,
    job_pb2.END_REASON_YARN_PREEMPTED,
)


def status(job: Job) -> list[str]:
    spec = job.spec
    rows = [
        ("Job", job.id),
        ("Name", spec.name),
        ("State", _state(job)),
        *_paragraph("", job.message),
        *(row for warning in job.warnings for row in _paragraph("Warning", warning)),
        ("Warning", render_gpus.idleness(job)),
        ("Progress", render_checkpoints.progress(job)),
        ("Time left", _time_left(job)),
        ("Checkpoint", render_checkpoints.saving(job)),
        ("Files", render_checkpoints.kept_files(job)),
        ("Owner", job.owner),
        ("Queue", spec.queue + (f", priority {spec.priority}" if spec.priority else "")),
        *_paragraph("Command", "" if spec.roles else render_workers.command(spec)),
        ("Params", " ".join(f"{name}={value}" for name, value in sorted(spec.params.items()))),
        ("Workers", render_workers.summary(job)),
        ("GPU use", render_gpus.summary(job)),
        ("Submitted", _moment(job.submit_time)),
        ("Ended", _moment(job.end_time)),
        ("Application", job.allocations[-1].application_id if job.allocations else ""),
        ("Folder", job.folder),
    ]
    lines = table(row for row in rows if row[1])
    lines += render_workers.role_table(job) + render_gpus.each_gpu(job)
    for attempt in job.attempts:
        lines += ["", *_attempt(attempt, job)]
    served = {attempt.allocation for attempt in job.attempts}
    for allocation in job.allocations:
        if allocation.end_reason and allocation.number not in served:
            reason = end_reason_name(allocation.end_reason)
            lines += ["", f"Allocation {allocation.number}: {reason} before any rank started"]
            lines += _indented(allocation.message.splitlines())
    return lines


def headline(job: Job) -> list[str]:
    """Return the job's state and its cause."""
    text = f"Job {job.id}: {_state(job)}" + (f". {job.message}" if job.message else "")
    return text.splitlines()


def outcome(job: Job) -> list[str]:
    """Return the headline, and the last lines of a rank that failed."""
    if job.state == JOB_STATE_FAILED and job.attempts and job.attempts[-1].HasField("failure"):
        return [*headline(job), *_failure(job.attempts[-1])]
    return headline(job)


def work_warnings(attempts: Iterable[Attempt]) -> list[str]:
    """Return what these attempts lost or could not store, without repeats."""
    warnings: dict[str, int] = {}
    for attempt in attempts:
        for warning in attempt.warnings:
            warnings.setdefault(warning, attempt.number)
        if attempt.end_reason in _LOSES_WORK:
            lost = "What it had not stored by then is lost."
            warnings.setdefault(f"{attempt.message} {lost}", attempt.number)
    return [f"attempt {number}: {text}" for text, number in warnings.items()]


def job_table(jobs: Sequence[Job], *, with_storage: bool = False) -> list[str]:
    header = ("JOB", "NAME", "OWNER", "STATE", "GPUS", "RUN TIME", "SUBMITTED", "REASON")
    rows = [header, *map(_job_row, jobs)]
    if with_storage:
        sizes = ["STORAGE", *map(stored, jobs)]
        rows = [(*row[:6], size, *row[6:]) for row, size in zip(rows, sizes, strict=True)]
    if any(roles := [render_workers.role_counts(job) for job in jobs]):
        cells = ["ROLES", *(each or "-" for each in roles)]
        rows = [(*row[:5], cell, *row[5:]) for row, cell in zip(rows, cells, strict=True)]
    return table(rows)


def stored(measured: Job | DeleteJobResponse) -> str:
    return format_bytes(measured.stored_bytes) if measured.HasField("stored_bytes") else "?"


def log_line(line: LogLine) -> str:
    role = f" {line.role} {line.role_index}" if line.role else ""
    rank = f" rank {line.rank}" if line.HasField("rank") else ""
    source = role + rank or f" worker {line.worker}"
    return f"[attempt {line.attempt}{source}] {line.text}"


def _job_row(job: Job) -> Sequence[str]:
    name = job.spec.name
    return (
        job.id,
        name if len(name) <= _NAME_WIDTH else name[: _NAME_WIDTH - 3] + "...",
        job.owner,
        state_name(job.state),
        str(render_workers.total_gpus(job)),
        format_duration(sum(map(_run_time_s, job.attempts))) if job.attempts else "-",
        _moment(job.submit_time),
        job.reason,
    )


def _attempt(attempt: Attempt, job: Job) -> list[str]:
    took = format_duration(_run_time_s(attempt))
    reason = end_reason_name(attempt.end_reason)
    details = attempt.message.splitlines() if attempt.message != job.message else []
    details += [f"Warning: {warning}" for warning in attempt.warnings]
    details += [f"Resumed from {attempt.resumed_from}"] if attempt.resumed_from else []
    for worker in attempt.workers:
        label = render_workers.label(worker.index, worker)
        details.append(f"Worker {label} on {worker.node}: {_gpus(worker.gpus)}")
    if attempt.HasField("failure"):
        details += _failure(attempt)
    title = f"{reason} after {took}" if reason else f"running for {took}"
    if job.spec.HasField("elastic"):
        title += f", with {counted(len(attempt.workers), 'worker')}"
    return [f"Attempt {attempt.number}: {title}", *_indented(details)]


def _failure(attempt: Attempt) -> list[str]:
    failure = attempt.failure
    who = f"Rank {failure.rank} on {failure.host}"
    for worker in attempt.workers:
        if worker.role and 0 <= failure.rank - worker.first_rank < worker.ranks:
            who = f"Rank {render_workers.label(failure.rank, worker)} on {failure.host}"
    match failure.WhichOneof("status"):
        case "signal":
            how = f"was killed by {failure.signal}"
        case "exit_code":
            how = f"exited with code {failure.exit_code}"
        case _:
            return [f"{who} was at:", *_indented(failure.last_lines or ["(it gave no stack)"])]
    said = "Its last lines:" if failure.last_lines else "It printed nothing."
    return [f"{who} {how}. {said}", *_indented(failure.last_lines)]


def _gpus(gpus: Sequence[Gpu]) -> str:
    if not gpus:
        return "no GPUs"
    noun = "simulated GPU" if any(gpu.simulated for gpu in gpus) else "GPU"
    models = ", ".join(sorted({gpu.model for gpu in gpus if gpu.model and not gpu.simulated}))
    return counted(len(gpus), noun) + (f" ({models})" if models else "")


def _time_left(job: Job) -> str:
    if not job.progress.HasField("time_left"):
        return ""
    left_s = job.progress.time_left.seconds
    text = f"about {format_duration(left_s if left_s < 600 else round(left_s / 60) * 60)}"
    allowed_s = job.time_limit.seconds - sum(map(_run_time_s, job.attempts))
    if job.HasField("time_limit") and allowed_s < left_s:
        text += f", but its time_limit ends it in {format_duration(max(0, allowed_s))}"
    return text


def _state(job: Job) -> str:
    state = state_name(job.state)
    return state if job.reason in ("", state) else f"{state} ({job.reason})"


def _run_time_s(attempt: Attempt) -> int:
    return round(attempt.run_time.ToMilliseconds() / 1000)


def _moment(moment: Timestamp) -> str:
    return local_time(moment.seconds) if moment.seconds else ""


def _paragraph(label: str, text: str) -> list[tuple[str, str]]:
    return [("" if index else label, line) for index, line in enumerate(text.splitlines())]


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]
