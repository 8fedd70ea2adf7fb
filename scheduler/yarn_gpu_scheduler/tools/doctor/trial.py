"""What the test gang's jobs reported."""

from dataclasses import dataclass, field

import msgspec

from yarn_gpu.gpu.device_lists import is_mig_instance
from yarn_gpu.v1 import job_pb2


class Cuda(msgspec.Struct, frozen=True):
    # The driver's first error code, `node_facts.NO_LIBRARY`, or 0.
    error: int
    # How many GPUs it started on, and how many are in the compute mode Exclusive_Process.
    opened: int
    exclusive: int


class Facts(msgspec.Struct, frozen=True):
    """What one worker found. See `node_facts`."""

    python: str
    glibc: str | None
    # None means no limit.
    lockable_bytes: int | None
    has_rdma: bool
    shm_bytes: int | None
    has_torch: bool
    has_mpi: bool
    cuda: Cuda


@dataclass(frozen=True)
class NodeReport:
    name: str
    gpus: list[job_pb2.Gpu]
    # The version of `python3` on a job's PATH.
    python: str | None
    reached: list[str]
    # The reason for each node that could not be reached.
    unreached: dict[str, str]
    workers: list[Facts]

    @property
    def is_simulated(self) -> bool:
        return any(gpu.simulated for gpu in self.gpus)

    @property
    def has_mig(self) -> bool:
        return any(is_mig_instance(gpu.uuid) for gpu in self.gpus)

    @property
    def has_cuda(self) -> bool:
        """Whether CUDA started on every GPU."""
        return sum(worker.cuda.opened for worker in self.workers) >= len(self.gpus)


@dataclass
class Reduction:
    """One gang's all-reduce. It has a `failure`, or `untried`, or else each rank's result."""

    nodes: list[str]
    workers: int = 0
    ranks: int = 0
    library: str = ""
    # The least and the greatest number that each rank ended with.
    sums: list[list[float]] = field(default_factory=list)
    # Why NCCL was not used, as a clause.
    without_nccl: str = ""
    failure: str = ""
    untried: str = ""


@dataclass
class Trial:
    """The results of all the test gang's jobs."""

    nodes: list[NodeReport] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    # The reason for each node that was not tried.
    untried: dict[str, str] = field(default_factory=dict)
    reductions: list[Reduction] = field(default_factory=list)
    image: str | None = None
