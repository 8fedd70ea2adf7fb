import click

from yarn_gpu.base import output
from yarn_gpu.cli import connection, options
from yarn_gpu.cli.render import nodes as render_nodes
from yarn_gpu.protocol.plain import to_plain
from yarn_gpu.v1.api_pb2 import DrainNodeRequest
from yarn_gpu.v1.api_pb2_grpc import SchedulerServiceStub


@click.command("drain")
@click.argument("node", callback=options.text)
@click.option("--reason", required=True, callback=options.text, help="Shown to every user.")
@options.local
@options.as_json
def command(node: str, reason: str, local: bool, as_json: bool) -> None:
    """Take a node out of service. Its jobs save and move; those that cannot save run to the end."""
    request = DrainNodeRequest(node=node, reason=reason)
    with connection.connect(local=local) as client:
        drained = client.unary(client.stub(SchedulerServiceStub).DrainNode, request).node
    if as_json:
        output.json_document(to_plain(drained))
    else:
        output.show([render_nodes.headline(drained)])
