"""Reads a job's record from the journal, and refuses one that it would understand only in part."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.core.model.jobs import Job

_DECODER = msgspec.json.Decoder(Job)


def decode_job(record: bytes, journal: Path) -> Job:
    """A field that the record lacks takes its default, because the record is older than the field.

    A field that `Job` lacks is an error. msgspec would skip it, so a renamed field would silently
    lose its value, and msgspec has no setting against that for dataclasses.
    """
    job = _DECODER.decode(record)
    understood = msgspec.json.encode(job)
    if understood == record:
        return job
    unknown = list(_unknown_fields(msgspec.json.decode(record), msgspec.json.decode(understood)))
    if unknown:
        fields = ", ".join(path.removeprefix(".") for path in unknown[:5])
        raise YarnGpuError(
            f"In the journal {journal}, the record of job {job.id} has fields that this yarn-gpu "
            f"does not know: {fields}. Reading it would lose their values. Run the yarn-gpu that "
            "wrote the journal, or bring back a backup with `yarn-gpu restore`.",
            reason="JOURNAL_UNKNOWN_FIELD",
        )
    return job


def _unknown_fields(stored: Any, understood: Any) -> Iterator[str]:
    """The paths, such as `.attempts[0].host`, that `stored` has and `understood` lacks."""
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
