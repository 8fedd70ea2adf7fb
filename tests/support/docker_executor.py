"""Adds Docker's commands to the stand-in for container-executor, with bubblewrap as the engine.

    docker_executor.py IMAGE FOLDER STAND-IN ARGUMENTS-FROM-THE-NODEMANAGER...

IMAGE is a root file system, and FOLDER holds the stand-ins for NVIDIA's libraries. It obeys the
command file that YARN's own Docker runtime writes, and has Docker's defaults for the rest.
"""

import configparser
import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

LAUNCH = "4"
MAX_GPUS = 8
IMAGE_PATH = "/opt/tools/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def read(command_file):
    parser = configparser.ConfigParser(interpolation=None)
    parser.read_string(Path(command_file).read_text().replace("\n  ", "\n"))
    return parser["docker-command-execution"]


def show_only_granted_gpus(asked):
    """YARN leaves that to NVIDIA's runtime, and sets no cgroup for an image."""
    granted = Path(asked["environ"]).read_text().strip().removeprefix("NVIDIA_VISIBLE_DEVICES=")
    others = ",".join({*map(str, range(MAX_GPUS))} - {*granted.split(",")})
    arguments = ["--module-gpu", "--container_id", asked["name"], "--excluded_gpus", others]
    subprocess.run([STAND_IN, *arguments], check=True)


def engine(asked):
    assert asked["net"] == "host"
    user, group = asked["user"].split(":")
    words = f"bwrap --unshare-user --uid {user} --gid {group} --unshare-ipc --unshare-pid"
    command = [*words.split(), "--as-pid-1", "--die-with-parent", "--ro-bind", IMAGE, "/"]
    command += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
    command += ["--ro-bind", "/sys", "/sys", "--ro-bind", "/etc/hosts", "/etc/hosts"]
    if "/dev/shm" not in asked.get("tmpfs", "").split(","):
        command += ["--size", str(64 << 20)]
    command += ["--tmpfs", "/dev/shm"]
    env = {"PATH": IMAGE_PATH}
    if asked.get("runtime") == "nvidia":
        show_only_granted_gpus(asked)
        command += ["--bind", FOLDER, FOLDER]
        env |= {"LD_LIBRARY_PATH": FOLDER, "NVML_STUB": f"{FOLDER}/{asked['name']}"}
    for mount in asked["mounts"].split(","):
        source, target, mode = mount.split(":")
        command += ["--bind" if mode == "rw" else "--ro-bind", source, target]
    command += ["--clearenv", *(word for pair in env.items() for word in ("--setenv", *pair))]
    return [*command, "--chdir", asked["workdir"], *asked["launch-command"].split(",")]


def launch(application, container, work, script, tokens, _, pid_file, __, logs, command_file):
    for needed in (Path(work, "tmp"), Path(logs, application, container)):
        needed.mkdir(parents=True, exist_ok=True)
    shutil.copy(tokens, Path(work, "container_tokens"))
    shutil.copy(script, work)
    command, running = engine(read(command_file)), Path(FOLDER, f"{container}.pid")
    with subprocess.Popen(command, start_new_session=True) as process:
        running.write_text(str(process.pid))
        Path(f"{pid_file}.tmp").write_text(str(process.pid))
        os.replace(f"{pid_file}.tmp", pid_file)
    running.unlink()
    sys.exit(process.returncode if process.returncode >= 0 else 128 - process.returncode)


def status(container):
    return "running" if Path(FOLDER, f"{container}.pid").exists() else "exited"


def obey(asked):
    if asked["docker-command"] == "kill":
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            os.killpg(int(Path(FOLDER, f"{asked['name']}.pid").read_text()), signal.SIGTERM)
    elif "IPAddress" in asked["format"]:
        print("127.0.0.1,localhost")
    elif "Ports" in asked["format"]:
        print("{}")
    else:
        print(status(asked["name"]))


if __name__ == "__main__":
    IMAGE, FOLDER, STAND_IN, *arguments = sys.argv[1:]
    if arguments[0] == "--inspect-docker-container":
        print(status(arguments[-1]))
    elif arguments[0] == "--run-docker":
        obey(read(arguments[1]))
    elif arguments[2:3] == [LAUNCH] and not arguments[0].startswith("--"):
        launch(*arguments[3:])
    else:
        os.execv(STAND_IN, [STAND_IN, *arguments])
