"""Chooses the network interface and the ports of a gang's ranks."""

import contextlib
import fcntl
import ipaddress
import os
import random
import socket
import struct
import sys
from collections.abc import Sequence

_SIOCGIFADDR = 0x8915
# Below Linux's range for outgoing connections, which could take the port before rank 0 binds it.
_PORTS = range(20000, 29000)


def interfaces() -> dict[str, str]:
    """The name of each interface, by its IPv4 address. Loopback is left out."""
    found = {}
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex() if sys.platform == "linux" else ():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", os.fsencode(name)))
                found[socket.inet_ntoa(reply[20:24])] = name
    return {ip: name for ip, name in found.items() if not ipaddress.ip_address(ip).is_loopback}


def network_env(own: str, peers: Sequence[str], ambiguous: Sequence[str]) -> dict[str, str]:
    """Defaults for a gang that spans hosts, where a library's own choice would be wrong. Blocks.

    Otherwise nothing is set, since the libraries know better than we do which network is fast.
    """
    peer = next((peer for peer in peers if peer != own), None)
    names = interfaces()
    working = names.get(_source_toward(peer)) if peer else None
    if working is None:
        return {}
    avoided = sorted({names[ip] for ip in ambiguous if ip in names} - {working})
    env = {}
    # Gloo announces whatever the host's name resolves to, which is often loopback.
    if names.get(_resolved(socket.gethostname())) in (None, *avoided):
        env["GLOO_SOCKET_IFNAME"] = working
    if avoided:
        excluded = ",".join(["lo", *avoided])
        env |= dict.fromkeys(("FI_TCP_IFACE", "FI_SOCKETS_IFACE"), working)
        env |= dict.fromkeys(("PRTE_MCA_prte_if_exclude", "OMPI_MCA_oob_tcp_if_exclude"), excluded)
        env["OMPI_MCA_btl_tcp_if_exclude"] = excluded
        if not os.path.exists("/sys/class/infiniband"):
            env["UCX_NET_DEVICES"] = working
        env |= nccl_interfaces(list(names.values()), avoided, working)
    return env


def nccl_interfaces(names: Sequence[str], avoided: Sequence[str], working: str) -> dict[str, str]:
    """NCCL's own choice of interfaces without the avoided ones, if it would take any of those."""
    chosen = [name for name in names if name.startswith("ib")]
    chosen = chosen or [name for name in names if not name.startswith(("docker", "virbr"))]
    kept = sorted((name for name in chosen if name not in avoided), key=working.__ne__)
    # Without "=", NCCL takes each name for a prefix.
    return (
        {}
        if len(kept) == len(chosen)
        else {"NCCL_SOCKET_IFNAME": "=" + ",".join(kept or [working])}
    )


def with_defaults(defaults: dict[str, str], env: dict[str, str]) -> dict[str, str]:
    """Add defaults to `env`. Open MPI refuses a list to exclude beside one to include."""
    wanted = {k: v for k, v in defaults.items() if k.replace("exclude", "include") not in env}
    return wanted | env


def _source_toward(host: str) -> str:
    """Our address on the route to `host`. Connecting a datagram socket sends nothing."""
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        return str(probe.getsockname()[0])
    return ""


def _resolved(host: str) -> str:
    with contextlib.suppress(OSError):
        return socket.gethostbyname(host)
    return ""


def reserve_port() -> tuple[int, socket.socket]:
    """A free TCP port, and a socket to keep open for as long as it is needed.

    Holding the TCP port itself would shut out rank 0. Workers hold the UDP port of that number
    instead, which keeps two jobs that start together from choosing the same one.
    """
    for port in random.SystemRandom().sample(_PORTS, 1000):
        with contextlib.ExitStack() as unless_kept, contextlib.suppress(OSError):
            holder = unless_kept.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            holder.bind(("127.0.0.1", port))
            with socket.socket() as probe:
                probe.bind(("", port))
            unless_kept.pop_all()
            return port, holder
    raise OSError(f"no port from {_PORTS.start} to {_PORTS.stop - 1} is free")
