"""100,000 jobs have finished, and the scheduler works no harder than with a few."""

import contextlib
import sqlite3
import sys

import psutil
import pytest
from harness import LocalCluster
from past import long_past, record
from people import with_token

from yarn_gpu.spec import JobSpec
from yarn_gpu.v1 import job_pb2
from yarn_gpu_scheduler.state.journal import Journal

pytestmark = pytest.mark.slow

# Runs yarn-gpu, and adds a byte to a file for every 100 instructions that SQLite executes.
COUNTING = """
import runpy, sqlite3, sys
tally, connect = open(sys.argv[1], "ab", buffering=0), sqlite3.connect
def counted(*args, **keys):
    db = connect(*args, **keys)
    db.set_progress_handler(lambda: tally.write(b".") and 0, 100)
    return db
sqlite3.connect, sys.argv = counted, sys.argv[2:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
# Far quicker than writing each job. Their records are empty, so reading one would be an error.
COPIES = """
PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -100000;
BEGIN;
CREATE TEMP TABLE new AS WITH RECURSIVE counting(n) AS (
    SELECT -98000 UNION ALL SELECT n + 1 FROM counting WHERE n < -1
) SELECT n FROM counting;
INSERT INTO jobs SELECT n, n, owner, n, state, x'', end_s, name, queue, sweep
    FROM new, jobs WHERE number = 1;
INSERT INTO tasks SELECT n, x'' FROM new;
INSERT INTO history SELECT n, time, event, state, reason FROM new, history WHERE job = 1;
INSERT INTO usage SELECT n, 1, owner, queue, gpus, start_s, end_s FROM new, usage WHERE job = 1;
COMMIT;
"""


def test_work_and_memory_do_not_grow_with_finished_jobs(tmp_path):
    def cost():
        before = tally.stat().st_size
        cluster.start()
        job = cluster.client.submit_message(JobSpec(command="true").to_proto())
        cluster.succeeds(job.id)
        assert cluster.status("1")["state"] == "SUCCEEDED"
        ended = [job_pb2.JOB_STATE_SUCCEEDED, job_pb2.JOB_STATE_FAILED]
        for client in (cluster.client, user.client):
            for states in ([], ended):
                assert next(client.list_jobs(states, page_size=20))
            assert not list(client.list_jobs([job_pb2.JOB_STATE_CANCELLED]))
            assert next(client.list_jobs(name="job", queue="default", page_size=20))
            for keys in ({"name": "none"}, {"queue": "none"}):
                assert not list(client.list_jobs(**keys))
        assert user.client.get_job("job").id == user.client.get_job("last").id == "1951-bcdfg"
        cluster.run("usage", "--since", "7d")
        memory = psutil.Process(cluster.scheduler.pid).memory_info().rss
        cluster.kill()
        return 100 * (tally.stat().st_size - before), memory

    tally = tmp_path / "tally"
    wrapper = (sys.executable, "-c", COUNTING, tally)
    with LocalCluster(tmp_path / "home", wrapper=wrapper, retention={"jobs": "400d"}) as cluster:
        user, path = with_token(cluster, "user1"), cluster.state_dir / "journal.db"
        cluster.kill()
        with contextlib.closing(Journal(path)) as journal:
            record(journal, long_past(2000))
        few = cost()
        with contextlib.closing(sqlite3.connect(path)) as db:
            db.executescript(COPIES)
            assert db.execute("SELECT count(*) FROM jobs").fetchone() == (100_001,)
        many = cost()
        user.close()
        # The cluster's own clean-up would list every job.
        path.unlink()
        Journal(path).close()
    # One pass over any table or index would take at least an instruction for each row.
    assert few[0] > 10_000
    assert many[0] - few[0] < 50_000
    assert many[1] < 1.1 * few[1]
