from pathlib import Path

import click

from yarn_gpu.base import output
from yarn_gpu.cli import options


@click.command("replace-operator-token")
@options.scheduler_config
@options.as_json
def command(config: Path, as_json: bool) -> None:
    """Replace the operator's token in client.yaml, from the scheduler's next start on.

    Run it on a scheduler's host, as its account. Running jobs and users' tokens are not affected.
    """
    from yarn_gpu_scheduler.config.loading import load_config
    from yarn_gpu_scheduler.operations.stored_state import replace_operator_token

    replace_operator_token(load_config(config))
    if as_json:
        output.json_document({"replaced": True})
    else:
        output.show(["Now restart the scheduler and any standby. The old token works until then."])
