import click

from yarn_gpu.base import output
from yarn_gpu.base.output import local_time
from yarn_gpu.base.units import parse_duration_s
from yarn_gpu.cli import connection, options
from yarn_gpu.errors import BadInputError
from yarn_gpu.protocol.plain import enum_name, to_plain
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
@options.local
@options.as_json
def create(user: str, lifetime: str | None, note: str | None, local: bool, as_json: bool) -> None:
    """Print a new token that acts as USER. For operators."""
    request = pb.CreateTokenRequest(user=user, note=note or "")
    if lifetime is not None:
        try:
            request.lifetime.seconds = round(min(parse_duration_s(lifetime), _MAX_LIFETIME_S))
        except ValueError as error:
            raise BadInputError(f"--lifetime: {error}") from None
    with connection.connect(local=local) as client:
        made = client.unary(client.stub(TokenServiceStub).CreateToken, request)
    if as_json:
        output.json_document(to_plain(made))
        return
    output.show([made.secret])
    output.note(
        f"Token {made.token.id} acts as {user} until {_end(made.token)}. "
        "Put it in YARN_GPU_TOKEN; it is not shown again."
    )


@command.command("list")
@options.local
@options.as_json
def list_tokens(local: bool, as_json: bool) -> None:
    """List your tokens, or as an operator everyone's."""
    with connection.connect(local=local) as client:
        request = pb.ListTokensRequest(page_size=1000)
        pages = client.pages(client.stub(TokenServiceStub).ListTokens, request)
        tokens = [token for page in pages for token in page.tokens]
    if as_json:
        output.json_document({"tokens": [to_plain(token) for token in tokens]})
    elif tokens:
        rows = [(t.id, t.user, _state(t), _end(t), t.creator, t.note) for t in tokens]
        output.show(output.table([("ID", "USER", "STATE", "UNTIL", "CREATOR", "NOTE"), *rows]))
    else:
        output.note("There are no tokens.")


@command.command("revoke")
@click.argument("token_id", metavar="ID", callback=options.text)
@options.local
@options.as_json
def revoke(token_id: str, local: bool, as_json: bool) -> None:
    """End a token and its open streams. Jobs that it submitted carry on."""
    request = pb.RevokeTokenRequest(token_id=token_id)
    with connection.connect(local=local) as client:
        token = client.unary(client.stub(TokenServiceStub).RevokeToken, request).token
    if as_json:
        output.json_document(to_plain(token))
    else:
        output.show([f"Token {token.id}, of {token.user}, is revoked."])


def _state(token: pb.Token) -> str:
    return enum_name(pb.TokenState.DESCRIPTOR, token.state) or "UNKNOWN"


def _end(token: pb.Token) -> str:
    return local_time(token.end_time.seconds)
