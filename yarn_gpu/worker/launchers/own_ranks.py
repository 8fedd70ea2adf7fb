"""Prepares a worker whose one process may start ranks of its own, as Lightning does."""

import re
from pathlib import Path

from yarn_gpu.spec import JobSpec
from yarn_gpu.spec.command.programs import programs_of


def variables_to_leave_out(spec: JobSpec, workdir: Path) -> tuple[str, ...]:
    """The variables to unset for a command that replaces or ignores PYTHONPATH.

    Such a command loses the hooks of worker/setup/launch_path, which hide LOCAL_RANK. Lightning
    would hang if it saw that variable.
    """
    if spec.launcher != "none" or spec.ranks_per_worker is not None:
        return ()
    if spec.workers > 1 or spec.resources.gpus < 2:
        return ()
    commands = programs_of(spec, workdir)
    texts = [text for command in commands for text in (*command.words, *command.assigned.values())]
    if any(re.search(r"\$\{?LOCAL_RANK\b", text) for text in texts):
        return ()
    # The first command stands for the job's `env`, whose PYTHONPATH goes after ours.
    for command in commands[1:]:
        replaces_path = "PYTHONPATH" not in command.assigned.get("PYTHONPATH", "PYTHONPATH")
        if replaces_path or re.match(r"\S*python[\d.]* (-\w+ )*-\w*[IE]", " ".join(command.words)):
            return ("LOCAL_RANK",)
    return ()
