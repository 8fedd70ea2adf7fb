"""Shows a job's output, and its changes of state beside it."""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence

from yarn_gpu.base import output
from yarn_gpu.cli.render import jobs as render_jobs
from yarn_gpu.client import Client, has_ended
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.protocol.plain import to_plain
from yarn_gpu.v1.api_pb2 import LogLine
from yarn_gpu.v1.job_pb2 import JOB_STATE_SUCCEEDED, Attempt, Job


def print_logs(batches: Iterable[Sequence[LogLine]], *, as_json: bool) -> None:
    for lines in batches:
        if as_json:
            output.json_lines(map(to_plain, lines))
        else:
            output.verbatim(map(render_jobs.log_line, lines))


def warn_of_lost_work(attempts: Iterable[Attempt]) -> None:
    for warning in render_jobs.work_warnings(attempts):
        output.note(f"Warning: {warning}")


def exit_code(job: Job) -> int:
    return 0 if job.state == JOB_STATE_SUCCEEDED else 1


@contextlib.contextmanager
def detachable(job_id: str, *, local: bool) -> Iterator[None]:
    """On Ctrl-C, say that the job was not touched."""
    try:
        yield
    except KeyboardInterrupt:
        target = f"{job_id} --local" if local else job_id
        output.note(
            f"\nDetached. Job {job_id} carries on.\n"
            f"  Follow it again: yarn-gpu logs {target} --follow\n"
            f"  Cancel it:       yarn-gpu cancel {target}"
        )
        raise


@contextlib.contextmanager
def narrated(client: Client, job_id: str) -> Iterator[None]:
    """Report the job's changes while the block runs, then close the client."""
    narrator = threading.Thread(target=narrate, args=(client, job_id), daemon=True)
    try:
        narrator.start()
        yield
    finally:
        client.close()
        if narrator.is_alive():
            narrator.join(timeout=1)


def narrate(client: Client, job_id: str) -> None:
    shown: list[str] = []
    # The main thread meets the same failures, and reports them.
    with contextlib.suppress(YarnGpuError, BrokenPipeError):
        for job in client.watch(job_id):
            # The job's end is reported by the caller, after the last line of output.
            if not has_ended(job) and (lines := render_jobs.headline(job)) != shown:
                output.note("\n".join(lines))
                shown = lines
