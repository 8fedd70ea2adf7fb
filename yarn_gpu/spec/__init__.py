"""What to run: one validated spec, shared by job files, Python and protobuf."""

import os
from collections.abc import Sequence

from yarn_gpu.spec.model import (
    BestCheckpoint,
    CheckpointPolicy,
    Elastic,
    JobSpec,
    ResourceRequest,
    Role,
    Runtime,
)
from yarn_gpu.spec.notify import Notify
from yarn_gpu.spec.sweeps import After, Ranking, Sweep

__all__ = [
    "After",
    "BestCheckpoint",
    "CheckpointPolicy",
    "Elastic",
    "JobSpec",
    "Notify",
    "Ranking",
    "ResourceRequest",
    "Role",
    "Runtime",
    "Sweep",
    "load_spec",
]


def load_spec(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> JobSpec:
    """Read a job file and apply each `KEY=VALUE` of `overrides`. Raises `BadInputError`."""
    # This is imported here because PyYAML is slow to import, and workers never read a job file.
    from yarn_gpu.spec.job_file import read_job_file

    return read_job_file(path, overrides)
