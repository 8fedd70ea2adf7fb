"""Finds out who is calling, from the call's `authorization` header."""

import getpass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.access.kerberos import Acceptor
from yarn_gpu_scheduler.config.accounts import Groups
from yarn_gpu_scheduler.config.file import Access
from yarn_gpu_scheduler.state.files import Files
from yarn_gpu_scheduler.state.identity import Identity
from yarn_gpu_scheduler.state.restore_note import COMMAND, read_unconfirmed
from yarn_gpu_scheduler.state.tokens import Token, Tokens, ended


class Caller(NamedTuple):
    """An authenticated user, and how they proved who they are."""

    name: str
    is_operator: bool
    proof: Literal["operator-token", "token", "kerberos"] = "operator-token"
    # The token's id, or the whole principal.
    credential: str = ""

    def acts_for(self, user: str) -> bool:
        return self.is_operator or self.name == user

    def owner_filter(self, asked: str) -> str:
        """Return the owner whose jobs a list may show, or "" for everyone's."""
        if asked and not self.acts_for(asked):
            problem = f"Only operators may list others' jobs, and {self.name} is not one."
            raise YarnGpuError(problem, reason="NOT_OPERATOR")
        return asked if self.is_operator else self.name


async def is_operator(user: str, access: Access, groups: Groups) -> bool:
    return user in access.operators or await groups.includes(access.operator_groups, user)


def caller_of(context: Any) -> Caller:
    """Return the caller that the guard has attached to a handler's context."""
    caller: Caller = context.caller
    return caller


class Authenticator:
    """Accepts a Kerberos ticket, a user's token, or the operator's token from the state folder."""

    def __init__(self, access: Access, state_dir: Path, identity: Identity, files: Files) -> None:
        self.tokens = Tokens(files)
        self._files = files
        self._unconfirmed = read_unconfirmed(files)
        self._access = access
        self._identity = identity
        self._kerberos = Acceptor(access, state_dir) if access.principal else None
        self._groups = Groups()
        self._own_account = getpass.getuser()

    async def caller(self, scheme: str, value: str) -> Caller:
        if scheme == "negotiate" and self._kerberos:
            user, principal = self._kerberos.accept(value)
            return Caller(user, await self._is_operator(user), "kerberos", principal)
        if scheme == "bearer" and (token := self.tokens.check(value)):
            if token.state != "ACTIVE":
                raise ended(token)
            self._check_restore_confirmed(token)
            return Caller(token.user, await self._is_operator(token.user), "token", token.id)
        if scheme == "bearer" and self._identity.is_client(value):
            return Caller(self._own_account, True, "operator-token")
        problem = {
            "bearer": "The scheduler does not know this token.",
            "negotiate": "This scheduler does not accept Kerberos.",
        }.get(scheme if value else "", "The call has no credentials.")
        advice = "Ask an operator for a token, and put it in YARN_GPU_TOKEN."
        if self._kerberos:
            advice = "Use Kerberos, with no token set, or ask an operator for a token."
        raise YarnGpuError(f"{problem} {advice}", reason="UNAUTHENTICATED")

    async def refreshed(self, caller: Caller) -> Caller:
        """Check a caller who signed in earlier, and return them with their present rights."""
        if caller.proof == "operator-token":
            return caller
        self.active_token_of(caller)
        return caller._replace(is_operator=await self._is_operator(caller.name))

    def active_token_of(self, caller: Caller) -> Token | None:
        """Return the token that the caller came with, if any. Refuse one that has ended since."""
        token = self.tokens.get(caller.credential) if caller.proof == "token" else None
        if token and token.state != "ACTIVE":
            raise ended(token)
        return token

    def _check_restore_confirmed(self, token: Token) -> None:
        """Refuse a token from a backup until an operator has confirmed the restore."""
        if self._unconfirmed:
            self._unconfirmed = read_unconfirmed(self._files)
        if self._unconfirmed and token.create_s <= self._unconfirmed.old_tokens_until_s:
            raise YarnGpuError(
                f"{self._unconfirmed.cause}, and token {token.id} may have been revoked since. "
                f"It works again once an operator has checked the tokens and run {COMMAND}.",
                reason="UNAUTHENTICATED",
            )

    async def _is_operator(self, user: str) -> bool:
        return await is_operator(user, self._access, self._groups)
