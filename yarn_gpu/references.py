"""The forms in which a job or a sweep can be named. The scheduler resolves them."""

import re

LAST = "last"
# After whatever names a sweep: its best job.
BEST = "/best"
_SWEEP_ID = re.compile(r"sweep-[0-9]+-[b-df-hj-np-tv-xz]{5}")


def sweep_id_from(first_job_id: str) -> str:
    return f"sweep-{first_job_id}"


def is_sweep_id(text: str) -> bool:
    return bool(_SWEEP_ID.fullmatch(text))


def is_number(text: str) -> bool:
    return text.isascii() and text.isdecimal()
