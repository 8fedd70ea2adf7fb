"""A job's record in the journal, and how it is written and read."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import msgspec

from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.core.model import jobs, training
from yarn_gpu_scheduler.core.model.gangs import Group
from yarn_gpu_scheduler.core.model.jobs import Job, JobRequest, JobStatus, RetryState
from yarn_gpu_scheduler.state import format_3


class JobRecord(msgspec.Struct):
    """The stored form of a job, which lets the model change without changing the journal's format.

    A key that is added needs a default, which an older record then gets. A new field of the model
    needs a field of the same name here.
    """

    id: str
    number: int
    owner: str
    submit_s: float
    groups: tuple[Group, ...]
    queue: str = "default"
    priority: int = 0
    time_limit_s: float | None = None
    time_slice_s: float | None = None
    can_save: bool = False
    grace_s: float | None = None
    retries: int = 0
    devices: tuple[str, ...] | None = None
    grow_after_s: float | None = None
    warnings: tuple[str, ...] = ()
    state: jobs.State = jobs.State.PENDING
    reason: str = ""
    message: str = ""
    end_s: float | None = None
    requeue_s: float | None = None
    stop: jobs.EndReason | None = None
    stop_grace_s: float | None = None
    stop_deadline_s: float | None = None
    stop_message: str = ""
    displaced_s: float | None = None
    not_before_s: float = 0
    failed_on: tuple[str, ...] = ()
    avoid_nodes_until_s: float = 0
    slice_stop_s: float | None = None
    no_preemption_until_s: float = 0
    retries_spent: int = 0
    infra_failures: int = 0
    ungranted_placements: int = 0
    idle_slices: int = 0
    highest_step: int = -1
    progress: training.Progress | None = None
    checkpoint: training.Checkpoint | None = None
    save_s: float | None = None
    resume_request_id: str = ""
    restored: bool = False
    sweep: jobs.Sweep | None = None
    after: tuple[jobs.Condition, ...] = ()
    gated: bool = False
    allocations: list[jobs.Allocation] = []
    attempts: list[jobs.Attempt] = []
    usable_workers: tuple[int, ...] = ()
    slice_first_step: int = 0
    choice: training.Choice | None = None
    fallback: training.Fallback | None = None
    kept_files: training.KeptFiles | None = None
    last_turn_s: float | None = None
    used_at_resume_s: float = 0
    narrowed_from: tuple[str, ...] | None = None
    format: int = 4


class _Version(msgspec.Struct):
    """The format of a record. An upgrade of the journal leaves each as it is until it changes."""

    format: int = 3


_DECODER = msgspec.json.Decoder(JobRecord)
_VERSION = msgspec.json.Decoder(_Version)
_JOB = [each.name for each in fields(Job) if each.name not in ("request", "status", "retry")]
_REQUEST = [each.name for each in fields(JobRequest)]
_STATUS = [each.name for each in fields(JobStatus)]
_RETRY = [each.name for each in fields(RetryState)]


def encode_job(job: Job) -> bytes:
    record = JobRecord(
        **_values(job, _JOB),
        **_values(job.request, _REQUEST),
        **_values(job.status, _STATUS),
        **_values(job.retry, _RETRY),
    )
    return msgspec.json.encode(record)


def decode_job(stored: bytes, journal: str) -> Job:
    """Reads a record of format 3 or later, and refuses one that has a field that it would lose."""
    if _VERSION.decode(stored).format == 3:
        stored = msgspec.json.encode(format_3.migrate(msgspec.json.decode(stored)))
    record = _DECODER.decode(stored)
    _refuse_unknown_fields(stored, record, journal)
    return Job(
        **_values(record, _JOB),
        request=JobRequest(**_values(record, _REQUEST)),
        status=JobStatus(**_values(record, _STATUS)),
        retry=RetryState(**_values(record, _RETRY)),
    )


def _values(source: object, names: list[str]) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names}


def _refuse_unknown_fields(stored: bytes, record: JobRecord, journal: str) -> None:
    """Raises if decoding skipped a field, at any depth.

    msgspec's `forbid_unknown_fields` does not reach the dataclasses inside a record.
    """
    understood = msgspec.json.encode(record)
    if understood == stored:
        return
    unknown = list(_unknown_fields(msgspec.json.decode(stored), msgspec.json.decode(understood)))
    if unknown:
        names = ", ".join(path.removeprefix(".") for path in unknown[:5])
        raise YarnGpuError(
            f"In the journal {journal}, the record of job {record.id} has fields that this "
            f"yarn-gpu does not know: {names}. Reading it would lose their values. Run the "
            "yarn-gpu that wrote the journal, or bring back a backup with `yarn-gpu restore`.",
            reason="JOURNAL_UNKNOWN_FIELD",
        )


def _unknown_fields(stored: Any, understood: Any) -> Iterator[str]:
    """Yields the paths, such as `.attempts[0].host`, that `stored` has and `understood` lacks."""
    if stored == understood:
        return
    if isinstance(stored, dict):
        for name, value in stored.items():
            if name in understood:
                yield from (f".{name}{path}" for path in _unknown_fields(value, understood[name]))
            else:
                yield f".{name}"
    elif isinstance(stored, list):
        for index, pair in enumerate(zip(stored, understood, strict=False)):
            yield from (f"[{index}]{path}" for path in _unknown_fields(*pair))
