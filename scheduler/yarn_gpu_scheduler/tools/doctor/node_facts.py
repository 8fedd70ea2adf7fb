"""What a rank of the test gang can tell of its own node or image.

It runs in whichever Python 3 the job has, so it needs nothing of ours.
"""

import ctypes
import glob
import importlib.util
import os
import platform
import resource
import shutil

# The CUDA driver's attribute CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, and its value for one process.
_COMPUTE_MODE, _EXCLUSIVE_PROCESS = 20, 3
NO_LIBRARY = -1


def facts() -> "dict[str, object]":
    lockable = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return {
        "python": platform.python_version(),
        "glibc": _glibc(),
        "lockable_bytes": None if lockable == resource.RLIM_INFINITY else lockable,
        "has_rdma": bool(glob.glob("/dev/infiniband/uverbs*")),
        "shm_bytes": shutil.disk_usage("/dev/shm").total if os.path.isdir("/dev/shm") else None,
        "has_torch": bool(importlib.util.find_spec("torch")),
        "has_mpi": bool(importlib.util.find_spec("mpi4py") and shutil.which("mpiexec")),
        "cuda": cuda(),
    }


def _glibc() -> "str | None":
    try:
        return os.confstr("CS_GNU_LIBC_VERSION")
    except (OSError, ValueError):
        return None


def cuda() -> "dict[str, int]":
    """Start CUDA on each GPU. That can fail even where NVML reports no fault."""
    found = {"error": 0, "opened": 0, "exclusive": 0}
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return {**found, "error": NO_LIBRARY}
    count, device, mode, context = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p()
    found["error"] = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    for number in range(count.value):
        error = (
            driver.cuDeviceGet(ctypes.byref(device), number)
            or driver.cuDeviceGetAttribute(ctypes.byref(mode), _COMPUTE_MODE, device)
            or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
            or driver.cuDevicePrimaryCtxRelease(device)
        )
        found["error"] = found["error"] or error
        found["opened"] += not error
        found["exclusive"] += mode.value == _EXCLUSIVE_PROCESS
    return found
