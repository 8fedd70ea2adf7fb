"""The scheduler's one gRPC server: its services, its guard, its address and its certificate."""

import hashlib
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from yarn_gpu.base.files import private_folder
from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu.protocol.rpc.endpoint import (
    Endpoint,
    certificates_in,
    join_address,
    read_pem,
    split_address,
    stays_on_this_machine,
    write_endpoint,
)
from yarn_gpu.protocol.rpc.server import KeyPair, guarded_server, listen
from yarn_gpu_scheduler.access.guard import Guard
from yarn_gpu_scheduler.access.kerberos import own_principal
from yarn_gpu_scheduler.api.in_process import InProcessChannel
from yarn_gpu_scheduler.config.file import Config, Tls
from yarn_gpu_scheduler.state.identity import IDENTITY, Identity

PUBLIC_CLIENT_FILE = "public-client.yaml"
# A socket's path may have 104 bytes on macOS.
_MAX_SOCKET_BYTES = 100


class Servicer:
    """One gRPC service. Each of its methods is taken from the first of `parts` that has it."""

    def __init__(
        self, add_to_server: Callable[[Any, Any], None], *parts: object, is_public: bool = True
    ) -> None:
        self.add_to_server = add_to_server
        # Health checks and reflection list only the public services.
        self.is_public = is_public
        self._parts = parts

    def __getattr__(self, method: str) -> Any:
        for part in self._parts:
            if hasattr(part, method):
                return getattr(part, method)
        raise AttributeError(f"No servicer implements {method}.")


async def build_server(
    guard: Guard, channel: InProcessChannel, servicers: Iterable[Servicer]
) -> grpc.aio.Server:
    """Create the server. The guard refuses a call until access/rules.py has a row for it."""
    server, checker, public = guarded_server(guard), health.aio.HealthServicer(), []
    for servicer in servicers:
        servicer.add_to_server(servicer, server)
        servicer.add_to_server(servicer, channel)
        if servicer.is_public:
            public.append(name := channel.services[-1].service_name())
            await checker.set(name, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checker, server)
    listed = [*public, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(listed, server)
    return server


class ClientFiles:
    """The users' client file and the operator's, in the state folder."""

    def __init__(self, config: Config, identity: Identity) -> None:
        self._folder, self._token = Path(config.state_dir), identity.client_token
        self._written: Endpoint | None = None

    def write(self, public: Endpoint) -> None:
        if public != self._written:
            write_endpoint(self._folder / PUBLIC_CLIENT_FILE, public)
            operators = replace(public, token=self._token, principal="")
            write_endpoint(self._folder / "client.yaml", operators)
            self._written = public


def keys_for(address: str, config: Config, identity: Identity) -> KeyPair | None:
    """Return the TLS keys for an address. Only loopback without Kerberos may go without TLS."""
    if config.tls:
        return _read_keys(config.tls)
    return None if stays_on_this_machine(address) and not config.access.principal else identity.keys


def bind(server: grpc.aio.Server, config: Config, identity: Identity) -> Endpoint:
    """Bind the server, and return the endpoint at which users reach it."""
    state_dir = Path(config.state_dir)
    address = config.listen or f"unix:{_socket_path(state_dir)}"
    if address.startswith("unix:"):
        if config.access.principal:
            raise BadInputError(
                "access.principal is set, but only the scheduler's own account can reach a "
                "socket. Set `listen` to HOST:PORT."
            )
        listen(server, address, None)
        Path(address.removeprefix("unix:")).chmod(0o600)
        return Endpoint(address)
    keys = keys_for(address, config, identity)
    host, port = split_address(address)
    _, bound = split_address(listen(server, join_address(host, port or identity.port), keys))
    if not port and not identity.port:
        identity.port = bound
        identity.save(state_dir / IDENTITY)
    public = config.advertised_host(host)
    certificate = keys.certificate if keys else ""
    return Endpoint(join_address(public, bound), "", certificate, own_principal(config.access))


def _socket_path(state_dir: Path) -> Path:
    path = state_dir / "scheduler.sock"
    # gRPC reads the address as a URI, where other characters have a meaning.
    plain = all(c.isascii() and (c.isalnum() or c in "/._-") for c in str(path))
    if plain and len(str(path)) <= _MAX_SOCKET_BYTES:
        return path
    folder = Path(f"/tmp/yarn-gpu-{os.getuid()}")
    if os.path.lexists(folder) and (folder.is_symlink() or folder.stat().st_uid != os.getuid()):
        raise YarnGpuError(f"{folder} is not ours. Remove it, or use a shorter YARN_GPU_HOME.")
    return private_folder(folder) / f"{hashlib.sha256(bytes(path)).hexdigest()[:24]}.sock"


def _read_keys(tls: Tls) -> KeyPair:
    try:
        certificates = certificates_in(read_pem(Path(tls.certificate_file)))
        key = read_pem(Path(tls.key_file))
    except OSError as error:
        raise BadInputError(f"The files under `tls` must be readable PEM: {error}") from None
    if not certificates:
        raise BadInputError(f"tls.certificate_file: {tls.certificate_file} has no PEM certificate.")
    return KeyPair(certificates, key)
