"""The policies: which job goes first, and whether a job that has stopped tries again."""

from collections.abc import Callable

from yarn_gpu_scheduler.core.model.policy import Policy
from yarn_gpu_scheduler.core.policies.fair import Fair
from yarn_gpu_scheduler.core.policies.fair_share import FairShare
from yarn_gpu_scheduler.core.policies.fifo import Fifo
from yarn_gpu_scheduler.core.policies.gpu_fifo import GpuFifo

POLICIES: dict[str, Callable[[], Policy]] = {
    "fifo": Fifo,
    "gpu-fifo": GpuFifo,
    "fair": Fair,
    "fair-share": FairShare,
}
