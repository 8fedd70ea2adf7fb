"""Where the dashboard listens, and how it was last reached."""

import contextlib
from pathlib import Path

import msgspec

from yarn_gpu.base.files import write_private
from yarn_gpu.protocol.references import is_sweep_id
from yarn_gpu.protocol.rpc.endpoint import (
    is_loopback,
    join_address,
    split_address,
    stays_on_this_machine,
)
from yarn_gpu_scheduler.config.file import Config

FORMAT = 1
FILE = "dashboard.json"


class Address(msgspec.Struct, frozen=True, kw_only=True):
    """The dashboard's port and URL. They are stored, so that links outlive a restart."""

    format: int = FORMAT
    port: int
    # With no slash at its end.
    url: str


def listen_address(config: Config) -> tuple[str, int] | None:
    """Return the host and port, or None if the dashboard is off.

    No port opens to the network unless the operator names it.
    """
    if not config.dashboard.enabled:
        return None
    if config.dashboard.listen:
        return split_address(config.dashboard.listen)
    return ("127.0.0.1", 0) if stays_on_this_machine(config.listen or "unix:") else None


def public_url(config: Config, host: str, port: int, *, tls: bool) -> str:
    if config.dashboard.url:
        return config.dashboard.url.lower().rstrip("/")
    if not is_loopback(host):
        host = config.advertised_host(host)
    return f"{'https' if tls else 'http'}://{join_address(host.lower(), port)}"


def remember(config: Config, address: Address) -> None:
    write_private(Path(config.state_dir, FILE), msgspec.json.encode(address))


def remembered(config: Config) -> Address | None:
    # If the file is lost or damaged, the dashboard only moves to a new port.
    with contextlib.suppress(OSError, msgspec.DecodeError):
        address = msgspec.json.decode(Path(config.state_dir, FILE).read_bytes(), type=Address)
        if address.format == FORMAT and 0 < address.port <= 65535:
            return address
    return None


def job_page(config: Config, job_id: str) -> str:
    """Return the URL of a job's or a sweep's page, or "" if the dashboard is off."""
    address = remembered(config) if listen_address(config) else None
    kind = "sweeps" if is_sweep_id(job_id) else "jobs"
    return f"{address.url}/{kind}/{job_id}" if address else ""
