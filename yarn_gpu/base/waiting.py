"""Waiting for an asyncio event, but not for ever."""

import asyncio
import contextlib


async def wait_for_event(event: asyncio.Event, timeout_s: float | None) -> bool:
    """Return True once the event is set, or False after the timeout."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            return await event.wait()
    return False
