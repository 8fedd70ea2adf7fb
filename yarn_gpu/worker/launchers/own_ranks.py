"""Prepares a worker whose one process may start ranks of its own, as Lightning does."""

import os
import re
import shlex
from pathlib import Path

from yarn_gpu.spec import JobSpec
from yarn_gpu.spec.command.programs import programs_of
from yarn_gpu.worker.launchers.programs import find_program, write_script

# The command's own flags come later, and so win. DeepSpeed's default launcher would need ssh,
# and the `gpu_ids` of a config file are those of another machine.
_WRAPPER = """\
#!/bin/sh
if [ "$1" = launch ]; then
  shift
  [ "$ACCELERATE_USE_CPU" = true ] && set -- --cpu "$@"
  set -- launch --num_machines "$PET_NNODES" --machine_rank "$PET_NODE_RANK" \\
    --num_processes "$((PET_NNODES * PET_NPROC_PER_NODE))" --same_network \\
    --main_process_ip "$PET_MASTER_ADDR" --main_process_port "$PET_MASTER_PORT" \\
    --deepspeed_multinode_launcher standard --gpu_ids all "$@"
fi
exec {program} "$@"
"""


def variables_to_leave_out(spec: JobSpec, world_size: int, workdir: Path) -> tuple[str, ...]:
    """The variables to unset for a command that replaces or ignores PYTHONPATH.

    Such a command loses the hooks of worker/setup/launch_path, which hide LOCAL_RANK. Lightning
    would hang if it saw that variable.
    """
    if spec.launcher != "none" or spec.ranks_per_worker is not None:
        return ()
    if world_size > 1 or spec.resources.gpus < 2:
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


def wrap_accelerate(env: dict[str, str], workdir: Path, folder: Path) -> None:
    """Tell `accelerate launch` the shape of the gang. Changes PATH, if the job has accelerate.

    It reads no variables for that. Its default config file can be moved only together with the
    whole Hugging Face cache, and would hide the user's own. So a wrapper on PATH adds flags.
    """
    if program := find_program("accelerate", env, workdir):
        folder.mkdir()
        write_script(folder / "accelerate", _WRAPPER.format(program=shlex.quote(program)))
        env["PATH"] = f"{folder}:{env.get('PATH', os.defpath)}"
