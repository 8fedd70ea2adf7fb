"""The key that the schedulers share, which keeps secrets from whoever can read the database."""

import os
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from yarn_gpu.errors import BadInputError

_MIN_CHARACTERS = 32
_MAX_BYTES = 4096
_SALT_BYTES = 16
# Each value has a key of its own, so one nonce can serve any number of values.
_NONCE = bytes(12)


class StateKey:
    """Encrypts and authenticates values with AES-256-GCM."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._secret = _read(path)

    def seal(self, data: bytes) -> bytes:
        salt = os.urandom(_SALT_BYTES)
        return salt + self._cipher(salt).encrypt(_NONCE, data, None)

    def unseal(self, stored: bytes) -> bytes | None:
        """Return None if another key sealed the value, or if it has been changed."""
        try:
            return self._cipher(stored[:_SALT_BYTES]).decrypt(_NONCE, stored[_SALT_BYTES:], None)
        except InvalidTag:
            return None

    def _cipher(self, salt: bytes) -> AESGCM:
        return AESGCM(HKDF(SHA256(), 32, salt, b"yarn-gpu state").derive(self._secret))


def _read(path: Path) -> bytes:
    create = f"`(umask 077; openssl rand -hex 32 > {path})`"
    try:
        with path.open("rb") as file:
            status, content = os.fstat(file.fileno()), file.read(_MAX_BYTES)
    except OSError as error:
        raise BadInputError(
            f"state_key_file: cannot read {path}: {error.strerror}. Copy it from another scheduler "
            f"of this database. For a new database, create it with {create}.",
            reason="STATE_KEY",
        ) from None
    # Root may let the scheduler's group read it, as for PostgreSQL's own keys.
    if status.st_mode & (0o037 if status.st_uid == 0 != os.geteuid() else 0o077):
        raise BadInputError(
            f"state_key_file: other accounts can read or change {path}. Run `chmod 600 {path}`.",
            reason="STATE_KEY",
        )
    # An editor may add a byte order mark or change the line's end, and the key stays the same.
    secret = content.removeprefix(b"\xef\xbb\xbf").strip()
    if len(secret) < _MIN_CHARACTERS:
        raise BadInputError(
            f"state_key_file: {path} must hold at least {_MIN_CHARACTERS} random characters. "
            f"Create it with {create}.",
            reason="STATE_KEY",
        )
    return secret
