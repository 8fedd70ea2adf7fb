"""The secrets that a container starts with.

They come as owner-only files, since YARN copies a container's environment into its logs.
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from yarn_gpu.base.files import write_private
from yarn_gpu.protocol.rpc.endpoint import Endpoint
from yarn_gpu.protocol.rpc.server import KeyPair

MASTER_FILE = "master.json"
WORKER_FILE = "worker.json"
# A master gives these to a container in its environment. None of them is secret.
MASTER_ADDRESS_VARIABLE = "YARN_GPU_MASTER_ADDRESS"
WORKER_VARIABLE = "YARN_GPU_WORKER"
SILENCE_VARIABLE = "YARN_GPU_SILENCE_S"


@dataclass(frozen=True)
class MasterCredentials:
    """What a master needs to call the scheduler, and to serve its workers over TLS."""

    # The endpoint's token is valid only for this master's allocation.
    scheduler: Endpoint
    keys: KeyPair
    worker_token: str = field(repr=False)
    # An early master's job is still queued, and its token only allows it to wait for that job.
    early: bool = False


def write_credentials(folder: Path, credentials: MasterCredentials) -> None:
    worker = {"token": credentials.worker_token, "certificate": credentials.keys.certificate}
    write_private(folder / MASTER_FILE, json.dumps(asdict(credentials)).encode())
    write_private(folder / WORKER_FILE, json.dumps(worker).encode())


def read_master_credentials(folder: Path) -> MasterCredentials:
    fields = json.loads((folder / MASTER_FILE).read_bytes())
    scheduler, keys = Endpoint(**fields["scheduler"]), KeyPair(**fields["keys"])
    return MasterCredentials(scheduler, keys, fields["worker_token"], fields["early"])


def read_worker_credentials(folder: Path, master_address: str) -> Endpoint:
    return Endpoint(master_address, **json.loads((folder / WORKER_FILE).read_bytes()))
