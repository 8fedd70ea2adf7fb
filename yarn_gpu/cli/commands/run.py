import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any

import click
from msgspec.structs import replace

from yarn_gpu.base import output
from yarn_gpu.cli import following, options, terminal
from yarn_gpu.cli.connection import Invocation
from yarn_gpu.cli.render import jobs as render_jobs
from yarn_gpu.client import has_ended, staging
from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu.spec import JobSpec
from yarn_gpu.spec.job_file import override_spec
from yarn_gpu.spec.session_terms import PTY_VARIABLE
from yarn_gpu.v1.api_pb2 import LOG_STREAM_STDOUT, LogLine
from yarn_gpu.v1.job_pb2 import (
    JOB_STATE_FAILED,
    JOB_STATE_RUNNING,
    JOB_STATE_STOPPING,
    Job,
)

# Each flag, with its key in a job file.
_FLAGS = {
    "gpus": ("resources.gpus", "N", "For each worker. Default: 0."),
    "cpus": ("resources.cpus", "N", "For each worker."),
    "memory": ("resources.memory", "SIZE", "For each worker, such as 32GiB."),
    "workers": ("workers", "N", "Default: 1."),
    "launcher": ("launcher", "NAME", "none (the default), torch, mpi or tensorflow."),
    "time-limit": ("time_limit", "TIME", "Such as 2h."),
    "queue": ("queue", "NAME", "Default: default."),
    "name": ("name", "NAME", "Default: the program's."),
}


def _flags(function: Callable[..., None]) -> Callable[..., None]:
    for flag, (_, metavar, text) in reversed(_FLAGS.items()):
        function = click.option(f"--{flag}", metavar=metavar, help=text)(function)
    return function


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.argument("argv", metavar="-- COMMAND...", nargs=-1, required=True)
@_flags
@click.option("--include", metavar="PATH", multiple=True, help="Ship this although git ignores it.")
@options.overrides
@options.device
@terminal.pty_option
@options.local
def command(
    argv: tuple[str, ...],
    include: tuple[str, ...],
    overrides: tuple[str, ...],
    device: str | None,
    pty: bool,
    local: bool,
    **flags: Any,
) -> None:
    """Run a command as a job, in a snapshot of this folder, and exit as it does.

    Ctrl-C cancels the job. For a shell on a GPU: yarn-gpu run --gpus 1 --pty -- bash
    """
    spec = _spec(argv, include, flags, overrides, pty=pty)
    cli = Invocation(local=local, as_json=False)
    with terminal.ExitOnSignal() as signals, contextlib.ExitStack() as stack:
        client = stack.enter_context(cli.client)
        staged = staging.stage(client, spec, device=device)
        # Signals wait until the job's id is known, so that no job is left behind.
        with signals.held():
            job = client.submit_message(**staged)
            cancel = stack.enter_context(contextlib.ExitStack())
            cancel.callback(_cancel, cli, job.id)
        cli.warn(job.warnings)
        job, code = _on_terminal(cli, job) if pty else (_follow(cli, job), None)
        cancel.pop_all()
    following.warn_of_lost_work(cli, job.attempts)
    # A failed rank's last lines have been shown already, unless only rank 0's were.
    render = render_jobs.outcome if pty and _failed_rank(job) else render_jobs.headline
    cli.note("\n".join(render(job)))
    raise click.exceptions.Exit(code or _exit_code(job))


def _spec(
    argv: tuple[str, ...],
    include: tuple[str, ...],
    flags: dict[str, Any],
    overrides: Sequence[str],
    *,
    pty: bool,
) -> JobSpec:
    terminal.check_words(argv)
    name = "".join(filter(str.isprintable, os.path.basename(argv[0])))[:40].strip() or "run"
    given = [
        f"{key}={value}"
        for flag, (key, _, _) in _FLAGS.items()
        if (value := flags[flag.replace("-", "_")]) is not None
    ]
    spec = override_spec(
        JobSpec(name=name, command=argv, include=include), ["workdir=.", *given, *overrides]
    )
    if spec.sweep:
        raise BadInputError("`run` starts one job. Put a sweep in a job file, and submit that.")
    if not pty:
        return spec
    if spec.retries or spec.checkpoint or spec.time_slice_s:
        raise BadInputError(
            "A terminal serves one attempt, so --pty takes no retries, checkpoint or time_slice."
        )
    return replace(spec, env={**spec.env, PTY_VARIABLE: "1"})


def _cancel(cli: Invocation, job_id: str) -> None:
    try:
        cli.client.cancel(job_id)
        said = f"Cancelled job {job_id}."
    except YarnGpuError as error:
        said = f"Job {job_id} may still run. Cancel it with `yarn-gpu cancel {job_id}`. {error}"
    # The terminal may be what has gone.
    with contextlib.suppress(OSError):
        cli.note(said)


def _follow(cli: Invocation, job: Job) -> Job:
    labelled = len(job.groups) > 1 or job.spec.workers * job.ranks_per_worker > 1
    threading.Thread(target=following.narrate, args=(cli, job.id), daemon=True).start()
    for lines in cli.client.logs(job.id, follow=True):
        _print(lines, labelled=labelled)
    return cli.client.wait(job.id)


def _print(lines: Iterable[LogLine], *, labelled: bool) -> None:
    for is_result, alike in groupby(lines, lambda line: line.stream == LOG_STREAM_STDOUT):
        texts = [
            f"[rank {line.rank}] {line.text}" if labelled and line.HasField("rank") else line.text
            for line in alike
        ]
        output.verbatim(texts, sys.stdout if is_result else sys.stderr)


def _on_terminal(cli: Invocation, job: Job) -> tuple[Job, int | None]:
    """Attach to the job, and return it once it has ended, with rank 0's exit code if known."""
    shown: list[str] = []
    for now in cli.client.watch(job.id):
        if has_ended(now):
            return now, None
        if shown != (shown := render_jobs.headline(now)):
            cli.note("\n".join(shown))
        if now.state == JOB_STATE_RUNNING:
            break
    try:
        code = terminal.run_session(cli.client, job.id, 0, (), pty=True)
    except YarnGpuError:
        if has_ended(now := cli.client.get_job(job.id)):
            return now, None
        raise
    for now in cli.client.watch(job.id):
        # A fault may have queued the job again. It is cancelled, because no terminal would attach.
        if now.state not in (JOB_STATE_RUNNING, JOB_STATE_STOPPING):
            break
    return now if has_ended(now) else cli.client.cancel(job.id, wait=True), code


def _failed_rank(job: Job) -> int:
    return job.attempts[-1].failure.rank if job.attempts else 0


def _exit_code(job: Job) -> int:
    if job.state == JOB_STATE_FAILED and job.attempts:
        failure = job.attempts[-1].failure
        if failure.signal in signal.Signals.__members__:
            return 128 + signal.Signals[failure.signal]
        if 0 < failure.exit_code < 256:
            return failure.exit_code
    return following.exit_code(job)
