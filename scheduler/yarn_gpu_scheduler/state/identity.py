"""Who the scheduler is. It survives restarts, so that running masters can call again."""

import hmac
import secrets
import time
from pathlib import Path

import msgspec

from yarn_gpu.base.files import write_private
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.protocol.rpc.server import KeyPair
from yarn_gpu_scheduler.core.model.events import AllocationId
from yarn_gpu_scheduler.state.certificates import new_key_pair

IDENTITY = "identity.json"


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
    # Raising it replaces the token in client.yaml. Masters' tokens stay as they are.
    operator_token_number: int = 1

    @classmethod
    def new(cls) -> "Identity":
        return cls(id=secrets.token_hex(6), secret=secrets.token_hex(32), keys=new_key_pair())

    @classmethod
    def decode(cls, stored: bytes, called: str) -> "Identity":
        try:
            return msgspec.json.decode(stored, type=cls)
        except msgspec.DecodeError as error:
            raise YarnGpuError(f"{called} is damaged: {error}. Restore it from a copy.") from None

    @classmethod
    def load(cls, path: Path) -> "Identity":
        if not path.exists():
            cls.new().save(path)
        return cls.decode(path.read_bytes(), str(path))

    def encode(self) -> bytes:
        return msgspec.json.encode(self)

    def save(self, path: Path) -> None:
        write_private(path, self.encode())

    def replace_operator_token(self) -> None:
        """Raise the number at least to the time, so that a restored identity repeats none."""
        self.operator_token_number = max(self.operator_token_number + 1, int(time.time()))

    @property
    def client_token(self) -> str:
        return self._sign(f"client {self.operator_token_number}")

    def is_client(self, token: str) -> bool:
        return hmac.compare_digest(token.encode(), self.client_token.encode())

    def master_token(self, allocation: AllocationId) -> str:
        return self._token("master", str(allocation))

    def allocation_of(self, token: str) -> AllocationId | None:
        """Return the allocation that a master's token is for, or None if it is not genuine."""
        return self._verify("master", token)

    def worker_token(self, allocation: AllocationId) -> str:
        """Return the token of an allocation's workers, which only lets them return a lease."""
        return self._token("worker", str(allocation))

    def allocation_of_worker(self, token: str) -> AllocationId | None:
        return self._verify("worker", token)

    def _token(self, role: str, allocation: str) -> str:
        return f"{allocation}.{self._sign(f'{role} {allocation}')}"

    def _verify(self, role: str, token: str) -> AllocationId | None:
        name = token.rpartition(".")[0]
        is_genuine = hmac.compare_digest(token.encode(), self._token(role, name).encode())
        return AllocationId.parse(name) if is_genuine else None

    def _sign(self, subject: str) -> str:
        return hmac.digest(self.secret.encode(), subject.encode(), "sha256").hex()
