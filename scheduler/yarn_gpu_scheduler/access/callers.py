"""The authenticated user who made a call."""

from typing import Any, Literal, NamedTuple


class Caller(NamedTuple):
    name: str
    is_operator: bool
    proof: Literal["operator-token", "token", "kerberos"] = "operator-token"
    # The token's id, or the whole principal.
    credential: str = ""

    def acts_for(self, user: str) -> bool:
        return self.is_operator or self.name == user


def caller_of(context: Any) -> Caller:
    """Return the caller that the guard has attached to a handler's context."""
    caller: Caller = context.caller
    return caller
