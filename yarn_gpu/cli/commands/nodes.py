import click

from yarn_gpu.cli.connection import Invocation, with_invocation
from yarn_gpu.cli.render import nodes as render_nodes


@click.command("nodes")
@with_invocation
def command(cli: Invocation) -> None:
    """Show what is free on each node."""
    cli.start_new_scheduler()
    empty = "The scheduler knows of no running node."
    cli.show_list("nodes", list(cli.client.list_nodes()), render_nodes.node_table, empty)
