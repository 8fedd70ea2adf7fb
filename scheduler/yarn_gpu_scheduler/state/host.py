"""What the scheduler takes from the machine that it runs on."""

import contextlib
import os
import uuid
from pathlib import Path
from typing import NoReturn

from yarn_gpu.base.clocks import wall_clock_lead_s
from yarn_gpu.base.system import System
from yarn_gpu.protocol.rpc.server import KeyPair
from yarn_gpu_scheduler.state.certificates import new_key_pair


class Host(System):
    """Gives the scheduler its clocks, new keys and a way to exit. A simulation has its own."""

    def wall_clock_lead_s(self) -> float:
        return wall_clock_lead_s()

    def boot_id(self) -> str:
        """Return an id that changes when the monotonic clock restarts. Only Linux keeps one."""
        with contextlib.suppress(OSError):
            return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return uuid.uuid4().hex

    def new_key_pair(self) -> KeyPair:
        return new_key_pair()

    def exit_at_once(self) -> NoReturn:
        os._exit(1)
