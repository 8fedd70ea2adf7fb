import contextlib
import time

import click
from google.protobuf.timestamp_pb2 import Timestamp

from yarn_gpu.base.units import parse_duration_s, parse_time_s
from yarn_gpu.cli import options
from yarn_gpu.cli.connection import Invocation, with_invocation
from yarn_gpu.cli.render import nodes as render_nodes
from yarn_gpu.v1.api_pb2 import DrainNodeRequest
from yarn_gpu.v1.api_pb2_grpc import SchedulerServiceStub


def _time(_context: click.Context, _option: click.Parameter, text: str | None) -> Timestamp | None:
    if text is None:
        return None
    with contextlib.suppress(ValueError):
        return Timestamp(seconds=parse_time_s(text))
    # 02:00:00 would be read as two hours from now, though it looks like a time of day.
    if ":" not in text:
        with contextlib.suppress(ValueError, OverflowError):
            return Timestamp(seconds=round(time.time() + parse_duration_s(text)))
    raise click.BadParameter("write it like 2026-03-01T09:00+01:00, or 2h for two hours from now.")


@click.command("drain")
@click.argument("node", callback=options.text)
@click.option("--reason", required=True, callback=options.text, help="Shown to every user.")
@click.option(
    "--at",
    metavar="TIME",
    callback=_time,
    help="Drain it later, and until then start only jobs that can end or move in time. A date and "
    "time, in UTC unless it has an offset, or how long from now.",
)
@with_invocation
def command(cli: Invocation, node: str, reason: str, at: Timestamp | None) -> None:
    """Take a node out of service. Its jobs save and move; those that cannot save run to the end."""
    request = DrainNodeRequest(node=node, reason=reason, drain_time=at)
    drained = cli.client.unary(cli.client.stub(SchedulerServiceStub).DrainNode, request).node
    cli.show(drained, render_nodes.headline)
