"""Arguments and options that several commands share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem


def text(_context: click.Context, _parameter: click.Parameter, value: Any) -> Any:
    """Refuse what an unset shell variable leaves, and bytes that the protocol cannot carry."""
    for each in value if isinstance(value, tuple) else [value]:
        if each is not None and not (each and each.isprintable()):
            raise click.BadParameter("it must be printable text, and not empty.")
    return value


def complete_job(
    context: click.Context, _parameter: click.Parameter, start: str
) -> "list[CompletionItem]":
    from yarn_gpu.cli import completion  # only the Tab key needs it

    return completion.jobs(start, local=bool(context.params.get("local")))


def _complete_role(
    context: click.Context, _parameter: click.Parameter, start: str
) -> "list[CompletionItem]":
    from yarn_gpu.cli import completion  # only the Tab key needs it

    # While an option lacks its value, click leaves the arguments before it unparsed.
    job_id = context.params.get("job_id") or next(iter(context.args), "last")
    return completion.roles(start, job_id, local=bool(context.params.get("local")))


def _worker_options(
    role_help: str, worker_help: str, default: int | None
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    role = click.option(
        "--role",
        metavar="ROLE",
        callback=lambda *given: text(*given) or "",
        shell_complete=_complete_role,
        help=role_help,
    )
    numbers = click.IntRange(0, 1 << 20)
    worker = click.option("--worker", type=numbers, default=default, metavar="N", help=worker_help)
    return lambda command: role(worker(command))


def job_filters(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options with which `list` and `cancel` choose jobs."""
    # Imported here because protobuf is slow to import, and some commands do not need it.
    from yarn_gpu.protocol.plain import state_name
    from yarn_gpu.v1.job_pb2 import JobState

    for flag, only in (
        ("sweep", "this sweep's jobs"),
        ("queue", "jobs in this queue"),
        ("user", "this user's jobs"),
        ("name", "jobs of this name"),
    ):
        option = click.option(
            f"--{flag}", metavar=flag.upper(), callback=text, help=f"Only {only}."
        )
        command = option(command)
    states = click.Choice([state_name(each) for each in JobState.values() if each], False)
    only = "Only jobs in this state. Repeatable."
    return click.option("--state", "states", multiple=True, type=states, help=only)(command)


job_argument = functools.partial(click.argument, callback=text, shell_complete=complete_job)
job = job_argument("job_id", metavar="JOB")
job_and_checkpoint = job_argument("reference", metavar="JOB[:CHECKPOINT]")
one_worker = _worker_options(
    "Use a worker of this role.", "Default: 0. With --role, it counts within that role.", 0
)
some_workers = _worker_options(
    "Only this role.", "Only this worker. With --role, it counts within that role.", None
)
download = click.option(
    "--download",
    "folder",
    metavar="FOLDER",
    type=click.Path(path_type=Path, file_okay=False),
    help="Fetch the files into a new folder in FOLDER, and print that folder's path.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, failures included.")
yes = click.option("--yes", "-y", is_flag=True, help="Go on without asking.")
follow = click.option(
    "--follow", "-f", is_flag=True, help="Stream the output, and exit as `wait` does."
)
overrides = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="KEY=VALUE",
    help="Override a key of the job file, such as params.lr=0.01. Repeatable.",
)
request_id = click.option(
    "--request-id", metavar="KEY", callback=text, help="A repeat of KEY has no second effect."
)
local = click.option(
    "--local", is_flag=True, help="Use the personal scheduler, whatever else is configured."
)
device = click.option(
    "--device",
    metavar="LIST",
    callback=text,
    help="On this machine, use only these GPUs, such as 0,2. Default: CUDA_VISIBLE_DEVICES.",
)
scheduler_config = click.option(
    "--config",
    required=True,
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    help="The scheduler's configuration.",
)
