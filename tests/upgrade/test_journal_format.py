import contextlib
import json
import sqlite3
import subprocess
from pathlib import Path

import pytest
from harness import Cluster
from upgrade.every_field import JOB

from yarn_gpu_scheduler.core.model.messages import smaller_gang
from yarn_gpu_scheduler.state.database.schema import FORMAT
from yarn_gpu_scheduler.state.journal import Journal
from yarn_gpu_scheduler.state.journal_records import decode_job, encode_job

RECORD = Path(__file__).with_name("format_3_job.json")

# Run by the release. It stores the record in a new state folder, and prints the fields that have
# their default.
STORE = """
import dataclasses, pathlib, sys
import msgspec
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu_scheduler.core.jobs import Job
from yarn_gpu_scheduler.identity import Identity
from yarn_gpu_scheduler.journal import Journal

def print_defaults(value):
    if isinstance(value, list | tuple):
        for item in value:
            print_defaults(item)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            item = getattr(value, field.name)
            if item == field.default or item in ([], {}):
                print(type(value).__name__, field.name)
            print_defaults(item)

record, state = map(pathlib.Path, sys.argv[1:])
job = msgspec.json.decode(record.read_bytes(), type=Job)
print_defaults(job)
journal = Journal(state / "journal.db")
with journal.transaction():
    journal.add(job, Task(job_id=job.id, spec={"name": "résnet", "queue": "night"}), "once")
    journal.save(job, "AllocationEnded", 1.0)
    journal.save_drain("n4", "Its fan is broken.")
journal.close()
Identity.load(state / "identity.json")
"""


@pytest.fixture
def path(release, tmp_path):
    """A journal that the release has written."""
    command = [release / "python", "-P", "-c", STORE, RECORD, tmp_path]
    assert subprocess.check_output(command, text=True) == "", "these fields have their default"
    return tmp_path / "journal.db"


def rows(path, query):
    with contextlib.closing(sqlite3.connect(path)) as db:
        return db.execute(query).fetchall()


def test_every_field_of_a_format_3_record_keeps_its_value():
    assert decode_job(RECORD.read_bytes(), RECORD) == JOB


def test_a_migrated_record_survives_being_written_again():
    assert decode_job(encode_job(JOB), RECORD) == JOB


def test_the_committed_record_is_what_the_release_writes(path):
    [(stored,)] = rows(path, "SELECT record FROM jobs")
    assert json.loads(stored) == json.loads(RECORD.read_bytes())


def test_a_journal_of_the_release_is_upgraded_whole(path):
    def contents():
        tables = ("tasks", "history", "usage", "drains")
        return [rows(path, f"SELECT * FROM {table}") for table in tables]

    before = contents()
    assert all(before)
    assert rows(path, "PRAGMA user_version") == [(3,)]
    with contextlib.closing(Journal(path)) as journal:
        assert journal.named("user1", "résnet") == JOB
        assert journal.requested("user1", "once") == JOB
        assert journal.newest((), limit=9, queue="night") == [JOB]
        assert journal.sweep_jobs("sweep-42-kxmfq") == [JOB.id]
    assert rows(path, "PRAGMA user_version") == [(FORMAT,)]
    assert contents() == before


def test_an_upgraded_journal_has_the_tables_and_indexes_of_a_new_one(path):
    def layout(path):
        Journal(path).close()
        queries = (
            "SELECT m.name, c.* FROM sqlite_master m, pragma_table_info(m.name) c",
            "SELECT m.name, c.* FROM sqlite_master m, pragma_index_xinfo(m.name) c",
            "SELECT name, rtrim(sql, char(10, 32)) FROM sqlite_master WHERE type = 'index'",
        )
        return [set(rows(path, query)) for query in queries]

    assert layout(path) == layout(path.with_name("new.db"))


def test_the_release_refuses_an_upgraded_journal_and_restores_an_earlier_backup(path, release):
    old, config = Cluster(path.parent, release / "yarn-gpu"), path.with_name("scheduler.yaml")
    config.write_text("{state_dir: ., backend: local}")
    # Today's command makes it, and must not upgrade what it copies.
    Cluster(path.parent).run("backup", "--config", config, path.with_name("backup"))
    Journal(path).close()
    refused = old.run("serve", "--config", config, code=1)
    assert f"has format {FORMAT}, from a newer yarn-gpu" in refused.stderr
    old.run("restore", "--config", config, path.with_name("backup"))
    assert rows(path, "SELECT id, user_version FROM jobs, pragma_user_version") == [(JOB.id, 3)]


def migrated(**changes):
    return decode_job(json.dumps(json.loads(RECORD.read_bytes()) | changes).encode(), RECORD)


def test_a_smaller_gang_that_has_run_keeps_its_size_and_its_warning():
    warning = smaller_gang(2, 4)
    job = migrated(workers=2, asked_workers=None, min_workers=None, warnings=[warning])
    assert (list(job.worker_counts), job.status.warnings) == ([2], (warning,))


def test_a_smaller_gang_that_is_starting_may_still_get_its_full_size():
    narrowed = smaller_gang(4, 8)
    warnings = [narrowed, smaller_gang(2, 4)]
    job = migrated(workers=2, asked_workers=4, min_workers=1, warnings=warnings)
    assert (list(job.worker_counts), job.status.warnings) == ([1, 2, 3, 4], (narrowed,))


@pytest.mark.parametrize(
    ("nodes", "end_s", "gpus"),
    [(["", ""], 9.0, 6), (["n1", "n2"], 1.0, 6), (["n1", "n2"], 9.0, 0)],
    ids=["stand-in from the job folder", "stand-in from a master", "ran without GPUs"],
)
def test_only_a_stand_in_attempt_is_taken_to_have_had_the_jobs_gpus(nodes, end_s, gpus):
    attempt = json.loads(RECORD.read_bytes())["attempts"][0]
    attempt |= {"nodes": nodes, "gpus": [[], []], "start_s": 1.0, "end_s": end_s}
    assert migrated(size=[3, 1, 1024], attempts=[attempt]).attempts[0].gpu_count == gpus


def test_a_record_that_the_release_took_over_from_an_earlier_format_opens():
    record = {"id": "1-a", "number": 1, "owner": "u", "workers": 2, "size": [1, 1, 1024]}
    record |= {"submit_s": 0, "allocations": [], "attempts": []}
    assert decode_job(json.dumps(record).encode(), RECORD).request.gpus == 2
