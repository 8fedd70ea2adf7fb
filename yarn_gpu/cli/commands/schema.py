import click

from yarn_gpu.base import output
from yarn_gpu.cli import options
from yarn_gpu.spec.schema import job_schema


@click.command("schema")
@options.as_json
def command(as_json: bool) -> None:
    """Print the job file's JSON Schema, for editors."""
    output.json_document(job_schema())
