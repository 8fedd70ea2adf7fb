"""The jobs that chaos.py submits, and the checks of what each has left."""

import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import common
from chaos_rank import mix, share

LIBRARY = "uses the library"
# The keys of each kind's job file.
KINDS = {
    LIBRARY: {"launcher": "mpi", "checkpoint": {"every": "10 steps"}},
    "saves by itself": {"checkpoint": {"every": "3s"}},
    "saves on a signal": {"checkpoint": {"signal": "SIGUSR1"}, "time_slice": "8s"},
    "writes only outputs": {},
}
# Workers, and the GPUs of each. Four jobs at a time overfill the 8 GPUs now and then.
GANGS = [(2, 2), (1, 4), (2, 1), (1, 2), (1, 1), (1, 1)]
STEP_S = 0.1
# A script that ends just after a stop's signal counts as stopped, and not as finished.
STOPS = ("PREEMPTED", "TIME_SLICE")


def application_of(folder):
    """Of a folder in a container; or None."""
    return next(iter(re.findall(r"application_\d+_\d+", folder)), None)


class Job:
    def __init__(self, cluster, witness, kind, seed, steps, gang):
        self.cluster, self.witness = cluster, witness
        self.kind, self.seed, self.steps = kind, seed, steps
        workers, gpus = gang
        self.ranks = 2 if kind == LIBRARY else workers
        words = ["chaos_rank.py", seed, str(steps)] if kind == LIBRARY else self._words(STEP_S)
        self.id = cluster.submit(
            ["python", "chaos_witness.py", str(witness), *words],
            {name: (common.HERE / name).read_text() for name in ("chaos_witness.py", words[0])},
            workers=workers,
            ranks_per_worker=self.ranks // workers,
            resources={"gpus": gpus, "cpus": 2 if kind == LIBRARY else 1, "memory": "1GiB"},
            retries=1000,
            **KINDS[kind],
        )

    def _words(self, step_s):
        return ["chaos_script.py", self.kind, self.seed, str(self.steps), str(step_s)]

    def events(self, event):
        path = self.witness / "events" / self.id
        lines = map(json.loads, path.read_text().splitlines() if path.exists() else ())
        return [line for line in lines if line["event"] == event]

    def reruns(self, status, struck):
        """For each attempt that finished and yet was not the last: its number, and any excuse.

        `struck` says when a fault last hit each application's own containers.
        """
        finishes = [line["attempt"] for line in self.events("finished")]
        starts = {line["attempt"]: line for line in self.events("started")}
        for number, start in starts.items():
            if finishes.count(number) == self.ranks and number < max(starts):
                if struck.get(application_of(start["folder"]), 0) >= start["at_s"]:
                    yield number, "its containers were killed"
                elif status["attempts"][number - 1]["end_reason"] in STOPS:
                    yield number, "it was being stopped"
                else:
                    yield number, ""

    def wrong_files(self, status):
        """Compared with a run on this machine that met no fault."""
        if self.kind == LIBRARY:
            state = self.seed
            for step in range(1, self.steps + 1):
                state = mix(share(state, step, rank) for rank in range(self.ranks))
            saved = b"".join(self.cluster.client.download_checkpoint(self.id, "last")[1])
            return [] if saved == state.encode() * self.ranks else ["its last checkpoint"]
        with tempfile.TemporaryDirectory(prefix="yarn-gpu-chaos-") as scratch:
            name, *arguments = self._words(0)
            for rank in range(self.ranks):
                command = [sys.executable, common.HERE / name, *arguments]
                env = os.environ | {"RANK": str(rank)}
                subprocess.run(command, cwd=scratch, env=env, check=True)
            right = _files(Path(scratch))
            folder = self.cluster.run("outputs", self.id, "--download", scratch).stdout.strip()
            stored = _files(Path(folder))
        # The download also has what only an earlier attempt wrote, such as an older save.
        last = self.cluster.run("outputs", self.id, "--json", "--attempt", len(status["attempts"]))
        extra = {file["path"] for file in json.loads(last.stdout)["files"]} - right.keys()
        return sorted({path for path in right if stored.get(path) != right[path]} | extra)


def _files(folder):
    """By path, each one's checksum and whether it is a program."""
    return {
        str(path.relative_to(folder)): (
            hashlib.sha256(path.read_bytes()).digest(),
            os.access(path, os.X_OK),
        )
        for path in folder.rglob("*")
        if path.is_file()
    }
