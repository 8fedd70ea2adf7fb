"""The forms in which a job or a sweep can be named. The scheduler resolves them."""

import re

from yarn_gpu.errors import BadInputError

LAST = "last"
# This suffix, after a sweep's id or name, means the sweep's best job.
BEST = "/best"
_SWEEP_ID = re.compile(r"sweep-[0-9]+-[b-df-hj-np-tv-xz]{5}")


def sweep_id_from(first_job_id: str) -> str:
    return f"sweep-{first_job_id}"


def is_sweep_id(text: str) -> bool:
    return bool(_SWEEP_ID.fullmatch(text))


def split_checkpoint(text: str) -> tuple[str, str]:
    """Split JOB:CHECKPOINT. The second part is empty if only a job is named."""
    job, colon, checkpoint = text.partition(":")
    # An unset shell variable must not turn a choice into the default.
    if colon and not (job and checkpoint):
        raise BadInputError(f"Give JOB or JOB:CHECKPOINT, not {text[:200]!r}.")
    return job, checkpoint


def number_of(job_id: str) -> int:
    """Return the number with which a job's id starts. A newer job has a higher one."""
    return int(job_id.partition("-")[0])


def is_number(text: str) -> bool:
    return text.isascii() and text.isdecimal()
