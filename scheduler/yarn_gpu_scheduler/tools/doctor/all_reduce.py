"""A rank of the test gang's second job: `all_reduce.py nccl|gloo|mpi`.

It adds its rank plus 1 to every number of a vector, and prints one line of JSON with the result.
It runs in the job's own Python, so it needs nothing of ours.
"""

import array
import datetime
import importlib
import json
import os
import sys

MARK = "yarn-gpu-doctor "
# A short vector would not need the buffers that NCCL and MPI lock or keep in /dev/shm.
_LENGTH = 1 << 20
_TIMEOUT = datetime.timedelta(seconds=90)


def with_torch(backend: str, own: float) -> "tuple[str, float, float]":
    import torch
    import torch.distributed as distributed

    device, library = "cpu", "Gloo on CPUs"
    if backend == "nccl" and distributed.is_nccl_available():
        device, library = "cuda:" + os.environ["LOCAL_RANK"], "NCCL on GPUs"
        torch.cuda.set_device(device)
    else:
        backend = "gloo"
    distributed.init_process_group(backend, timeout=_TIMEOUT)
    vector = torch.full((_LENGTH,), own, device=device)
    distributed.all_reduce(vector)
    least, most = vector.min().item(), vector.max().item()
    # A rank that left early could break the connection of one that is still reading.
    distributed.barrier()
    distributed.destroy_process_group()
    return f"torch {torch.__version__} with {library}", least, most


def with_mpi(own: float) -> "tuple[str, float, float]":
    mpi = importlib.import_module("mpi4py.MPI")
    vector = array.array("f", [own]) * _LENGTH
    mpi.COMM_WORLD.Allreduce(mpi.IN_PLACE, [vector, mpi.FLOAT])
    return f"mpi4py with {mpi.get_vendor()[0]} on CPUs", min(vector), max(vector)


def main(kind: str) -> None:
    own = float(os.environ["RANK"]) + 1
    library, least, most = with_mpi(own) if kind == "mpi" else with_torch(kind, own)
    print(MARK + json.dumps({"library": library, "sums": [least, most]}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
