"""Runs the scripts in programs/elastic at changing sizes, and compares them with a fixed run."""

import collections
import importlib.util
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import ROOT, need, until
from lightning_attempts import ENV

from yarn_gpu.training._elastic import ELASTIC_VARIABLE, ElasticJob, SizeReport
from yarn_gpu.worker.setup.network import reserve_port

PROGRAMS = ROOT / "tests/training/programs/elastic"
# A job grows only if it has so much left to do that the restart is worth it.
STEPS = 1000
# For real jobs: each script, with the module that it needs and its options.
SCRIPTS = {
    "ddp": ("torch", {"steps": STEPS}),
    "trainer": ("transformers", {"max_steps": STEPS, "gradient_accumulation_steps": 3}),
    "lightning": ("lightning", {"max_steps": STEPS, "max_epochs": -1}),
}


def files_of(script):
    return {name: (PROGRAMS / name).read_text() for name in (script, "common.py")}


def said(lines, word):
    start = f"= {word} "
    return [json.loads(line.removeprefix(start)) for line in lines if line.startswith(start)]


def batches_by_step(lines):
    """Each batch of each rank, in no order within its step."""
    found = collections.defaultdict(list)
    for step, rows in said(lines, "batch"):
        found[step].append(rows)
    return {step: sorted(batches) for step, batches in found.items()}


def assert_same_weights(lines, fixed_lines):
    [weights], [expected] = said(lines, "weights"), said(fixed_lines, "weights")
    assert weights == pytest.approx(expected, abs=1e-5)


class Resizing:
    """One job, whose attempts run outside yarn-gpu.

    `attempt(workers, stop, adapter, env)` runs the function `script_file`, and returns each rank's
    lines.
    """

    def __init__(self, attempt, folder, script, full, /, **options):
        self._attempt, self._file, self._full = attempt, folder / "sizes", full
        self._env = {"SCRIPT": str(PROGRAMS / script), "OPTIONS": json.dumps(options)}
        self.own_lines, self.all_lines, self.reports = [], [], []

    def run(self, workers, stop=None, version="1"):
        self._file.write_text("")
        job = ElasticJob(workers, 1, self._full, version, False, str(self._file))
        self._note(
            self._attempt(workers, stop, True, {**self._env, ELASTIC_VARIABLE: json.dumps(job)})
        )
        self.reports = [SizeReport(*json.loads(x)) for x in self._file.read_text().splitlines()]
        return self

    def run_fixed(self):
        self._note(self._attempt(self._full, None, False, self._env))
        return self

    def refuses(self, workers, **keys):
        """Returns the warning of an attempt that takes no step, and asks for the full size."""
        before = said(self.all_lines, "batch")
        self.run(workers, stop=10**6, **keys)
        assert said(self.all_lines, "batch") == before
        assert self.reports[-1].workers == [self._full]
        return self.reports[-1].warning

    def assert_same_as(self, fixed):
        steps = said(fixed.own_lines, "step")
        assert said(self.own_lines, "step") == steps == list(range(1, len(steps) + 1))
        assert batches_by_step(self.all_lines) == batches_by_step(fixed.all_lines)
        assert said(self.own_lines, "event") == said(fixed.own_lines, "event")
        assert_same_weights(self.own_lines, fixed.own_lines)
        assert not [line for line in self.all_lines if line.startswith("yarn-gpu:")]

    def _note(self, ranks):
        self.own_lines += ranks[0]
        self.all_lines += [line for lines in ranks for line in lines]


class ElasticRun:
    """A real job of two workers, each of which needs a whole node of the cluster's two."""

    def __init__(self, cluster, gate, name):
        module, options = SCRIPTS[name]
        need(importlib.util.find_spec(module), module)
        script = f"{name}_train.py"
        self._cluster, self._gate, self._script = cluster, gate, script
        self._env = {"OPTIONS": json.dumps(options), "GATE": str(gate)}
        # If an earlier test's node were not back yet, the job would start with one worker.
        until(lambda: [node.free.gpus for node in cluster.client.list_nodes()] == [4, 4], 120)
        self.job = cluster.submit(
            f"python {script}",
            files_of(script),
            launcher="torch",
            workers=2,
            min_workers=1,
            elastic={"grow_after": "1s"},
            ranks_per_worker=1,
            resources={"gpus": 4},
            env=self._env,
            checkpoint={},
        )

    def steps(self, **filters):
        return said(self._cluster.lines(self.job, rank=0, **filters), "step")

    def until_steps_on(self, workers, attempt):
        def has_stepped(status):
            """The master must know of the step too, or it takes the script for a plain command."""
            steps = len(status["attempts"]) >= attempt and self.steps(attempt=attempt)
            return steps and status["progress"] and status["progress"]["step"] >= steps[0]

        assert self._cluster.until(self.job, has_stepped, 300)["workers"] == workers

    def assert_shrinks_and_grows(self):
        """A more urgent job takes one of its nodes for a while."""
        self.until_steps_on(2, attempt=1)
        urgent_gate = self._gate.with_name("urgent")
        urgent = self._cluster.gated(urgent_gate, priority=1, resources={"gpus": 4})
        self.until_steps_on(1, attempt=2)
        self._cluster.until_printed(urgent, "up")
        urgent_gate.touch()
        self.until_steps_on(2, attempt=3)
        assert self.finish() == ["RESIZED", "RESIZED", "COMPLETED"]
        assert self.steps() == list(range(1, STEPS + 1))

    def finish(self):
        """Checks the final weights, and returns the reason for which each attempt ended."""
        self._gate.touch()
        fixed = self._run_fixed()
        attempts = self._cluster.succeeds(self.job)["attempts"]
        assert_same_weights(self._cluster.lines(self.job, rank=0), fixed)
        return [each["end_reason"] for each in attempts]

    def _run_fixed(self):
        """Rank 0's lines from two ranks outside yarn-gpu."""
        port, holder = reserve_port()
        env = {**ENV, **self._env, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        env |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "LOCAL_RANK": "0"}
        env |= {
            "TORCHELASTIC_RUN_ID": "job",
            "PL_TRAINER_NUM_NODES": "2",
            "PL_TRAINER_DEVICES": "1",
        }

        def run(rank):
            own = {**env, "RANK": str(rank), "GROUP_RANK": str(rank)}
            command, folder = [sys.executable, PROGRAMS / self._script], self._gate.parent
            return subprocess.check_output(command, cwd=folder, env=own, text=True, timeout=400)

        with holder, ThreadPoolExecutor(2) as threads:
            first, _ = threads.map(run, range(2))
        return first.splitlines()
