"""Asks NodeManagers whether they live, since YARN waits ten minutes before it says so."""

import asyncio
import socket
import threading
import time
from collections.abc import Sequence

from yarn_gpu_scheduler.backends.yarn.liveness import Answer, Liveness
from yarn_gpu_scheduler.hadoop.resource_manager import YarnNode

_EVERY_S = 1.0
_TIMEOUT_S = 2.0
# Hadoop's RPC port answers this with an error and logs nothing, and so does a web port with or
# without TLS. A connection alone would not do: the kernel accepts it for a frozen process.
_REQUEST = b"GET /ws/v1/node/info HTTP/1.0\r\n\r\n"


class Probes:
    """Probes NodeManagers from a thread of its own, so that a silent node delays nobody."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._liveness = Liveness()
        self._web_addresses: dict[str, str] = {}
        self._closed = threading.Event()
        threading.Thread(target=self._keep_probing, name="probes", daemon=True).start()

    def problems(self, running: Sequence[YarnNode]) -> dict[str, str]:
        """Given the nodes that YARN lists as running, describe the dead ones, by id."""
        with self._lock:
            self._web_addresses = {node.id: node.web_address for node in running}
            self._liveness.see({node.id: node.readings for node in running}, time.monotonic())
            dead = self._liveness.dead()
        return {
            name: f"Its NodeManager {answer.value}, though YARN still lists it."
            for name, answer in dead.items()
        }

    def close(self) -> None:
        self._closed.set()

    def _keep_probing(self) -> None:
        with asyncio.Runner() as runner:
            while not self._closed.wait(_EVERY_S):
                with self._lock:
                    due = self._liveness.due(time.monotonic())
                    addresses = {name: (name, self._web_addresses[name]) for name in due}
                answers = runner.run(_ask_all(addresses))
                with self._lock:
                    self._liveness.record(answers, time.monotonic())


async def _ask_all(addresses: dict[str, tuple[str, str]]) -> dict[str, Answer]:
    answers = await asyncio.gather(*(_ask_either(*pair) for pair in addresses.values()))
    return dict(zip(addresses, answers, strict=True))


async def _ask_either(rpc: str, web: str) -> Answer:
    """Probe both of a node's ports, because a firewall may open only one of them to us."""
    first = asyncio.ensure_future(_ask(rpc, _TIMEOUT_S))
    await asyncio.wait([first], timeout=_TIMEOUT_S / 2)
    if (first.done() and first.result() is Answer.YES) or not web:
        return await first
    second = await _ask(web, _TIMEOUT_S / 2)
    answers = (await first, second)
    return next(answer for answer in Answer if answer in answers)


async def _ask(address: str, timeout_s: float) -> Answer:
    host, _, port = address.rpartition(":")
    writer = None
    try:
        async with asyncio.timeout(timeout_s):
            # Hadoop has no IPv6, and a refusal there would hide the true answer.
            reader, writer = await asyncio.open_connection(host, int(port), family=socket.AF_INET)
            writer.write(_REQUEST)
            await reader.read(4096)
    except ConnectionRefusedError:
        return Answer.REFUSED
    except ConnectionError:
        # Only a live process hangs up on us.
        return Answer.YES if writer else Answer.NONE
    except (OSError, ValueError, OverflowError):
        return Answer.NONE
    finally:
        if writer:
            writer.close()
    return Answer.YES
