"""Which rank a process is, also where the job's command has started ranks of its own."""

from __future__ import annotations

import os
import sys
from typing import NamedTuple

# What the worker started, as "RANK,WORKERS,RANKS". Launchers replace RANK and the like.
GANG_VARIABLE = "YARN_GPU_GANG"


class Placement(NamedTuple):
    rank: int
    world_size: int
    local_rank: int
    local_size: int


class _Gang(NamedTuple):
    # The rank of the command that this process descends from.
    rank: int
    workers: int
    # Those of all workers together.
    ranks: int


def find_placement() -> Placement:
    gang = _gang()
    local_rank = _number(0, "LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")
    local_size = _number(1, "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
    # Lightning gives its children no RANK.
    rank = _number(0, "NODE_RANK") * local_size + local_rank
    rank = _number(rank, "OMPI_COMM_WORLD_RANK", "PMI_RANK", "RANK")
    size = gang.workers * local_size if gang else 1
    size = _number(size, "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "WORLD_SIZE")
    # The children of `mp.spawn` inherit their parent's variables. Our hooks add these two.
    if gang and {"YARN_GPU_SPAWN_INDEX", "YARN_GPU_SPAWN_COUNT"} <= os.environ.keys():
        local_rank = _number(0, "YARN_GPU_SPAWN_INDEX")
        local_size = _number(1, "YARN_GPU_SPAWN_COUNT")
        rank, size = gang.rank * local_size + local_rank, gang.workers * local_size
    rank, size = torch_group() or (rank, size)
    if gang and local_size == 1 and size >= 2 * gang.workers and size > gang.ranks:
        # Whatever started these ranks did not say how many are on this worker.
        local_size = size // gang.workers
        local_rank = rank % local_size
    return Placement(rank, size, local_rank, local_size)


def torch_group() -> tuple[int, int] | None:
    """This process's rank and the world size, if it is in a group of `torch.distributed`."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def check_one_gang(placement: Placement) -> None:
    """Raises in a process whose group is a separate copy beside that of the job's rank 0."""
    gang = _gang()
    # Rank 0 alone may run a launcher, as for an evaluation. If all do, the others fail the job.
    if gang is None or gang.rank == 0:
        return
    ranks = gang.ranks
    if "TORCHELASTIC_ERROR_FILE" in os.environ:
        # Only torchrun sets that variable, and it may number its nodes in any order.
        is_copy = _number(1, "GROUP_WORLD_SIZE") < ranks
    else:
        is_copy = placement.rank == 0 or placement.world_size < ranks
    if not is_copy:
        return
    if ranks > gang.workers or os.environ.get("PET_NNODES") is None:
        fix = "The job's `launcher` starts the ranks, so run the script without torchrun or mpirun."
    else:
        fix = (
            "Remove flags such as --standalone and --nnodes from the launcher that the command "
            "runs, or run the script directly under `launcher: torch`."
        )
    raise RuntimeError(
        f"The job's {ranks} ranks would train separate copies, not one gang: its rank {gang.rank} "
        f"has started a group of its own, of size {placement.world_size}. {fix}"
    )


def started_ranks() -> int:
    """How many ranks the job's workers started, without any that the command starts itself."""
    return gang.ranks if (gang := _gang()) else 1


def _gang() -> _Gang | None:
    text = os.environ.get(GANG_VARIABLE)
    return _Gang(*map(int, text.split(","))) if text else None


def _number(default: int, *variables: str) -> int:
    return next((int(os.environ[name]) for name in variables if os.environ.get(name)), default)
