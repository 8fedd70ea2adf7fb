import click

from yarn_gpu.base import output
from yarn_gpu.cli import connection, options
from yarn_gpu.cli.render import nodes as render_nodes
from yarn_gpu.protocol.plain import to_plain


@click.command("nodes")
@options.local
@options.as_json
def command(local: bool, as_json: bool) -> None:
    """Show what is free on each node."""
    with connection.connect(local=local, start=True) as client:
        nodes = list(client.list_nodes())
    if as_json:
        output.json_document({"nodes": [to_plain(node) for node in nodes]})
    elif nodes:
        output.show(render_nodes.node_table(nodes))
    else:
        output.note("The scheduler knows of no running node.")
