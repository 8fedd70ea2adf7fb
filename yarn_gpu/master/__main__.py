"""The master's entry point. A backend runs `-m yarn_gpu.master BACKEND` beside its credentials."""

import logging
import os
import sys
from pathlib import Path

import grpc

from yarn_gpu.base.clocks import run_awake
from yarn_gpu.containers.host import Host
from yarn_gpu.containers.interface import Containers
from yarn_gpu.containers.local import LocalContainers
from yarn_gpu.master.master import await_allocation, run_master
from yarn_gpu.protocol.credentials import read_master_credentials
from yarn_gpu.v1.job_pb2 import END_REASON_COMPLETED


def _containers(backend: str) -> Containers:
    if backend != "yarn":
        return LocalContainers()
    from yarn_gpu.containers.yarn import YarnContainers

    return YarnContainers()


async def _main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s master: %(message)s")
    credentials, containers = read_master_credentials(Path()), _containers(sys.argv[1])
    host, failed = Host(), True
    try:
        if admitted := await await_allocation(credentials, containers, host):
            failed = (await run_master(admitted, containers, host)).reason != END_REASON_COMPLETED
        else:
            failed = False
    except grpc.aio.AioRpcError as error:
        logging.error(
            "No gang from the scheduler at %s: %s", credentials.scheduler.address, error.details()
        )
    finally:
        containers.close()
    # gRPC's own shutdown can take seconds, while YARN keeps the master's container.
    os._exit(failed)


if __name__ == "__main__":
    run_awake(_main())
