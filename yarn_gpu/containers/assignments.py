"""How a master tells a container whose worker it is to be.

A container may start before its master is up, and may serve several jobs in turn. So its variables
say nothing of that. The master leaves a message for it, and replaces that message for each job.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from pathlib import Path

from yarn_gpu.containers.interface import Assignment
from yarn_gpu.protocol import leases

_POLL_S = 0.02
# A container that has served a job holds GPUs that the scheduler counts as free. It leaves after
# this long, whatever has become of its master.
NEXT_JOB_S = 5.0


def encode(assignment: Assignment | None) -> bytes:
    """Return the message for an assignment. That for None tells the container to exit."""
    return json.dumps(assignment and asdict(assignment)).encode()


async def wait_for_assignment(
    read: Callable[[], Awaitable[bytes]], earlier: int
) -> Assignment | None:
    """Return the container's next assignment, or None if it is to exit.

    `read` gives the master's latest message, or nothing. Raises TimeoutError if none comes.
    """
    async with asyncio.timeout(NEXT_JOB_S if earlier else leases.CLAIM_S):
        while True:
            if message := await read():
                if (fields := json.loads(message)) is None:
                    return None
                if fields["earlier"] == earlier:
                    return Assignment(**fields)
            await asyncio.sleep(_POLL_S)


def local_file(container: Path) -> Path:
    """Where the local backend leaves the message, given the container's folder."""
    return container.with_name(f"{container.name}.json")


async def read_local_file() -> bytes:
    path = local_file(Path.cwd())
    return path.read_bytes() if path.exists() else b""
