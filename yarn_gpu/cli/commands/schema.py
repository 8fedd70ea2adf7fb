import click

from yarn_gpu.cli import options, output
from yarn_gpu.job_schema import job_schema


@click.command("schema")
@options.as_json
def command(as_json: bool) -> None:
    """Print the job file's JSON Schema, for editors."""
    output.json_document(job_schema())
