"""Masters and workers as processes of this machine."""

import contextlib
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import psutil

from yarn_gpu.base.files import last_line, private_folder, write_private
from yarn_gpu.gpu.device_lists import CUDA_VARIABLE, DEVICES_VARIABLE, visible_devices
from yarn_gpu.gpu.discovery import SIMULATED_VARIABLE, indexed_gpus, simulated_gpu, uuids_by_index
from yarn_gpu.protocol import data_cache
from yarn_gpu.protocol.credentials import write_credentials
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu_scheduler.backends.backend import Ending, Launch
from yarn_gpu_scheduler.backends.described import described
from yarn_gpu_scheduler.config.file import Config, Local
from yarn_gpu_scheduler.core.model.events import NodeReport
from yarn_gpu_scheduler.core.model.jobs import Gpu
from yarn_gpu_scheduler.core.model.resources import Resources
from yarn_gpu_scheduler.core.model.settings import Settings
from yarn_gpu_scheduler.files.stores import Stores

# CPUs are shared in time, so a gang made for a cluster can still be tried on a small laptop.
_MIN_CPUS = 8
_ENDINGS_KEPT = 1000


class LocalBackend:
    """Runs allocations on this machine.

    An application is a folder, and the process group of the master that runs in it.
    """

    def __init__(self, config: Config, settings: Settings) -> None:
        # Only on Linux can a container be cleared of one job's processes for the next.
        early = config.local.early_masters if config.local and sys.platform == "linux" else 0
        self.settings = replace(settings, early_masters=early)
        self.stores = Stores()
        self._folder = private_folder(config.local_folders[0] / "containers")
        nodes = _simulated_nodes(config.local) if config.local else [_this_machine()]
        self._nodes = [described(node, config.nodes) for node in nodes]
        self._env = {
            name: value for name, value in os.environ.items() if not name.startswith("NM_")
        }
        self._env[data_cache.FOLDER_VARIABLE] = str(self._folder.absolute().with_name("data-cache"))
        if config.local:
            self._env[SIMULATED_VARIABLE] = str(config.local.gpus)
        elif CUDA_VARIABLE in os.environ:
            self._env[DEVICES_VARIABLE] = ",".join(filter(None, nodes[0].devices or ()))
        self._lock = threading.Lock()
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._endings: dict[str, Ending] = {}
        earlier = (path for top in config.local_folders for path in top.glob("containers/*"))
        self._adopted = {folder.name: folder for folder in earlier}
        self._masters = {name: _adopt(folder) for name, folder in self._adopted.items()}
        self._labels = {name: _last_label(folder) for name, folder in self._adopted.items()}

    def _folder_of(self, application_id: str) -> Path:
        return self._adopted.get(application_id, self._folder / application_id)

    def nodes(self) -> list[NodeReport]:
        return self._nodes

    def headroom(self) -> dict[str, Resources]:
        return {}

    def has_spare_master(self, queue: str) -> bool:
        return True

    def application_lifetime_s(self, queue: str) -> float:
        return math.inf

    def file_versions(self, task: Task) -> object:
        """Each worker fetches its own files."""
        return None

    def launch(self, launch: Launch) -> str:
        # A job may get several early masters in turn.
        suffix = "" if launch.gang else f"-{os.urandom(4).hex()}"
        application_id = f"local-{launch.allocation}{suffix}"
        folder = private_folder(self._folder_of(application_id))
        write_credentials(folder, launch.credentials)
        gpu_nodes = (place.node for place in launch.declared if place.size.gpus)
        (folder / "gpu-nodes").write_text("\n".join(gpu_nodes))
        if not launch.gang:
            self.relabel(application_id, launch.label)
        with self._lock, (folder / "master.log").open("ab") as log:
            child = self._children[application_id] = subprocess.Popen(
                [sys.executable, "-P", "-m", "yarn_gpu.master", "local"],
                cwd=folder,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            master = self._masters[application_id] = psutil.Process(child.pid)
            write_private(folder / "master.pid", f"{child.pid} {master.create_time()}".encode())
        return application_id

    def applications(self, expected: Collection[str] = ()) -> dict[str, str]:
        with self._lock:
            ended = [name for name, master in self._masters.items() if not is_alive(master)]
            for application_id in ended:
                self._record_ending(application_id)
            running = {
                name: self.read_label(name) or name.removeprefix("local-") for name in self._masters
            }
        for application_id in ended:
            shutil.rmtree(self._folder_of(application_id), ignore_errors=True)
        return running

    def relabel(self, application_id: str, label: str) -> None:
        write_private(self._folder_of(application_id) / "label", label.encode())
        self._labels[application_id] = label

    def read_label(self, application_id: str) -> str:
        return self._labels.get(application_id, "")

    def worker_nodes(self, application_id: str) -> frozenset[str]:
        return frozenset((self._folder_of(application_id) / "gpu-nodes").read_text().splitlines())

    def _record_ending(self, application_id: str) -> None:
        # The master is None if it ended while no scheduler ran. Its pid may then belong to another
        # process.
        master = self._masters.pop(application_id)
        self._labels.pop(application_id, None)
        _kill_group(master)
        if child := self._children.pop(application_id, None):
            child.wait()
        killed = bool(master) or _is_group_gone(self._folder_of(application_id))
        said = last_line(self._folder_of(application_id) / "master.log")
        self._endings[application_id] = Ending(said, master_exited=True, workers_killed=killed)
        if len(self._endings) > _ENDINGS_KEPT:
            del self._endings[next(iter(self._endings))]

    def kill(self, application_id: str) -> None:
        with self._lock:
            _kill_group(self._masters.get(application_id))

    def ending(self, application_id: str) -> Ending:
        return self._endings.get(application_id, Ending("", master_exited=True))

    def explain_delay(self, application_id: str, wanted: Resources) -> str:
        return ""

    def close(self) -> None:
        pass


def _this_machine() -> NodeReport:
    cpus = max(_MIN_CPUS, os.cpu_count() or 1)
    found = indexed_gpus()
    uuids = uuids_by_index(found)
    if CUDA_VARIABLE in os.environ:
        ours = visible_devices(os.environ[CUDA_VARIABLE], uuids)
        uuids = tuple(uuid if uuid in ours else "" for uuid in uuids)
    gpus = [found[index].gpu for index, uuid in enumerate(uuids) if uuid]
    models = {gpu.model for gpu in gpus}
    return NodeReport(
        socket.gethostname(),
        Resources(len(gpus), cpus, psutil.virtual_memory().total >> 20),
        # A job may get any of them, so the node promises only what they all have.
        gpu_model=models.pop() if len(models) == 1 else "",
        gpu_memory_mib=min((gpu.memory_mib for gpu in gpus), default=0),
        devices=uuids,
        gpus=tuple(Gpu(gpu.uuid, gpu.model, memory_mib=gpu.memory_mib) for gpu in gpus),
    )


def _simulated_nodes(local: Local) -> list[NodeReport]:
    total = Resources(local.gpus, local.cpus, local.memory_mib)
    names = [f"simulated-{number + 1}" for number in range(local.nodes)]
    if len(names) > 1:
        return [NodeReport(name, total) for name in names]
    uuids = tuple(simulated_gpu(names[0], index).uuid for index in range(local.gpus))
    return [NodeReport(names[0], total, devices=uuids)]


def _adopt(folder: Path) -> psutil.Process | None:
    """Find the master that an earlier scheduler started here, unless its pid has been reused."""
    with contextlib.suppress(OSError, ValueError, psutil.Error):
        pid, created = (folder / "master.pid").read_text().split()
        master = psutil.Process(int(pid))
        # Setting the clock shifts the start time that the system reports, but not the folder.
        if master.create_time() == float(created) or folder.samefile(master.cwd()):
            return master
    return None


def _last_label(folder: Path) -> str:
    path = folder / "label"
    return path.read_text() if path.exists() else ""


def _is_group_gone(folder: Path) -> bool:
    try:
        group = int((folder / "master.pid").read_text().split()[0])
    except (OSError, ValueError, IndexError):
        return False
    for process in psutil.process_iter():
        with contextlib.suppress(OSError):
            if os.getpgid(process.pid) == group and is_alive(process):
                return False
    return True


def is_alive(process: psutil.Process | None) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(process and process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def _kill_group(master: psutil.Process | None) -> None:
    """Kill a master and its workers. Each shim then ends its rank, since its worker is gone."""
    if master:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(master.pid, signal.SIGKILL)
