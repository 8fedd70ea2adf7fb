import click

from yarn_gpu.cli import options
from yarn_gpu.cli.connection import Invocation, with_invocation
from yarn_gpu.cli.render import nodes as render_nodes
from yarn_gpu.v1.api_pb2 import UndrainNodeRequest
from yarn_gpu.v1.api_pb2_grpc import SchedulerServiceStub


@click.command("undrain")
@click.argument("node", callback=options.text)
@with_invocation
def command(cli: Invocation, node: str) -> None:
    """Put a node back in service, forget its failures, and cancel a planned drain."""
    request = UndrainNodeRequest(node=node)
    opened = cli.client.unary(cli.client.stub(SchedulerServiceStub).UndrainNode, request).node
    cli.show(opened, render_nodes.headline)
