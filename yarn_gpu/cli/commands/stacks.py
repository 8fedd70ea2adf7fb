from collections.abc import Iterator, Sequence
from itertools import groupby

import click

from yarn_gpu.cli import options
from yarn_gpu.cli.connection import Invocation, with_invocation
from yarn_gpu.client import debugging
from yarn_gpu.v1.debug_pb2 import StackGroup


@click.command("stacks")
@options.job
@options.some_workers
@with_invocation
def command(cli: Invocation, job_id: str, role: str, worker: int | None) -> None:
    """Show where each rank of a running job is. Ranks at the same place are shown once."""
    found = debugging.stacks(cli.client, job_id, role, worker)
    cli.show(found, lambda _: [line for group in found.groups for line in ("", *_lines(group))][1:])


def _lines(group: StackGroup) -> Iterator[str]:
    who = f"{'ranks' if len(group.ranks) > 1 else 'rank'} {_ranges(group.ranks)}"
    title = f"Child processes of {who}" if group.stack.child else who.capitalize()
    yield f"{title} ({group.role}):" if group.role else f"{title}:"
    if group.stack.missing:
        yield f"  {group.stack.missing}"
    for frame in group.stack.frames:
        yield f'  File "{frame.file}", line {frame.line}, in {frame.function}'
        if frame.source:
            yield f"    {frame.source}"


def _ranges(ranks: Sequence[int]) -> str:
    """Such as "0-2, 5"."""
    runs = groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])
    spans = ([rank for _, rank in run] for _, run in runs)
    return ", ".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
