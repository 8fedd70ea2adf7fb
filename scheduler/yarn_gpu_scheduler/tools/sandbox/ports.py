"""Free loopback ports for daemons that must be told theirs in advance."""

import random
import socket
from collections.abc import Iterator
from pathlib import Path

from yarn_gpu.errors import YarnGpuError

LOOPBACK = "127.0.0.1"
_LOWEST = 10000
_USUAL_EPHEMERAL_START = 32768


def free_ports() -> Iterator[int]:
    """Distinct ports, below the range from which outgoing connections take theirs."""
    candidates = list(range(_LOWEST, _ephemeral_start()))
    # Shuffled, so that two sandboxes starting at once are unlikely to pick the same.
    random.SystemRandom().shuffle(candidates)
    for port in candidates:
        with socket.socket() as probe:
            try:
                probe.bind((LOOPBACK, port))
            except OSError:
                continue
        yield port
    raise YarnGpuError(
        f"The sandbox found too few free ports on {LOOPBACK}. Check that the loopback interface "
        "is up.",
        reason="SANDBOX_START_FAILED",
    )


def _ephemeral_start() -> int:
    try:
        start = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    except OSError:
        return _USUAL_EPHEMERAL_START
    # Some hosts make nearly every port ephemeral, and then no choice is safer than another.
    return start if start >= _LOWEST + 1000 else _USUAL_EPHEMERAL_START
