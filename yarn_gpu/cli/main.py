"""The entry point: picks the command, and turns each way of ending into an exit code."""

import functools
import gc
import importlib
import io
import os
import sys
from typing import TYPE_CHECKING, NoReturn

import click

from yarn_gpu.base import output
from yarn_gpu.cli import suggestions
from yarn_gpu.errors import BadInputError, YarnGpuError, from_os

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_COMMANDS = sorted(
    name.removesuffix(".py").replace("_", "-")
    for name in os.listdir(os.path.join(os.path.dirname(__file__), "commands"))
    if name.endswith(".py") and not name.startswith("_")
)
# What a shell reports for a death by SIGINT and by SIGPIPE.
INTERRUPTED = 130
PIPE_CLOSED = 141


@functools.cache
def _operator_commands() -> dict[str, "EntryPoint"]:
    """Return the commands that the scheduler's package registers, without importing it."""
    # Imported here because it is slow, and most commands do not need it.
    from importlib.metadata import distribution

    entries = distribution("yarn-gpu").entry_points.select(group="yarn_gpu.commands")
    return {entry.name: entry for entry in entries}


class _LazyGroup(click.Group):
    """Imports only the command that runs, since imports are most of a command's time."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted([*_COMMANDS, *_operator_commands()])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _COMMANDS:
            module_name = f"yarn_gpu.cli.commands.{cmd_name.replace('-', '_')}"
        elif cmd_name in _operator_commands():
            module_name = _operator_commands()[cmd_name].module
        else:
            return None
        # Imports make many objects and no garbage, so collecting meanwhile only costs time.
        gc.disable()
        try:
            module = importlib.import_module(module_name)
        finally:
            # These two calls move the new objects to the oldest generation. Otherwise the next
            # collection would go through them all.
            gc.freeze()
            gc.unfreeze()
            gc.enable()
        command: click.Command = module.command
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="yarn-gpu", message="yarn-gpu %(version)s")
def root() -> None:
    """Run distributed GPU training on a Hadoop YARN cluster, or on this machine.

    Start with `yarn-gpu init --example`, then `yarn-gpu submit job.yaml --follow`.
    """


def main() -> NoReturn:
    # Otherwise gRPC logs each lost connection to stderr, beside our own account of it.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        if instruction := os.environ.get("_YARN_GPU_COMPLETE"):
            from yarn_gpu.cli import completion  # only the Tab key needs it

            code = completion.answer(root, instruction)
        else:
            code = run(sys.argv[1:])
    except BrokenPipeError:
        # Python flushes once more as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = PIPE_CLOSED
    # This saves a garbage collection at exit over everything that was imported.
    gc.freeze()
    sys.exit(code)


def run(args: list[str]) -> int:
    # These are detected before parsing, because they apply to the parser's own errors too.
    flags = args[: args.index("--")] if "--" in args else args
    as_json, local = "--json" in flags, "--local" in flags
    try:
        with root.make_context("yarn-gpu", list(args)) as context:
            root.invoke(context)
    except click.exceptions.Exit as done:
        return done.exit_code
    except click.ClickException as error:
        if as_json:
            return _fail(
                BadInputError(error.format_message(), reason="USAGE"), as_json=as_json, local=local
            )
        # It may quote the name of a file, which can hold any character.
        error.show(said := io.StringIO())
        output.note(said.getvalue().removesuffix("\n"))
        return error.exit_code
    except YarnGpuError as error:
        return _fail(error, as_json=as_json, local=local)
    except BrokenPipeError:
        raise
    except OSError as error:
        return _fail(from_os(error), as_json=as_json, local=local)
    except KeyboardInterrupt:
        if as_json:
            _fail(YarnGpuError("Interrupted.", reason="INTERRUPTED"), as_json=as_json, local=local)
        return INTERRUPTED
    return 0


def _fail(error: YarnGpuError, *, as_json: bool, local: bool) -> int:
    if as_json:
        output.json_line({"error": {"reason": error.reason, "message": str(error)}})
    else:
        output.note(suggestions.adapt(f"Error: {error}", local=local))
    return error.exit_code
