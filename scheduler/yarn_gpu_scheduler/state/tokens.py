"""Tokens that stand for a user, expire and can be revoked. Only their hashes are stored."""

import contextlib
import hashlib
import hmac
import secrets
import time
from collections.abc import Callable, Iterator

import msgspec

from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.state.files import Files

FORMAT = 1
TOKENS = "tokens.json"
MAX_TOKENS = 10_000
# The prefix lets a scanner for leaked secrets recognize a token.
_PREFIX = "ygt"
# An ended token is kept for this long, so that a refusal can say what became of it.
_KEEP_ENDED_S = 30 * 86400


class Token(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    user: str
    note: str
    creator: str
    create_s: float
    end_s: float
    revoked: bool = False
    # 256 random bits cannot be guessed, so a fast hash is enough.
    sha256: str

    @property
    def state(self) -> str:
        if self.revoked:
            return "REVOKED"
        return "ACTIVE" if time.time() < self.end_s else "EXPIRED"


class _Format(msgspec.Struct):
    format: int


class _File(_Format):
    tokens: list[Token]


class Tokens:
    """Creates, checks and revokes users' tokens, and keeps them in one file."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._tokens = {token.id: token for token in _read(files)}
        self._watchers: dict[Callable[[], None], str] = {}

    def __iter__(self) -> Iterator[Token]:
        return iter(self._tokens.values())

    def get(self, token_id: str) -> Token | None:
        return self._tokens.get(token_id)

    def create(self, user: str, lifetime_s: float, note: str, creator: str) -> tuple[Token, str]:
        now_s = time.time()
        if sum(token.state == "ACTIVE" for token in self) >= MAX_TOKENS:
            raise YarnGpuError(
                f"There are {MAX_TOKENS} active tokens, which is the limit. Revoke some.",
                reason="TOO_MANY_TOKENS",
            )
        token_id = secrets.token_hex(6)
        secret = f"{_PREFIX}_{token_id}_{secrets.token_hex(32)}"
        token = Token(
            id=token_id,
            user=user,
            note=note,
            creator=creator,
            create_s=now_s,
            end_s=now_s + lifetime_s,
            sha256=_hash(secret),
        )
        kept = {each.id: each for each in self if each.end_s > now_s - _KEEP_ENDED_S}
        self._write(kept | {token.id: token})
        return token, secret

    def revoke(self, token: Token) -> Token:
        if not token.revoked:
            token = msgspec.structs.replace(
                token, revoked=True, end_s=min(token.end_s, time.time())
            )
        # The token stops working even if the write fails. The caller then gets the error, and can
        # repeat the call.
        self._tokens[token.id] = token
        for revoked, token_id in list(self._watchers.items()):
            if token_id == token.id:
                revoked()
        self._write(self._tokens)
        return token

    def check(self, secret: str) -> Token | None:
        """The token with this secret, whatever its state."""
        token = self._tokens.get(secret.removeprefix(f"{_PREFIX}_").partition("_")[0])
        return token if token and hmac.compare_digest(token.sha256, _hash(secret)) else None

    @contextlib.contextmanager
    def watching(self, token_id: str, revoked: Callable[[], None]) -> Iterator[None]:
        self._watchers[revoked] = token_id
        try:
            yield
        finally:
            del self._watchers[revoked]

    def _write(self, tokens: dict[str, Token]) -> None:
        self._files.write(TOKENS, msgspec.json.encode(_File(FORMAT, list(tokens.values()))))
        self._tokens = tokens


def ended(token: Token) -> YarnGpuError:
    how = "was revoked" if token.revoked else "expired"
    when = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(token.end_s))
    return YarnGpuError(
        f"Token {token.id} {how} at {when}. Ask an operator for a new one.",
        reason="UNAUTHENTICATED",
    )


def _hash(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def _read(files: Files) -> list[Token]:
    if (data := files.read(TOKENS)) is None:
        return []
    path = files.describe(TOKENS)
    try:
        if (found := msgspec.json.decode(data, type=_Format).format) > FORMAT:
            raise YarnGpuError(
                f"{path} has format {found}, from a newer yarn-gpu; this one reads {FORMAT}. "
                "Upgrade yarn-gpu."
            )
        return msgspec.json.decode(data, type=_File).tokens
    except msgspec.DecodeError as error:
        raise YarnGpuError(
            f"{path} is damaged: {error}. Restore it from a copy, or remove it to end all tokens."
        ) from None
