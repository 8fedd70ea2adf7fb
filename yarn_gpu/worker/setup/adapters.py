"""The worker's part in the adapters for Lightning and the Hugging Face Trainer."""

import os
import shlex
from collections.abc import Iterable

from yarn_gpu.training._adapter import WARNING_FILE
from yarn_gpu.training._calls import FOLDER_VARIABLE, STEP_VARIABLE
from yarn_gpu.training._origin import ORIGIN_VARIABLE
from yarn_gpu.worker.launchers.programs import find_program, write_script
from yarn_gpu.worker.setup.preparation import WorkerContext

_MAX_WARNING_CHARS = 500
# The programs through which a command usually starts Python.
_PROGRAMS = (
    "python",
    "python3",
    *(f"python3.{minor}" for minor in range(8, 16)),
    "torchrun",
    "uv",
)
# These write numbers into CUDA_VISIBLE_DEVICES or read them there, so they always need the hook.
_GPU_LAUNCHERS = ("accelerate", "deepspeed", "vllm")
# Python finds the import hook on PYTHONPATH, which many commands replace. The wrapper takes itself
# off PATH, so that a shim such as pyenv's, which searches PATH again, cannot come back to it.
_WRAPPER = """\
#!/bin/sh
_ours={python_path} _here={folder}
case ":$PYTHONPATH:" in
  *":$_ours:"*) ;;
  *) export PYTHONPATH="$_ours${{PYTHONPATH:+:$PYTHONPATH}}" ;;
esac
PATH=":$PATH:"
while [ "${{PATH#*":$_here:"}}" != "$PATH" ]; do
  PATH="${{PATH%%":$_here:"*}}:${{PATH#*":$_here:"}}"
done
PATH="${{PATH#:}}"
PATH="${{PATH%:}}"
exec {program} "$@"
"""


class Adapters:
    """Tells one attempt's adapters what they need to know, and passes on their warning."""

    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        # The folder lies beside the saves, since files are hard-linked between the two.
        self._folder = context.python_path[0] / ".adapters"
        self._warned = False

    def prepare(self) -> dict[str, str]:
        """Returns variables for the ranks. It blocks."""
        self._folder.mkdir()
        env = {FOLDER_VARIABLE: str(self._folder)}
        restored, policy = self._context.restored, self._context.spec.checkpoint
        if restored and restored.HasField("step"):
            env[STEP_VARIABLE] = str(restored.step)
            env[ORIGIN_VARIABLE] = "this job" if restored.attempt else "another job"
        if policy and policy.attaches_adapter and not self._context.slot.helper:
            env["YARN_GPU_ADAPTER"] = "auto"
            env |= self._wrap_programs({*_PROGRAMS, *_GPU_LAUNCHERS})
        elif self._context.slot.resources.gpus:
            env |= self._wrap_programs(_GPU_LAUNCHERS)
        return env

    def new_warnings(self) -> list[str]:
        file = self._folder / WARNING_FILE
        if self._warned or not file.is_file():
            return []
        self._warned = True
        with file.open(encoding="utf-8", errors="replace") as text:
            return [text.read(_MAX_WARNING_CHARS)]

    def _wrap_programs(self, programs: Iterable[str]) -> dict[str, str]:
        """Returns the new PATH, if there is one. Only programs that the job has get a wrapper."""
        context, folder = self._context, self._folder / "bin"
        path = context.env.get("PATH", os.defpath)
        folder.mkdir()
        python_path = shlex.quote(":".join(map(str, context.python_path)))
        quoted = {"python_path": python_path, "folder": shlex.quote(str(folder))}
        for program in programs:
            if find_program(program, context.env, context.workdir):
                write_script(folder / program, _WRAPPER.format(program=program, **quoted))
        return {"PATH": f"{folder}:{path}"} if any(folder.iterdir()) else {}
