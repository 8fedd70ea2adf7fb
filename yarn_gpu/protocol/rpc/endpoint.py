"""Where a gRPC server is, and what proves each side to the other."""

import binascii
import ipaddress
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import grpc

from yarn_gpu.base.files import write_private
from yarn_gpu.errors import BadInputError
from yarn_gpu.protocol.rpc.kerberos import Negotiator

MAX_MESSAGE_BYTES = 16 << 20
MESSAGE_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
)
# To size its window gRPC would ping after each message, which adds half to a heartbeat's cost.
FIXED_WINDOW = (("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 4 << 20))
# Self-signed certificates have this name. Callers pin the certificate, so it is valid on any host.
PINNED_NAME = "yarn-gpu.invalid"

_CHANNEL_OPTIONS = (
    *MESSAGE_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    # A restarted server is found again at once, not after gRPC's two minutes of back-off.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # Without pings, a stream to a host that lost power would wait for ever.
    ("grpc.keepalive_time_ms", 10_000),
    # This outlasts a pause of 30 s, and leaves time to dial again within the default silence.
    ("grpc.keepalive_timeout_ms", 35_000),
    ("grpc.http2.max_pings_without_data", 0),
)
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")


@dataclass(frozen=True)
class Endpoint:
    """A server's address, with the credentials for calling it.

    The `address` may list a scheduler and its standbys, separated by commas.
    """

    address: str
    token: str = field(default="", repr=False)
    # This is PEM text. Without it, a remote server needs a certificate that the system trusts.
    certificate: str = field(default="", repr=False)
    # This is the server's Kerberos principal, which a caller with no token authenticates to. For
    # several addresses it is one for all, or a list in the same order.
    principal: str = ""

    @property
    def addresses(self) -> tuple[str, ...]:
        return addresses_in(self.address)

    def each(self) -> tuple["Endpoint", ...]:
        """Return an endpoint for each address. Only such a one can be given a channel."""
        addresses, principals = self.addresses, self.principal.split(",")
        if len(principals) == 1:
            principals *= len(addresses)
        if len(principals) != len(addresses):
            raise BadInputError(
                f"There are {len(principals)} Kerberos principals for the {len(addresses)} "
                f"addresses {self.address}. Give one principal for each address, in their order."
            )
        pairs = dict(zip(addresses, map(str.strip, principals), strict=True))
        return tuple(replace(self, address=at, principal=name) for at, name in pairs.items())

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {self.token}"),) if self.token else ()


def addresses_in(text: str) -> tuple[str, ...]:
    # A socket's path may contain a comma.
    parts = re.split(r",(?=\s*unix:)" if text.startswith("unix:") else ",", text)
    return tuple(filter(None, map(str.strip, parts))) or (text,)


def join_endpoints(endpoints: Iterable[Endpoint]) -> Endpoint:
    """Return one endpoint for several schedulers, with the token of the first."""
    singles = list({one.address: one for joined in endpoints for one in joined.each()}.values())
    principals = [one.principal for one in singles]
    certificates = _CERTIFICATE.findall("".join(one.certificate for one in singles))
    return Endpoint(
        ",".join(one.address for one in singles),
        singles[0].token,
        "".join(f"{certificate}\n" for certificate in dict.fromkeys(certificates)),
        ",".join(principals) if len(set(principals)) > 1 else principals[0],
    )


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    is_host = host and host.isprintable() and not {"/", " ", ",", ";"} & set(host)
    if not is_host or not port.isdecimal() or int(port) > 65535:
        raise BadInputError(f"{address!r} is not an address. Write HOST:PORT or unix:PATH.")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def stays_on_this_machine(address: str) -> bool:
    """Return whether every address of a list does. Raises if any is not an address."""
    hosts = [split_address(one)[0] for one in addresses_in(address) if not one.startswith("unix:")]
    return all(map(is_loopback, hosts))


def open_channel(endpoint: Endpoint) -> grpc.Channel:
    credentials, options = _settings(endpoint)
    if credentials is None:
        return grpc.insecure_channel(endpoint.address, options)
    channel = grpc.secure_channel(endpoint.address, credentials, options)
    if endpoint.token or not endpoint.principal:
        return channel
    return grpc.intercept_channel(channel, Negotiator(endpoint.principal))


def open_async_channel(endpoint: Endpoint, *more: tuple[str, int]) -> grpc.aio.Channel:
    """Open the asyncio channel that a master or a worker uses."""
    credentials, options = _settings(endpoint)
    options += [*FIXED_WINDOW, *more]
    if credentials is None:
        return grpc.aio.insecure_channel(endpoint.address, options)
    return grpc.aio.secure_channel(endpoint.address, credentials, options)


def _settings(
    endpoint: Endpoint,
) -> tuple[grpc.ChannelCredentials | None, list[tuple[str, int | str]]]:
    options: list[tuple[str, int | str]] = list(_CHANNEL_OPTIONS)
    # A Kerberos header always goes over TLS, because whoever held the port could pass it on.
    if stays_on_this_machine(endpoint.address) and not (endpoint.certificate or endpoint.principal):
        return None, options
    if _has_pinned_name(endpoint.certificate):
        options.append(("grpc.ssl_target_name_override", PINNED_NAME))
    return grpc.ssl_channel_credentials(endpoint.certificate.encode() or None), options


def _has_pinned_name(certificate: str) -> bool:
    # Looking for the name in the DER bytes spares every command the import of an X.509 parser.
    body = "".join(line for line in certificate.splitlines() if not line.startswith("-----"))
    try:
        return PINNED_NAME.encode() in binascii.a2b_base64(body)
    except ValueError:
        return False


def write_endpoint(path: Path, endpoint: Endpoint) -> None:
    """Write a `client.yaml`, as the JSON subset of YAML: reading that needs no YAML parser."""
    fields = {name: value for name, value in vars(endpoint).items() if value}
    write_private(path, json.dumps(fields, indent=2).encode() + b"\n")
    if not endpoint.token:
        path.chmod(0o644)


def read_endpoint(path: Path) -> Endpoint:
    try:
        fields = json.loads(path.read_bytes())
        if all(isinstance(value, str) for value in fields.values()):
            return Endpoint(**fields)
    except (OSError, ValueError, TypeError, AttributeError):
        pass  # Edited by hand, or wrong: the full reader accepts it or says why not.
    # Imported here because the YAML reader is slow to import, and most files are plain JSON.
    import msgspec

    from yarn_gpu.base import yamlfile

    class EndpointFile(msgspec.Struct, frozen=True, kw_only=True):
        address: str | tuple[str, ...]
        token: str = ""
        certificate: str = ""
        principal: str | tuple[str, ...] = ""

    fields = msgspec.structs.asdict(yamlfile.load(path, EndpointFile))
    return Endpoint(**{name: _with_commas(value) for name, value in fields.items()})


def _with_commas(value: str | Sequence[str]) -> str:
    return value if isinstance(value, str) else ",".join(value)


def read_pem(path: Path) -> str:
    """Read only a file's ASCII, which is all PEM has. This undoes UTF-16, its mark and CRLF."""
    return path.read_bytes().translate(None, b"\0\r").decode("ascii", errors="ignore")


def certificates_in(pem: str) -> str:
    """Return the certificates, without the private key that the same file often holds."""
    return "".join(f"{certificate}\n" for certificate in _CERTIFICATE.findall(pem))
