"""How busy a worker's GPUs are."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import pynvml

from yarn_gpu.base.threads import start_thread
from yarn_gpu.gpu.discovery import memory_mib
from yarn_gpu.v1.job_pb2 import Gpu, GpuUse

READ_EVERY_S = 5.0
# After so many periods without an answer, the last one no longer stands for the present.
_STALE_PERIODS = 3
# This is long enough for a start or an ordinary save not to count as idle.
IDLE_AFTER_S = 120
_IDLE_PERCENT = 2


class GpuWatch:
    """Reads the load and memory of a worker's GPUs in the background, and notes idle ones."""

    def __init__(self, gpus: Sequence[Gpu]) -> None:
        self._closed = threading.Event()
        self._idle_since_s: dict[str, float] = {}
        self._gauges = {
            gpu.uuid: (_Gauge(gpu, _busy, self._closed), _Gauge(gpu, _used, self._closed))
            for gpu in gpus
        }

    def latest(self) -> list[GpuUse]:
        """The last readings. It never blocks."""
        uses, now_s = [], time.monotonic()
        for uuid, (busy, used) in self._gauges.items():
            use = GpuUse(uuid=uuid, busy_percent=busy.value, used_memory_mib=used.value)
            if not use.HasField("busy_percent") or use.busy_percent > _IDLE_PERCENT:
                self._idle_since_s.pop(uuid, None)
            elif (idle_s := now_s - self._idle_since_s.setdefault(uuid, now_s)) >= IDLE_AFTER_S:
                # Only whole minutes are reported, or the report would change every second.
                use.idle_for.FromSeconds(int(idle_s // 60 * 60))
            uses.append(use)
        return uses

    def close(self) -> None:
        self._closed.set()


class _Gauge:
    """One number of one GPU. It has a thread of its own, since any NVML call may never return."""

    def __init__(self, gpu: Gpu, read: Callable[[Any], int], closed: threading.Event) -> None:
        self._reading: tuple[int | None, float] = (None, 0)
        if not gpu.simulated:
            start_thread(self._keep_reading, gpu.uuid, read, closed)

    @property
    def value(self) -> int | None:
        value, read_s = self._reading
        return value if time.monotonic() - read_s < _STALE_PERIODS * READ_EVERY_S else None

    def _keep_reading(self, uuid: str, read: Callable[[Any], int], closed: threading.Event) -> None:
        started, handle = False, None
        while not closed.is_set():
            try:
                if not started:
                    pynvml.nvmlInit()
                    started = True
                handle = handle or pynvml.nvmlDeviceGetHandleByUUID(uuid)
                self._reading = (read(handle), time.monotonic())
            except pynvml.NVMLError:
                self._reading = (None, 0)
            closed.wait(READ_EVERY_S)
        if started:
            pynvml.nvmlShutdown()


def _busy(handle: Any) -> int:
    return int(pynvml.nvmlDeviceGetUtilizationRates(handle).gpu)


def _used(handle: Any) -> int:
    return memory_mib(handle)[1]
