"""Stops and resumes Lightning scripts as a job's workers would, but in a fraction of the time."""

import json
import os
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from harness import ROOT

from yarn_gpu.worker.setup.network import reserve_port

PROGRAMS = ROOT / "tests/training/programs"
FAILED, STOPPED = 1, 3
# Without bytecode, importing the frameworks takes several times as long.
ENV = {
    **os.environ,
    "PYTHONDONTWRITEBYTECODE": "",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}


class Forks:
    """A running programs/lightning_forks.py."""

    def __init__(self, python, package):
        self._process = subprocess.Popen(
            [python, PROGRAMS / "lightning_forks.py"],
            env={**ENV, "PACKAGE": package},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def run(self, ranks):
        print(json.dumps(ranks, default=str), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def close(self):
        self._process.communicate()


@dataclass
class Job:
    """Each worker has one rank. Every attempt has new folders, and the old ones are deleted."""

    forks: Forks
    home: Path
    workers: int = 1
    # True attaches it as a job does. With a folder, the script calls that copy's `attach`.
    adapter: bool | Path = True
    # Whether the workers cannot see each other's folders, which needs root.
    separate: bool = False
    # Whether the working folder comes back, as it does when it was stored in time.
    keeps_folder: bool = True
    checkpoint: Path | None = None
    origin: str = "this job"
    env: dict = field(default_factory=dict)
    attempts: int = 0

    def attempt(self, script="fit", *, stop=None, expect=None, **options):
        self.attempts += 1
        root = self.home / f"attempt-{self.attempts}"
        folders = [root / f"worker-{worker}" for worker in range(self.workers)]
        port, reservation = reserve_port()
        ranks = [
            {
                "log": self.home / f"{rank}.log",
                "folder": folder / "work",
                "env": self._prepare(folder) | self._gang(rank, port) | self.env,
                "hidden": [other for other in folders if other != folder and self.separate],
                "stop": stop,
                "adapter": self.adapter,
                "script": script,
                "options": options,
            }
            for rank, folder in enumerate(folders)
        ]
        with reservation:
            codes = self.forks.run(ranks)
        logs = "\n".join(self.log(rank)[-3000:] for rank in range(self.workers))
        assert codes == [expect or (STOPPED if stop else 0)] * self.workers, logs
        self._store(folders)
        shutil.rmtree(root)
        return self

    def run(self, script="fit", *, stops=(), **options):
        for stop in (*stops, None):
            self.attempt(script, stop=stop, **options)
        return self

    def log(self, rank=0):
        return (self.home / f"{rank}.log").read_text()

    def said(self, word="", rank=0):
        start = f"= {word}"
        lines = self.log(rank).splitlines()
        return [line.removeprefix(start).strip() for line in lines if line.startswith(start)]

    def _prepare(self, folder):
        for name in ("work", "saves", "notes"):
            (folder / name).mkdir(parents=True)
        if self.keeps_folder and (self.home / "work").exists():
            shutil.copytree(self.home / "work", folder / "work", symlinks=True, dirs_exist_ok=True)
        env = {
            "YARN_GPU_CHECKPOINT_DIR": folder / "saves",
            "YARN_GPU_ADAPTER_DIR": folder / "notes",
        }
        if self.checkpoint:
            restored = shutil.copytree(self.checkpoint, folder / self.checkpoint.name)
            env |= {"YARN_GPU_RESUME_FROM": restored, "YARN_GPU_RESUME_ORIGIN": self.origin}
        return env

    def _gang(self, rank, port):
        variables = {
            "RANK": rank,
            "WORLD_SIZE": self.workers,
            "LOCAL_RANK": 0,
            "LOCAL_WORLD_SIZE": 1,
            "GROUP_RANK": rank,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
            "TORCHELASTIC_RUN_ID": "job",
            "PL_TRAINER_NUM_NODES": self.workers,
            "PL_TRAINER_DEVICES": 1,
        }
        return {name: str(value) for name, value in variables.items() if self.workers > 1}

    def _store(self, folders):
        saves = list((folders[0] / "saves").glob("step-*"))
        if not saves:
            return
        name = max(saves, key=lambda save: int(save.name.split("-")[1])).name
        self.checkpoint, self.origin = self.home / f"stored-{self.attempts}" / name, "this job"
        shutil.rmtree(self.home / "work", ignore_errors=True)
        for folder in reversed(folders):
            shutil.copytree(folder / "saves" / name, self.checkpoint, dirs_exist_ok=True)
            shutil.copytree(folder / "work", self.home / "work", dirs_exist_ok=True)
