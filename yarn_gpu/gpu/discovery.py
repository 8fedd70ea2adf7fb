"""Finds the GPUs that this container can see, and checks whether they are fit to use.

Any NVML call may be forbidden, unsupported or never return, so each has a thread and a deadline.
"""

import contextlib
import os
import time
import uuid
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, wait
from typing import Any, NamedTuple, TypeVar

import pynvml

from yarn_gpu.base.threads import start_thread
from yarn_gpu.base.units import counted, format_duration, format_size
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.gpu.device_lists import DEVICES_VARIABLE
from yarn_gpu.v1.gang_pb2 import VisibleGpu
from yarn_gpu.v1.job_pb2 import Gpu

T = TypeVar("T")

# A sandbox's nodes set this to the number of GPUs to simulate.
SIMULATED_VARIABLE = "YARN_GPU_SIMULATED_GPUS"
# Without persistence mode the driver first has to wake every GPU.
LIST_TIMEOUT_S = 40.0
DETAILS_TIMEOUT_S = 5.0
# A GPU is occupied above this, which is more than a monitor's or an MPS server's idle context.
OCCUPIED_MIB = 1024
# Distances are NVML's topology levels, from 0 for one board to 50 for different CPU sockets.
_OVER_NVLINK = 5
_UNKNOWN_DISTANCE = 60


class _Device(NamedTuple):
    """A whole GPU or a MIG instance. Faults and links belong to its card."""

    uuid: str
    handle: Any
    card: Any
    card_index: int
    defect: str = ""


def visible_gpus(node: str, *, may_simulate: bool) -> list[VisibleGpu]:
    count = os.environ.get(SIMULATED_VARIABLE, "")
    if may_simulate and count.isdecimal():
        return [VisibleGpu(gpu=simulated_gpu(node, n), index=n) for n in range(int(count))]
    only = os.environ.get(DEVICES_VARIABLE)
    return list(indexed_gpus(None if only is None else only.split(",")).values())


def simulated_gpu(node: str, index: int) -> Gpu:
    # The UUID has the real form, so that CUDA reports a missing device and not a syntax error.
    name = uuid.uuid5(uuid.NAMESPACE_OID, f"{node}/{index}")
    return Gpu(uuid=f"GPU-{name}", model="Simulated GPU", simulated=True)


def uuids_by_index(gpus: Mapping[int, VisibleGpu]) -> tuple[str, ...]:
    """Return the UUID at each index, with "" for a GPU that is not in `gpus`."""
    return tuple(gpus.get(i, VisibleGpu()).gpu.uuid for i in range(max(gpus, default=-1) + 1))


def indexed_gpus(only: Collection[str] | None = None) -> dict[int, VisibleGpu]:
    """Return the GPUs by NVML's index, which nvidia-smi shows.

    CUDA may number them differently, so everything else, including `only`, uses UUIDs. A card in
    MIG mode is replaced by its first instance, and its other instances follow the last card.
    """
    until_s = time.monotonic() + LIST_TIMEOUT_S
    try:
        count = start_thread(_count).result(LIST_TIMEOUT_S)
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return {}
    except pynvml.NVMLError as error:
        raise _broken(f"failed: {error}") from None
    except TimeoutError:
        raise _broken(f"did not answer within {format_duration(LIST_TIMEOUT_S)}") from None

    # A device that a cgroup denies, or that has fallen off the bus, is not ours to use.
    queries = _Queries(until_s)
    unusable: list[_Device] = []
    listed = [queries.ask(_devices_of_card, index, otherwise=unusable) for index in range(count)]
    cards = [card for answer in listed if (card := answer())]
    devices = {card[0].card_index: card[0] for card in cards}
    devices.update(enumerate((device for card in cards for device in card[1:]), start=count))
    devices = {n: device for n, device in devices.items() if only is None or device.uuid in only}

    queries.until_s = time.monotonic() + DETAILS_TIMEOUT_S
    handles = [device.card for device in devices.values()]
    described = [_describe(queries, device, handles) for device in devices.values()]
    gpus = {index: answer() for index, answer in zip(devices, described, strict=True)}
    # NVML is not shut down while a call that hangs may still return.
    if queries.all_returned:
        queries.ask(pynvml.nvmlShutdown, otherwise=None)()
    return gpus


def memory_mib(handle: Any) -> tuple[int, int]:
    """Return the total and used memory. Only NVML's newer call leaves out the driver's share."""
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2)
    except pynvml.NVMLError:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    return memory.total >> 20, memory.used >> 20


class _Queries:
    """Runs NVML calls in parallel, so that one that hangs does not delay the others' answers."""

    def __init__(self, until_s: float) -> None:
        self.until_s = until_s
        self._calls: list[Future[Any]] = []

    @property
    def all_returned(self) -> bool:
        return all(call.done() for call in self._calls)

    def ask(self, query: Callable[..., T], *arguments: Any, otherwise: T) -> Callable[[], T]:
        """Start a call, and return a function that waits for its answer or gives `otherwise`."""
        self._calls.append(call := start_thread(query, *arguments))

        def answer() -> T:
            if wait([call], max(0, self.until_s - time.monotonic())).done:
                with contextlib.suppress(pynvml.NVMLError, UnicodeDecodeError):
                    return call.result()
            return otherwise

        return answer


def _count() -> int:
    pynvml.nvmlInit()
    return int(pynvml.nvmlDeviceGetCount())


def _devices_of_card(index: int) -> list[_Device]:
    card = pynvml.nvmlDeviceGetHandleByIndex(index)
    whole = _Device(pynvml.nvmlDeviceGetUUID(card), card, card, index)
    if not _is_in_mig_mode(card):
        return [whole]
    instances = []
    for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        # A slot may be empty, or closed to this user.
        with contextlib.suppress(pynvml.NVMLError):
            handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, slot)
            instances.append(_Device(pynvml.nvmlDeviceGetUUID(handle), handle, card, index))
    return instances or [whole._replace(defect="is in MIG mode, with no instance to use")]


def _is_in_mig_mode(card: Any) -> bool:
    try:
        current, _pending = pynvml.nvmlDeviceGetMigMode(card)
    except pynvml.NVMLError:
        return False
    return bool(current == pynvml.NVML_DEVICE_MIG_ENABLE)


def _describe(queries: _Queries, device: _Device, cards: list[Any]) -> Callable[[], VisibleGpu]:
    handle, card = device.handle, device.card
    unknown = [0 if other is card else _UNKNOWN_DISTANCE for other in cards]
    model = queries.ask(pynvml.nvmlDeviceGetName, handle, otherwise="")
    memory = queries.ask(memory_mib, handle, otherwise=(0, 0))
    for_display = queries.ask(_display_mib, handle, otherwise=0)
    distances = queries.ask(_distances, card, cards, otherwise=unknown)
    checks = (_memory_errors, _failed_repair, _prohibited)
    defects = [queries.ask(_defect, check, card, otherwise="") for check in checks]

    def answer() -> VisibleGpu:
        total, used = memory()
        held = used - for_display()
        return VisibleGpu(
            gpu=Gpu(uuid=device.uuid, model=model(), memory_mib=total),
            index=device.card_index,
            distances=distances(),
            defect=next(filter(None, (defect() for defect in defects)), device.defect),
            occupied=f"has {format_size(held)} in use" if held > OCCUPIED_MIB else "",
        )

    return answer


def _display_mib(handle: Any) -> int:
    """Return the memory that a desktop uses, which does not make a GPU count as occupied."""
    programs = pynvml.nvmlDeviceGetGraphicsRunningProcesses(handle)
    return sum(program.usedGpuMemory or 0 for program in programs) >> 20


def _defect(check: Callable[[Any], str], handle: Any) -> str:
    try:
        return check(handle)
    except pynvml.NVMLError_GpuIsLost:
        return "has fallen off the bus"
    except pynvml.NVMLError_ResetRequired:
        return "needs a reset"


def _memory_errors(handle: Any) -> str:
    """Describe uncorrected memory errors since the last reset. Others do no harm."""
    count = pynvml.nvmlDeviceGetTotalEccErrors(
        handle, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
    )
    errors = counted(count, "uncorrectable memory error")
    return f"has {errors} since its last reset" if count else ""


def _failed_repair(handle: Any) -> str:
    _, uncorrectable, pending, failed = pynvml.nvmlDeviceGetRemappedRows(handle)
    if failed:
        return "has bad memory that it could not remap"
    return "needs a reset to remap bad memory" if pending and uncorrectable else ""


def _prohibited(handle: Any) -> str:
    closed = pynvml.nvmlDeviceGetComputeMode(handle) == pynvml.NVML_COMPUTEMODE_PROHIBITED
    return "has the compute mode Prohibited" if closed else ""


def _distances(handle: Any, handles: list[Any]) -> list[int]:
    return [0 if other is handle else _distance(handle, other) for other in handles]


def _distance(one: Any, other: Any) -> int:
    with contextlib.suppress(pynvml.NVMLError):
        link = pynvml.nvmlDeviceGetP2PStatus(one, other, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
        if link == pynvml.NVML_P2P_STATUS_OK:
            return _OVER_NVLINK
    with contextlib.suppress(pynvml.NVMLError):
        return int(pynvml.nvmlDeviceGetTopologyCommonAncestor(one, other))
    return _UNKNOWN_DISTANCE


def _broken(problem: str) -> YarnGpuError:
    return YarnGpuError(f"NVML {problem}. Check the driver with nvidia-smi.", reason="NVML")
