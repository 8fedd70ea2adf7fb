"""Tells `accelerate launch` the shape of the gang.

It reads no variables for that. Its default config file can be moved only together with the whole
Hugging Face cache, and would hide the user's own. So a wrapper on PATH adds flags.
"""

import os
import shlex
import shutil
from pathlib import Path

# The command's own flags come later, and so win. DeepSpeed's default launcher would need ssh.
_WRAPPER = """\
#!/bin/sh
if [ "$1" = launch ]; then
  shift
  [ "$ACCELERATE_USE_CPU" = true ] && set -- --cpu "$@"
  set -- launch --num_machines "$PET_NNODES" --machine_rank "$PET_NODE_RANK" \\
    --num_processes "$((PET_NNODES * PET_NPROC_PER_NODE))" --same_network \\
    --main_process_ip "$PET_MASTER_ADDR" --main_process_port "$PET_MASTER_PORT" \\
    --deepspeed_multinode_launcher standard "$@"
fi
exec {program} "$@"
"""


def wrap_accelerate(env: dict[str, str], workdir: Path, folder: Path) -> None:
    """Changes PATH in `env`, but only for a job that has accelerate."""
    path = env.get("PATH", os.defpath)
    entries = (str(workdir / entry) for entry in path.split(":"))
    if program := shutil.which("accelerate", path=":".join(entries)):
        folder.mkdir()
        wrapper = folder / "accelerate"
        wrapper.write_text(_WRAPPER.format(program=shlex.quote(program)))
        wrapper.chmod(0o700)
        env["PATH"] = f"{folder}:{path}"
