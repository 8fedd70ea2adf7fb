"""Where a worker keeps its sockets and the other small files that its ranks need."""

import os
from pathlib import Path

_LAST_SYSTEM_UID = 999
_NOBODY_UID = 65534


def scratch_parent(uid: int, root: Path = Path("/")) -> Path:
    """The container's folder will not do: a socket's path must be short, and MPI splits at spaces.

    Memory is preferred, because Open MPI's ranks talk through files there. But when an ordinary
    user's last login on a node ends, logind's RemoveIPC deletes all their files in /dev/shm.
    """
    may_be_emptied = _LAST_SYSTEM_UID < uid != _NOBODY_UID and (root / "run/systemd/users").exists()
    memory = root / "dev/shm"
    return memory if os.access(memory, os.W_OK) and not may_be_emptied else root / "tmp"
