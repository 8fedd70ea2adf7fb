"""Whose checkpoint a job starts from, and what to say if another job's leaves it nothing to do."""

from __future__ import annotations

import os

# If a library checkpoint was restored, the worker sets this to "this job" or "another job".
ORIGIN_VARIABLE = "YARN_GPU_RESUME_ORIGIN"


def is_from_another_job() -> bool:
    return os.environ.get(ORIGIN_VARIABLE) == "another job"


def nothing_to_train(step: int, total: int | None) -> str:
    if total is not None and step >= total:
        cause = f"is at step {step}, and this job ends at step {total}"
    else:
        cause = f"is of a training that ended at step {step}"
    return (
        f"The checkpoint that --from named {cause}, so this job would train nothing. To train on, "
        "raise its steps or epochs. To take only the weights, name job://JOB/checkpoints/last "
        "under runtime.files, load them in the script, and submit without --from."
    )
