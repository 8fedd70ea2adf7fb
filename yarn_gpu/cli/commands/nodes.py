import click

from yarn_gpu.base import output
from yarn_gpu.cli import connection, options
from yarn_gpu.cli.render import nodes as render_nodes
from yarn_gpu.client import discovery
from yarn_gpu.protocol.plain import to_plain


@click.command("nodes")
@options.local
@options.as_json
def command(local: bool, as_json: bool) -> None:
    """Show what is free on each node."""
    location = discovery.locate(local=local)
    is_new = connection.is_new(location)
    if is_new:
        connection.refuse_on_hadoop_host(location, local=local)
    with connection.open_client(location, announce=is_new) as client:
        nodes = list(client.list_nodes())
    if as_json:
        output.json_document({"nodes": [to_plain(node) for node in nodes]})
    elif nodes:
        output.show(render_nodes.node_table(nodes))
    else:
        output.note("The scheduler knows of no running node.")
