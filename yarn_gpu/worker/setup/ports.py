"""A port for the ranks to meet on."""

import contextlib
import random
import socket

# Below Linux's range for outgoing connections, which could take the port before rank 0 binds it.
_PORTS = range(20000, 29000)


def reserve_port() -> tuple[int, socket.socket]:
    """A free TCP port, and a socket to keep open for as long as it is needed.

    Holding the TCP port itself would shut out rank 0. Workers hold its UDP twin instead, which
    keeps two jobs that start together from choosing the same one.
    """
    for port in random.SystemRandom().sample(_PORTS, 1000):
        with contextlib.ExitStack() as unless_kept, contextlib.suppress(OSError):
            twin = unless_kept.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            twin.bind(("127.0.0.1", port))
            with socket.socket() as probe:
                probe.bind(("", port))
            unless_kept.pop_all()
            return port, twin
    raise OSError(f"no port from {_PORTS.start} to {_PORTS.stop - 1} is free")
