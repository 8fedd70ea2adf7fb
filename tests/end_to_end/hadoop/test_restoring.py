"""Restoring and pruning, where applications are YARN's and job folders are on HDFS."""

import asyncio
import contextlib
import shutil
import time
from unittest import mock

import pytest
from harness import until
from past import DAY, engine_on
from sandbox_harness import Sandbox

from yarn_gpu.protocol.plain import to_plain
from yarn_gpu_scheduler.config.file import Retention
from yarn_gpu_scheduler.files.stores import Stores
from yarn_gpu_scheduler.operations import pruning
from yarn_gpu_scheduler.state.clock import Clock
from yarn_gpu_scheduler.state.journal import Journal

pytestmark = [pytest.mark.hadoop, pytest.mark.extended]


def test_a_lost_state_folder_is_restored_and_old_jobs_are_pruned(tmp_path):
    """At the backup `steady` and `ends` run and `moves` waits. Then `moves` takes `ends`' place."""
    with Sandbox.started() as yarn:
        config, backup = ("--config", yarn.layout.root / "scheduler.yaml"), tmp_path / "backup"
        steady, ends, moves = jobs = [
            yarn.gated(tmp_path / name, resources={"gpus": 4}) for name in ("s", "e", "m")
        ]
        for job in (steady, ends):
            yarn.until_printed(job, "up ")
        yarn.run("backup", *config, backup)
        (tmp_path / "e").touch()
        yarn.until_printed(moves, "up ")
        yarn.kill("scheduler")
        shutil.rmtree(yarn.state_dir)
        yarn.run("restore", *config, backup, env=yarn.hadoop_env)
        yarn.start("scheduler")
        yarn.follow_new_token()
        yarn.run("restore", *config, "--confirm")

        yarn.succeeds(ends)
        late = yarn.submit("true", resources={"gpus": 4})
        states = ["DEGRADED", "READY"]
        until(
            lambda: sorted(to_plain(node)["state"] for node in yarn.client.list_nodes()) == states
        )
        assert yarn.status(late)["state"] == "PENDING"
        assert yarn.status(steady)["state"] == "RUNNING"
        (tmp_path / "s").touch()
        (tmp_path / "m").touch()
        yarn.succeeds(late)
        for job in jobs:
            assert len(yarn.succeeds(job)["attempts"]) == len(yarn.lines(job)) == 1

        yarn.kill("scheduler")
        assert all(job in yarn.hdfs("-ls", "/yarn-gpu") for job in jobs)
        with (
            contextlib.closing(Journal(yarn.state_dir / "journal.db")) as journal,
            mock.patch.dict("os.environ", yarn.hadoop_env),
            mock.patch.object(Clock, "surely_ago_s", return_value=time.time() + DAY),
        ):
            asyncio.run(
                pruning.Pruning(
                    Retention(jobs_s=DAY), engine_on(journal), journal, Stores(), dict
                ).prune()
            )
        listing = yarn.hdfs("-ls", "/yarn-gpu")
        assert ("runtimes" in listing, [job for job in jobs if job in listing]) == (True, [])
