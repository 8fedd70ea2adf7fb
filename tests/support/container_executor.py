"""Stands in for Hadoop's native container-executor, so that YARN's own GPU plugin can run.

    container_executor.py FOLDER FIRST_DEVICE GPUS ARGUMENTS-FROM-THE-NODEMANAGER...

The real one has a cgroup deny the GPUs that the plugin excludes. This one has the stand-in for
NVML (nvml_stub.c) deny them, as the driver then does. It changes no user and enforces nothing.
"""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

NO_SUCH_PROCESS = 9


def exclude(container, minors=""):
    answers = shutil.copytree(FOLDER / "answers", FOLDER / container)
    granted = {FIRST + n for n in range(GPUS) if str(n) not in minors.split(",")}
    for device in {*range(1, int((answers / "all.count").read_text()) + 1)} - granted:
        for query in ("handle", "by_uuid"):
            (answers / f"{device}.{query}").write_text("error 4")


def localize(user, application, container, tokens, local, logs, *command):
    folder = Path(local, "usercache", user, "appcache", application)
    for needed in (
        folder,
        folder.parent.with_name("filecache"),
        Path(logs, application, container),
    ):
        needed.mkdir(parents=True, exist_ok=True)
    shutil.copy(tokens, folder)
    os.chdir(folder)
    os.execv(command[0], command)


def launch(_, application, container, work, script, tokens, *rest):
    pid_file, _, logs = rest[3:6] if rest[0] == "--https" else rest[1:4]
    for needed in (Path(work, "tmp"), Path(logs, application, container)):
        needed.mkdir(parents=True, exist_ok=True)
    shutil.copy(tokens, Path(work, "container_tokens"))
    command = ["bash", shutil.copy(script, work)]
    env = {**os.environ, "LD_LIBRARY_PATH": str(FOLDER), "NVML_STUB": str(FOLDER / container)}
    with subprocess.Popen(command, cwd=work, env=env, start_new_session=True) as process:
        Path(f"{pid_file}.tmp").write_text(str(process.pid))
        os.replace(f"{pid_file}.tmp", pid_file)
    sys.exit(process.returncode if process.returncode >= 0 else 128 - process.returncode)


def send(_, pid, number):
    try:
        os.killpg(int(pid), int(number))
    except ProcessLookupError:
        sys.exit(NO_SUCH_PROCESS)


def delete(_, name, *bases):
    for path in [Path(base, name) for base in bases] or [Path(name)] * bool(name):
        with contextlib.suppress(OSError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


if __name__ == "__main__":
    FOLDER, FIRST, GPUS, arguments = Path(sys.argv[1]), *map(int, sys.argv[2:4]), sys.argv[4:]
    if arguments[0] == "--module-gpu":
        exclude(*arguments[2::2])
    elif not arguments[0].startswith("--"):
        _, user, command, *rest = arguments
        (localize, launch, send, delete)[int(command)](user, *rest)
