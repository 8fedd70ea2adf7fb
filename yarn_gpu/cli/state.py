"""For the commands that work on a scheduler's state folder, on its own host."""

from pathlib import Path

import click

config_option = click.option(
    "--config",
    required=True,
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    help="The scheduler's configuration.",
)
