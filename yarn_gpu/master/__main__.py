"""The master's entry point. A backend runs `-m yarn_gpu.master BACKEND` beside its credentials."""

import logging
import os
import sys
from pathlib import Path

from yarn_gpu.base.clocks import run_awake
from yarn_gpu.containers.host import Host
from yarn_gpu.containers.interface import Containers
from yarn_gpu.containers.local import LocalContainers
from yarn_gpu.master.serving import serve
from yarn_gpu.protocol.credentials import read_master_credentials


def _containers(backend: str) -> Containers:
    if backend != "yarn":
        return LocalContainers()
    from yarn_gpu.containers.yarn import YarnContainers

    return YarnContainers()


async def _main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s master: %(message)s")
    credentials, containers = read_master_credentials(Path()), _containers(sys.argv[1])
    try:
        has_succeeded = await serve(credentials, containers, Host())
    finally:
        containers.close()
    # gRPC's own shutdown can take seconds, while YARN keeps the master's container.
    os._exit(not has_succeeded)


if __name__ == "__main__":
    run_awake(_main())
