"""Reports a queued job, and shows a job's output with its changes of state beside it."""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence

import click

from yarn_gpu.base import output
from yarn_gpu.cli.connection import Invocation
from yarn_gpu.cli.render import jobs as render_jobs
from yarn_gpu.client import has_ended
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.protocol.plain import to_plain
from yarn_gpu.v1.api_pb2 import LogLine
from yarn_gpu.v1.job_pb2 import JOB_STATE_SUCCEEDED, Attempt, Job


def report_queued(cli: Invocation, job: Job, *, follow: bool, first_attempt: int = 1) -> None:
    """Print a job that `submit` or `resume` has queued. With `follow`, exit as the job does."""
    client, as_json = cli.client, cli.as_json
    if not follow:
        _acknowledge(cli, job)
        return
    with detachable(cli, job.id):
        _acknowledge(cli, job)
        with narrated(cli, job.id):
            batches = client.logs(job.id, follow=True)
            new = ([line for line in lines if line.attempt >= first_attempt] for lines in batches)
            print_logs(new, as_json=as_json)
            job = client.wait(job.id)
    if as_json:
        output.json_line(to_plain(job))
    warn_of_lost_work(cli, (a for a in job.attempts if a.number >= first_attempt))
    cli.note("\n".join(render_jobs.outcome(job)))
    raise click.exceptions.Exit(exit_code(job))


def _acknowledge(cli: Invocation, job: Job) -> None:
    if cli.as_json:
        output.json_line(to_plain(job))
    else:
        output.show([job.id])
    cli.warn(job.warnings)


def print_logs(batches: Iterable[Sequence[LogLine]], *, as_json: bool) -> None:
    for lines in batches:
        if as_json:
            output.json_lines(map(to_plain, lines))
        else:
            output.verbatim(map(render_jobs.log_line, lines))


def warn_of_lost_work(cli: Invocation, attempts: Iterable[Attempt]) -> None:
    cli.warn(render_jobs.work_warnings(attempts))


def exit_code(job: Job) -> int:
    return 0 if job.state == JOB_STATE_SUCCEEDED else 1


@contextlib.contextmanager
def detachable(cli: Invocation, job_id: str) -> Iterator[None]:
    """On Ctrl-C, say that the job was not touched."""
    try:
        yield
    except KeyboardInterrupt:
        target = cli.target(job_id)
        cli.note(
            f"\nDetached. Job {job_id} carries on.\n"
            f"  Follow it again: yarn-gpu logs {target} --follow\n"
            f"  Cancel it:       yarn-gpu cancel {target}"
        )
        raise


@contextlib.contextmanager
def narrated(cli: Invocation, job_id: str) -> Iterator[None]:
    """Report the job's changes while the block runs, then close the client."""
    narrator = threading.Thread(target=narrate, args=(cli, job_id), daemon=True)
    try:
        narrator.start()
        yield
    finally:
        cli.client.close()
        if narrator.is_alive():
            narrator.join(timeout=1)


def narrate(cli: Invocation, job_id: str) -> None:
    shown: list[str] = []
    # The main thread meets the same failures, and reports them.
    with contextlib.suppress(YarnGpuError, BrokenPipeError):
        for job in cli.client.watch(job_id):
            # The job's end is reported by the caller, after the last line of output.
            if not has_ended(job) and (lines := render_jobs.headline(job)) != shown:
                cli.note("\n".join(lines))
                shown = lines
