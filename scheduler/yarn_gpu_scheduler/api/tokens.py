"""The public API's calls on tokens."""

from typing import Any

from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu.v1 import token_pb2 as pb
from yarn_gpu.v1.token_pb2_grpc import TokenServiceServicer
from yarn_gpu_scheduler.access.authentication import caller_of
from yarn_gpu_scheduler.access.isolation import Isolation
from yarn_gpu_scheduler.api.paging import decode_token, next_page_token, page_size
from yarn_gpu_scheduler.config.accounts import NAME_RULE, is_name
from yarn_gpu_scheduler.engine import wire
from yarn_gpu_scheduler.state.tokens import Token, Tokens

_DAY_S = 86400
_DEFAULT_DAYS = 90
_MAX_DAYS = 366
_MAX_NOTE_CHARACTERS = 200


class TokensApi(TokenServiceServicer):
    """Creates, lists and revokes users' tokens."""

    def __init__(self, tokens: Tokens, isolation: Isolation) -> None:
        self._tokens = tokens
        self._isolation = isolation

    async def CreateToken(
        self, request: pb.CreateTokenRequest, context: Any
    ) -> pb.CreateTokenResponse:
        if (caller := caller_of(context)).proof == "token":
            # Otherwise a thief could use a stolen token to keep access after its revocation.
            raise YarnGpuError(
                "A token cannot make tokens. Use Kerberos, or the client.yaml in the "
                "scheduler's state folder.",
                reason="NOT_OPERATOR",
            )
        if not is_name(request.user):
            raise BadInputError(f"{request.user[:100]!r} is not a user's name. {NAME_RULE}")
        if len(request.note) > _MAX_NOTE_CHARACTERS or not request.note.isprintable():
            raise BadInputError(f"Keep the note to one line of {_MAX_NOTE_CHARACTERS} characters.")
        lifetime_s = float(_DEFAULT_DAYS * _DAY_S)
        if request.HasField("lifetime"):
            lifetime_s = request.lifetime.seconds + request.lifetime.nanos / 1e9
        if not 1 <= lifetime_s <= _MAX_DAYS * _DAY_S:
            raise BadInputError(f"A token's lifetime must be from 1s to {_MAX_DAYS}d.")
        # If this user's jobs would be refused, the operator should learn that now.
        await self._isolation.check(request.user)
        token, secret = self._tokens.create(request.user, lifetime_s, request.note, caller.name)
        return pb.CreateTokenResponse(token=_message(token), secret=secret)

    async def ListTokens(
        self, request: pb.ListTokensRequest, context: Any
    ) -> pb.ListTokensResponse:
        caller, size = caller_of(context), page_size(request.page_size)
        after = (0.0, "")
        if request.page_token:
            after = decode_token(request.page_token, tuple[float, str])
        visible = (t for t in self._tokens if caller.acts_for(t.user) and _position(t) > after)
        tokens = sorted(visible, key=_position)
        following = next_page_token([_position(token) for token in tokens], size)
        return pb.ListTokensResponse(tokens=map(_message, tokens[:size]), next_page_token=following)

    async def RevokeToken(
        self, request: pb.RevokeTokenRequest, context: Any
    ) -> pb.RevokeTokenResponse:
        token = self._tokens.get(request.token_id)
        if token is None or not caller_of(context).acts_for(token.user):
            # The id is not repeated, since people paste the whole token by mistake.
            raise YarnGpuError(
                "No token that you may revoke has this id. `yarn-gpu token list` shows them.",
                reason="TOKEN_NOT_FOUND",
            )
        return pb.RevokeTokenResponse(token=_message(self._tokens.revoke(token)))


def _position(token: Token) -> tuple[float, str]:
    return token.create_s, token.id


def _message(token: Token) -> pb.Token:
    return pb.Token(
        id=token.id,
        user=token.user,
        note=token.note,
        creator=token.creator,
        state=pb.TokenState.Value(f"TOKEN_STATE_{token.state}"),
        create_time=wire.timestamp(token.create_s),
        end_time=wire.timestamp(token.end_s),
    )
