"""The `--device` option."""

import click

from yarn_gpu.cli import options
from yarn_gpu.gpu.device_lists import DEVICES_VARIABLE

option = click.option(
    "--device",
    metavar="LIST",
    callback=options.text,
    help="On this machine, use only these GPUs, such as 0,2. Default: CUDA_VISIBLE_DEVICES.",
)


def local_env(device: str | None) -> dict[str, str]:
    return {DEVICES_VARIABLE: device} if device else {}
