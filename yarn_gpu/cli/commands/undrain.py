import click

from yarn_gpu.base import output
from yarn_gpu.cli import connection, options
from yarn_gpu.cli.render import nodes as render_nodes
from yarn_gpu.protocol.plain import to_plain
from yarn_gpu.v1.api_pb2 import UndrainNodeRequest
from yarn_gpu.v1.api_pb2_grpc import SchedulerServiceStub


@click.command("undrain")
@click.argument("node", callback=options.text)
@options.local
@options.as_json
def command(node: str, local: bool, as_json: bool) -> None:
    """Put a node back in service, and forget its failures."""
    request = UndrainNodeRequest(node=node)
    with connection.connect(local=local) as client:
        opened = client.unary(client.stub(SchedulerServiceStub).UndrainNode, request).node
    if as_json:
        output.json_document(to_plain(opened))
    else:
        output.show([render_nodes.headline(opened)])
