import click

from yarn_gpu.base import output
from yarn_gpu.cli import connection, options
from yarn_gpu.cli.render import explanation
from yarn_gpu.protocol.plain import to_plain


@click.command("why")
@options.job
@options.local
@options.as_json
def command(job_id: str, local: bool, as_json: bool) -> None:
    """Say why a job waits, and when it may start."""
    with connection.connect(local=local) as client:
        why = client.explain(job_id)
    if as_json:
        output.json_document(to_plain(why))
    else:
        output.show(explanation.of_job(why))
