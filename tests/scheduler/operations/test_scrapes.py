"""The limits of the port that serves /metrics."""

import asyncio
import contextlib

from yarn_gpu_scheduler.operations import scrapes
from yarn_gpu_scheduler.operations.health import Health


async def scrape(address):
    reader, writer = await asyncio.open_connection(*address)
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        writer.write(b"GET /metrics HTTP/1.1\r\nHost: here\r\n\r\n")
        return await reader.read()
    return b""


def test_callers_over_the_limit_are_refused_until_the_silent_ones_are_dropped(monkeypatch, caplog):
    monkeypatch.setattr(scrapes, "_MAX_CALLERS", 2)
    monkeypatch.setattr(scrapes, "_TIMEOUT_S", 2)

    async def scene():
        serving = scrapes.serve_metrics("127.0.0.1:0", Health(None), lambda: b"up 1\n")
        async with await serving as server:
            address = server.sockets[0].getsockname()
            for _ in range(5):
                assert (await scrape(address)).endswith(b"up 1\n")
            silent = [await asyncio.open_connection(*address) for _ in range(2)]
            assert await scrape(address) == b""
            for reader, writer in silent:
                assert await reader.read() == b""
                writer.close()
            assert (await scrape(address)).endswith(b"up 1\n")

    asyncio.run(scene())
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
