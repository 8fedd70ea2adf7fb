"""The secrets that a container starts with.

They come as owner-only files, since YARN copies a container's environment into its logs.
"""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from yarn_gpu.base.files import write_private
from yarn_gpu.protocol.rpc.endpoint import Endpoint
from yarn_gpu.protocol.rpc.server import KeyPair

MASTER_FILE = "master.json"
WORKER_FILE = "worker.json"


@dataclass(frozen=True)
class MasterCredentials:
    """What a master needs to call the scheduler, and to serve its workers over TLS."""

    # The endpoint's token is that of the allocation for which the master was launched.
    scheduler: Endpoint
    keys: KeyPair
    worker_token: str = field(repr=False)
    # After an allocation, the master asks for another.
    lingers: bool = False
    # After an allocation, its containers wait for another too.
    keeps_containers: bool = False

    def for_several_jobs(self, *, containers: bool) -> "MasterCredentials":
        return replace(self, lingers=True, keeps_containers=containers)


@dataclass(frozen=True)
class WorkerCredentials:
    """What a container's workers need to call their master."""

    token: str = field(repr=False)
    certificate: str
    keeps_container: bool

    def master_at(self, address: str) -> Endpoint:
        return Endpoint(address, self.token, self.certificate)


def write_credentials(folder: Path, credentials: MasterCredentials) -> None:
    token, certificate = credentials.worker_token, credentials.keys.certificate
    worker = WorkerCredentials(token, certificate, credentials.keeps_containers)
    write_private(folder / MASTER_FILE, json.dumps(asdict(credentials)).encode())
    write_private(folder / WORKER_FILE, json.dumps(asdict(worker)).encode())


def read_master_credentials(folder: Path) -> MasterCredentials:
    fields = json.loads((folder / MASTER_FILE).read_bytes())
    scheduler, keys = Endpoint(**fields["scheduler"]), KeyPair(**fields["keys"])
    return MasterCredentials(**fields | {"scheduler": scheduler, "keys": keys})


def read_worker_credentials(folder: Path) -> WorkerCredentials:
    return WorkerCredentials(**json.loads((folder / WORKER_FILE).read_bytes()))
