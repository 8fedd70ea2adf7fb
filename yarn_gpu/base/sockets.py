"""Asks the kernel who holds this machine's TCP sockets.

It uses Linux's sock_diag, as `ss` does. Reading /proc/net/tcp instead walks a table that grows with
the machine's memory, which is too slow to do for each connection.
"""

import contextlib
import errno
import os
import socket
import struct
import sys
from collections.abc import Iterator
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import NamedTuple

Address = IPv4Address | IPv6Address

# These are from linux/netlink.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY = 4, 20
_REQUEST, _DUMP = 0x1, 0x300
_ERROR, _DONE = 2, 3
_LISTEN = 10
_HEADER = struct.Struct("=IHHII")
_QUERY = struct.Struct("=BBxxI")
_ENDS = struct.Struct("!HH16s16s4x")
_ANY_COOKIE = b"\xff" * 8
_ANSWER = struct.Struct("=BB2x2s2x16s16x4xQ12xII")


class TcpSocket(NamedTuple):
    address: Address
    port: int
    is_listening: bool
    uid: int
    # It is 0 once no process has the socket open.
    inode: int
    # Unlike an inode's number, this is never used for a second socket.
    cookie: int


def listeners(port: int) -> set[TcpSocket]:
    """Return the sockets that listen on the port, at any address."""
    ends = _ENDS.pack(port, 0, b"", b"")
    families = (socket.AF_INET, socket.AF_INET6)
    found = (each for family in families for each in _ask(family, _DUMP, 1 << _LISTEN, ends))
    return {each for each in found if each.port == port}


def peer_uid(connection: socket.socket) -> int | None:
    """Return the account at the other end of a loopback connection, or None if it is not known."""
    here, there = connection.getsockname()[:2], connection.getpeername()[:2]
    if sys.platform != "linux":
        return os.geteuid() if is_own_connection(there, here) else None
    ends = _ENDS.pack(there[1], here[1], ip_address(there[0]).packed, ip_address(here[0]).packed)
    # For a connection that is gone, the kernel answers with whoever listens on its port. It shows
    # one that its program has closed as root's.
    found = _ask(connection.family, 0, 0xFFFFFFFF, ends)
    return next((each.uid for each in found if each.inode and not each.is_listening), None)


def is_own_connection(source: tuple[str, int], target: tuple[str, int]) -> bool:
    """Whether a process of this account has that connection open. It works on any system."""
    # Imported here because it is slow to import, and Linux does not need it.
    import psutil

    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.uids().effective == os.geteuid() and any(
                (each.laddr, each.raddr) == (source, target) for each in process.net_connections()
            ):
                return True
    return False


def _ask(family: int, flags: int, states: int, ends: bytes) -> Iterator[TcpSocket]:
    if sys.platform != "linux":
        raise OSError("only Linux says who listens on a port")
    query = _QUERY.pack(family, socket.IPPROTO_TCP, states) + ends + _ANY_COOKIE
    header = _HEADER.pack(_HEADER.size + len(query), _SOCK_DIAG_BY_FAMILY, _REQUEST | flags, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(header + query)
        while True:
            for kind, body in _messages(kernel.recv(1 << 16)):
                if kind in (_ERROR, _DONE):
                    code = -struct.unpack_from("=i", body)[0]
                    if code not in (0, errno.ENOENT):
                        raise OSError(code, os.strerror(code))
                    return
                yield _parse(body)
            if not flags & _DUMP:
                return


def _messages(data: bytes) -> Iterator[tuple[int, bytes]]:
    while data:
        length, kind, *_ = _HEADER.unpack_from(data)
        yield kind, data[_HEADER.size : length]
        data = data[(length + 3) & ~3 :]


def _parse(body: bytes) -> TcpSocket:
    family, state, port, packed, cookie, uid, inode = _ANSWER.unpack_from(body)
    address = ip_address(packed[:4] if family == socket.AF_INET else packed)
    if isinstance(address, IPv6Address):
        address = address.ipv4_mapped or address
    return TcpSocket(address, int.from_bytes(port), state == _LISTEN, uid, inode, cookie)
