import os
from pathlib import Path

import click

from yarn_gpu.base.files import home, private_folder
from yarn_gpu.cli import options
from yarn_gpu.client import discovery
from yarn_gpu.gpu.device_lists import CUDA_VARIABLE, named_devices
from yarn_gpu.protocol import passed_variables


@click.command("serve")
@click.option(
    "--config",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    help="The scheduler's configuration. Without it, the personal scheduler runs.",
)
@options.device
@options.local
def command(config: Path | None, device: str | None, local: bool) -> None:
    """Run a scheduler in the foreground."""
    if config and local:
        raise click.UsageError("--local runs the personal scheduler, which takes no --config.")
    if config and device:
        raise click.UsageError(
            f"--device is for the personal scheduler. With `backend: local`, set {CUDA_VARIABLE}."
        )
    from yarn_gpu_scheduler.server.serve import serve, serve_personal

    if config:
        serve(config)
        return
    private_folder(home())
    # Its jobs inherit its environment, and must get the same as when `submit` starts it.
    kept = passed_variables.for_scheduler()
    if device:
        from yarn_gpu.gpu.discovery import indexed_gpus, uuids_by_index

        kept[CUDA_VARIABLE] = ",".join(named_devices(device, uuids_by_index(indexed_gpus())))
    elif CUDA_VARIABLE in os.environ:
        # A scheduler that `submit` starts ignores this variable, because it goes on to serve other
        # shells.
        kept[CUDA_VARIABLE] = os.environ[CUDA_VARIABLE]
    os.environ.clear()
    os.environ.update(kept)
    serve_personal(discovery.personal_folder(), exit_when_idle=False)
