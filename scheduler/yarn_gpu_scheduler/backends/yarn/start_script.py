"""The shell script that starts a master or a worker in its container."""

import shlex
import sys
from pathlib import Path

from yarn_gpu.bundles.environment.interpreter import Interpreter, oldest_glibc
from yarn_gpu.bundles.environment.layout import this_python_version
from yarn_gpu.containers.yarn import WANTED_PYTHON
from yarn_gpu_scheduler.backends.yarn import agent_archive, python_archive

_NO_PYTHON_CODE = 78


def start_script(python: str | None, *arguments: str) -> str:
    """Return the script that runs one of our modules. `python` is the operator's first choice."""
    name = f"python{this_python_version()}"
    shipped = f"{python_archive.FOLDER}/bin/{name}"
    # These serve where the shipped Python does not run, as with an older glibc.
    installed = [str(Path(sys.base_prefix, "bin", name)), name, "python3"]
    # skein tells a master only whether its worker's exit code was 0. A worker that has started
    # exits with 0 only once it is dismissed. So a 0 before its first contact can mean "no Python".
    code = 0 if "yarn_gpu.worker" in arguments else _NO_PYTHON_CODE
    # Python runs isolated, so that nothing on the node or in the job's variables can clash with our
    # code. `-V` answers before Python has loaded anything.
    return f"""\
for python in {shlex.join([*filter(None, [python]), shipped, *installed])}; do
  found=$("$python" -V 2> /dev/null) && found=${{found#Python }} &&
    found="${{found%.*}} on $(command -p uname -m)" || found=unusable
  [ "$found" = {shlex.quote(WANTED_PYTHON)} ] &&
    exec "$python" -I -S {agent_archive.FOLDER} {shlex.join(arguments)}
  tried="$tried $python is $found."
done
echo "yarn-gpu needs Python {WANTED_PYTHON}, like its scheduler.$tried" >&2
{shipped} --version >&2
exit {code}
"""


def needed_glibc(python: Interpreter) -> str:
    """Return the oldest glibc on which masters and workers run."""
    return oldest_glibc([*(binary.path for binary in python.binaries), *agent_archive.binaries()])


def explain_exit(diagnostics: str) -> str:
    """Explain YARN's diagnostics if they show that the master found no Python, or return ""."""
    if f"driver failed with exit code {_NO_PYTHON_CODE}," not in diagnostics:
        return ""
    return (
        f"The master's node cannot run the scheduler's Python {WANTED_PYTHON}. The usual cause is "
        "an older glibc. The operator must install the scheduler on conda-forge's Python, as the "
        "install guide does. "
    )
