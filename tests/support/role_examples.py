"""Runs the examples that have roles as a user would, and checks what they give and leave."""

import json
import os
from pathlib import Path

import pytest
from harness import ROOT, need, until

ENVIRONMENTS = {"parameter-server": "tensorflow", "ray": "clusters", "dask": "clusters"}


def submit(cluster, name, *flags):
    programs = ROOT / ".venv" / ENVIRONMENTS[name] / "bin"
    need(programs.exists(), f"{name}, from scripts/setup all")
    path = f"env.PATH={programs}:{os.environ['PATH']}"
    done = cluster.run("submit", ROOT / "examples" / name / "job.yaml", "--set", path, *flags)
    return done.stdout.strip()


def log_of_success(cluster, job):
    waited = cluster.run("wait", job, code=None)
    log = cluster.run("logs", job).stdout
    assert waited.returncode == 0, waited.stdout + waited.stderr + log
    return log


def check_result(cluster, name, job, folder):
    log = log_of_success(cluster, job)
    (output,) = Path(cluster.run("outputs", job, "--download", folder).stdout.strip()).iterdir()
    result = json.loads(output.read_text())
    if name == "ray":
        assert "] 2 workers counted 664579 primes" in log
        assert (len(result), result[0], sum(result)) == (40, 22_044, 664_579)
    else:
        assert "] 2 workers fitted the weights" in log
        assert result == pytest.approx([2, -3, 0.5, 1], abs=0.01)
    assert name != "parameter-server" or "on /job:ps/" in log


def run_together(cluster, seal, names, folder):
    before = seal.temporary_files(), seal.processes()
    jobs = [submit(cluster, name) for name in names]
    for name, job in zip(names, jobs, strict=True):
        check_result(cluster, name, job, folder)

    def left():
        return seal.temporary_files() - before[0], seal.processes() - before[1]

    until(lambda: not any(left()), 120, left)
    assert seal.packets_sent() == 0
