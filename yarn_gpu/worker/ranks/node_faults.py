"""Tells whether a rank died of its node's GPUs or driver, which is no fault of the job."""

import asyncio
import re
from collections.abc import Sequence

from yarn_gpu.base.threads import in_thread
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.gpu.discovery import indexed_gpus
from yarn_gpu.worker.ranks.diagnoses import closing_lines

# PyTorch only warns of these, and the rank dies later of having no GPU.
_AT_THE_START = [
    (
        r"system not yet initialized|CUDA_ERROR_SYSTEM_NOT_READY|cudaErrorSystemNotReady",
        "CUDA is not ready there, as happens when NVIDIA's Fabric Manager does not run",
    ),
    (
        r"CUDA unknown error - this may be due to an incorrectly set up environment",
        "CUDA could not start there, as happens when the nvidia_uvm module is missing or broken",
    ),
]
_AT_THE_END = [
    (
        r"CUDA-capable device.{1,12} busy or unavailable|CUDA_ERROR_DEVICE_UNAVAILABLE",
        "a GPU is unavailable, as happens when it is in an exclusive compute mode and in use",
    ),
    (
        r"uncorrectable (?:ECC|NVLink) error|CUDA_ERROR_(?:ECC|NVLINK)_UNCORRECTABLE",
        "a GPU has a hardware fault",
    ),
]
# A broken GPU often gives the same errors as a bug in a kernel.
_CUDA_ERROR = re.compile(r"CUDA error|CUDA_ERROR_|Cuda failure|CU(?:BLAS|DNN)_STATUS_|NCCL error")
# The other ranks' secondary failures wait only a little longer for their cause.
_CHECK_S = 2.0


def node_fault_in(lines: Sequence[str]) -> str:
    """What a dead rank's output shows to be wrong with its node, or ""."""
    for symptoms, searched in ((_AT_THE_END, list(closing_lines(lines))), (_AT_THE_START, lines)):
        for pattern, cause in symptoms:
            if any(re.search(pattern, line) for line in searched):
                return cause
    return ""


def died_of_cuda(lines: Sequence[str]) -> bool:
    return any(map(_CUDA_ERROR.search, closing_lines(lines)))


async def broken_gpu_among(uuids: Sequence[str]) -> str:
    """What NVML now finds wrong with one of these GPUs. It is "" if NVML is slow to answer."""
    try:
        found = await asyncio.wait_for(in_thread(indexed_gpus, uuids), _CHECK_S)
    except TimeoutError:
        return ""
    except YarnGpuError:
        return "its driver no longer answers"
    defects = dict.fromkeys(uuids, "is gone") | {g.gpu.uuid: g.defect for g in found.values()}
    return next((f"{uuid} {defect}" for uuid, defect in defects.items() if defect), "")
