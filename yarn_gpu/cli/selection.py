"""How a command that acts on several jobs finds them, and asks before it goes on."""

import sys
from collections.abc import Iterable

from yarn_gpu.client import Client
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.v1.job_pb2 import Job


def named_jobs(client: Client, references: Iterable[str]) -> list[Job]:
    """Return each named job once, and for a sweep all its jobs.

    All names are resolved first, since acting on one job can change what `last` or a name means.
    """
    jobs: dict[str, Job] = {}
    for reference in references:
        found = client.get_job_or_sweep(reference)
        members = [found] if isinstance(found, Job) else client.list_jobs(sweep_id=found.id)
        jobs |= {job.id: job for job in members}
    return list(jobs.values())


def confirm(question: str, otherwise: str) -> None:
    """Raise unless the answer is yes. No input, as in a script, is no."""
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.buffer.readline() if sys.stdin else b""
    if not (answer and sys.stdin.isatty()):
        print(file=sys.stderr)
    if answer.strip().lower() not in (b"y", b"yes"):
        advice = "" if answer else " To go on without being asked, add --yes."
        raise YarnGpuError(otherwise + advice, reason="NOT_CONFIRMED")
