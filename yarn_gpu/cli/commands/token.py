import click

from yarn_gpu.base import output
from yarn_gpu.base.output import local_time
from yarn_gpu.base.units import parse_duration_s
from yarn_gpu.cli import options
from yarn_gpu.cli.connection import Invocation, with_invocation
from yarn_gpu.client.client import PAGE_SIZE
from yarn_gpu.errors import BadInputError
from yarn_gpu.protocol.plain import enum_name
from yarn_gpu.v1 import token_pb2 as pb
from yarn_gpu.v1.token_pb2_grpc import TokenServiceStub

# This is far above the scheduler's limit, and within what the protocol can carry.
_MAX_LIFETIME_S = 10**9


@click.group("token")
def command() -> None:
    """Create, list and revoke tokens, for services and for clusters without Kerberos."""


@command.command("create")
@click.argument("user", callback=options.text)
@click.option("--lifetime", metavar="DURATION", help="Default 90d, at most 366d.")
@click.option("--note", callback=options.text, help="What it is for.")
@with_invocation
def create(cli: Invocation, user: str, lifetime: str | None, note: str | None) -> None:
    """Print a new token that acts as USER. For operators."""
    request = pb.CreateTokenRequest(user=user, note=note or "")
    if lifetime is not None:
        try:
            request.lifetime.seconds = round(min(parse_duration_s(lifetime), _MAX_LIFETIME_S))
        except ValueError as error:
            raise BadInputError(f"--lifetime: {error}") from None
    made = cli.client.unary(cli.client.stub(TokenServiceStub).CreateToken, request)
    cli.show(made, lambda _: [made.secret])
    if not cli.as_json:
        cli.note(
            f"Token {made.token.id} acts as {user} until {_end(made.token)}. "
            "Put it in YARN_GPU_TOKEN; it is not shown again."
        )


@command.command("list")
@with_invocation
def list_tokens(cli: Invocation) -> None:
    """List your tokens, or as an operator everyone's."""
    request = pb.ListTokensRequest(page_size=PAGE_SIZE)
    pages = cli.client.pages(cli.client.stub(TokenServiceStub).ListTokens, request)
    tokens = [token for page in pages for token in page.tokens]
    cli.show_list("tokens", tokens, _table, "There are no tokens.")


@command.command("revoke")
@click.argument("token_id", metavar="ID", callback=options.text)
@with_invocation
def revoke(cli: Invocation, token_id: str) -> None:
    """End a token and its open streams. Jobs that it submitted carry on."""
    request = pb.RevokeTokenRequest(token_id=token_id)
    token = cli.client.unary(cli.client.stub(TokenServiceStub).RevokeToken, request).token
    cli.show(token, lambda _: [f"Token {token.id}, of {token.user}, is revoked."])


def _table(tokens: list[pb.Token]) -> list[str]:
    rows = [(t.id, t.user, _state(t), _end(t), t.creator, t.note) for t in tokens]
    return output.table([("ID", "USER", "STATE", "UNTIL", "CREATOR", "NOTE"), *rows])


def _state(token: pb.Token) -> str:
    return enum_name(pb.TokenState.DESCRIPTOR, token.state) or "UNKNOWN"


def _end(token: pb.Token) -> str:
    return local_time(token.end_time.seconds)
