import asyncio
import time
from types import SimpleNamespace

import pytest

from yarn_gpu.base import clocks


def test_a_pause_uses_up_no_timeout_and_waiting_still_does(monkeypatch):
    paused_s = 0
    fake = SimpleNamespace(monotonic_s=lambda: time.monotonic() + paused_s)
    monkeypatch.setattr(clocks, "REAL_SYSTEM", fake)

    async def main():
        nonlocal paused_s
        async with asyncio.timeout(20):
            paused_s = 30
            await asyncio.sleep(0.01)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.Event().wait(), 0.01)

    clocks.run_awake(main())
