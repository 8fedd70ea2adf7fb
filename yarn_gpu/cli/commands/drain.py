import click

from yarn_gpu.cli import options
from yarn_gpu.cli.connection import Invocation, with_invocation
from yarn_gpu.cli.render import nodes as render_nodes
from yarn_gpu.v1.api_pb2 import DrainNodeRequest
from yarn_gpu.v1.api_pb2_grpc import SchedulerServiceStub


@click.command("drain")
@click.argument("node", callback=options.text)
@click.option("--reason", required=True, callback=options.text, help="Shown to every user.")
@with_invocation
def command(cli: Invocation, node: str, reason: str) -> None:
    """Take a node out of service. Its jobs save and move; those that cannot save run to the end."""
    request = DrainNodeRequest(node=node, reason=reason)
    drained = cli.client.unary(cli.client.stub(SchedulerServiceStub).DrainNode, request).node
    cli.show(drained, render_nodes.headline)
