"""Who the scheduler is. It survives restarts, so that running masters can call again."""

import hmac
import secrets
from pathlib import Path

import msgspec

from yarn_gpu.base.files import write_private
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.protocol.rpc.server import KeyPair
from yarn_gpu_scheduler.core.model.events import AllocationId
from yarn_gpu_scheduler.state.certificates import new_key_pair


class Identity(msgspec.Struct, kw_only=True):
    """The scheduler's id, secret and TLS keys. It signs and checks the tokens derived from them."""

    format: int = 1
    # Tags our YARN applications.
    id: str
    # The operator's and masters' tokens derive from it, so none has to be stored.
    secret: str
    keys: KeyPair
    # If the configuration leaves the port open, this is the port that was taken at the first start.
    port: int = 0
    # An operator adds 1 to replace the token in client.yaml. Masters' tokens stay as they are.
    operator_token_number: int = 1

    @classmethod
    def load(cls, path: Path) -> "Identity":
        if not path.exists():
            cls(id=secrets.token_hex(6), secret=secrets.token_hex(32), keys=new_key_pair()).save(
                path
            )
        try:
            return msgspec.json.decode(path.read_bytes(), type=cls)
        except msgspec.DecodeError as error:
            raise YarnGpuError(f"{path} is damaged: {error}. Restore it from a copy.") from None

    def save(self, path: Path) -> None:
        write_private(path, msgspec.json.encode(self))

    @property
    def client_token(self) -> str:
        return self._sign(f"client {self.operator_token_number}")

    def is_client(self, token: str) -> bool:
        return hmac.compare_digest(token.encode(), self.client_token.encode())

    def master_token(self, allocation: AllocationId, *, early: bool = False) -> str:
        """Return a master's token. An early master's only lets it wait for the ordinary one."""
        return f"{allocation}.{self._sign(_master(str(allocation), early))}"

    def allocation_of(self, token: str, *, early: bool = False) -> AllocationId | None:
        """The one allocation that a master's token speaks for."""
        name, _, signature = token.rpartition(".")
        if hmac.compare_digest(signature.encode(), self._sign(_master(name, early)).encode()):
            return AllocationId.parse(name)
        return None

    def worker_token(self, allocation: AllocationId) -> str:
        """Return the token of an allocation's workers, which only lets them return a lease."""
        return f"{allocation}.{self._sign(f'worker {allocation}')}"

    def allocation_of_worker(self, token: str) -> AllocationId | None:
        name, _, signature = token.rpartition(".")
        if hmac.compare_digest(signature.encode(), self._sign(f"worker {name}").encode()):
            return AllocationId.parse(name)
        return None

    def _sign(self, subject: str) -> str:
        return hmac.digest(self.secret.encode(), subject.encode(), "sha256").hex()


def _master(allocation: str, early: bool) -> str:
    return f"early master {allocation}" if early else f"master {allocation}"
