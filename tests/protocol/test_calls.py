import asyncio

from yarn_gpu.protocol.rpc.calls import Outbox, run_stream


def test_a_state_that_cannot_be_built_is_logged(caplog):
    async def talk():
        asked = asyncio.Event()

        def state():
            asked.set()
            raise AttributeError("no such field")

        async def incoming():
            yield await asked.wait()

        await run_stream(None, incoming(), Outbox(state), lambda _: None)

    asyncio.run(talk())
    assert "AttributeError: no such field" in caplog.text
