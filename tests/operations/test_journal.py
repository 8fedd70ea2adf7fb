import contextlib
import sqlite3
import tarfile

import pytest
from past import long_past, past_job, record

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.spec import JobSpec
from yarn_gpu_scheduler.core.jobs import State
from yarn_gpu_scheduler.identity import Identity
from yarn_gpu_scheduler.journal import Journal
from yarn_gpu_scheduler.operations.backup import back_up

TO_SECOND_FORMAT = """
DROP INDEX jobs_by_own_name; DROP INDEX jobs_by_name; DROP INDEX jobs_by_queue;
DROP INDEX jobs_by_sweep; ALTER TABLE jobs DROP COLUMN name; ALTER TABLE jobs DROP COLUMN queue;
ALTER TABLE jobs DROP COLUMN sweep; PRAGMA user_version = 2;
UPDATE jobs SET record = CAST(json_remove(CAST(record AS TEXT), '$.sweep', '$.after', '$.gated')
    AS BLOB);
"""


@pytest.fixture
def path(tmp_path):
    with contextlib.closing(Journal(tmp_path / "journal.db")) as journal:
        record(journal, [*long_past(200), past_job(201, state=State.SUSPENDED)])
    return tmp_path / "journal.db"


def alter(path, script):
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def test_lists_are_newest_first_across_states_and_by_owner(path):
    def numbers(states, **keys):
        return [job.number for job in journal.newest(states, **{"before": 999, "limit": 3, **keys})]

    with contextlib.closing(Journal(path)) as journal:
        assert numbers(()) == [201, 200, 199]
        assert numbers(["FAILED", "SUSPENDED"]) == [201, 200, 195]
        assert numbers((), owner="user1") == [201, 151, 101]
        assert numbers(["SUCCEEDED"], owner="user1", before=101) == [51, 1]


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda path: path.write_bytes(b"x" * 100 + path.read_bytes()[100:]), "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:20000]), "is damaged.*yarn-gpu restore"),
        (lambda path: alter(path, "UPDATE jobs SET record = x'7b' WHERE number = 201"), "damaged"),
        (lambda path: alter(path, "PRAGMA user_version = 0"), "tables, but no format"),
        (lambda path: alter(path, "PRAGMA user_version = 99"), "format 99.*Upgrade"),
    ],
)
def test_a_journal_that_cannot_be_read_is_named_and_left_as_it_is(path, damage, said):
    damage(path)
    before = path.read_bytes()
    with pytest.raises(YarnGpuError, match=said), contextlib.closing(Journal(path)) as journal:
        journal.unfinished()
    assert path.read_bytes() == before


def test_the_first_format_is_upgraded_with_its_usage(path):
    def derived():
        with contextlib.closing(sqlite3.connect(path)) as db:
            return [*db.execute("SELECT * FROM usage"), *db.execute("SELECT id, end_s FROM jobs")]

    before = derived()
    alter(
        path,
        TO_SECOND_FORMAT
        + """DROP TABLE usage; DROP TABLE marks; DROP TABLE pruned_folders; DROP TABLE drains;
        DROP INDEX jobs_by_owner; DROP INDEX jobs_by_end; DROP INDEX history_by_job;
        ALTER TABLE jobs DROP COLUMN end_s; PRAGMA user_version = 1""",
    )
    Journal(path).close()
    assert len(before) == 402
    assert derived() == before


def test_a_backup_keeps_the_format_that_it_found(path, tmp_path):
    alter(path, TO_SECOND_FORMAT)
    Identity.load(tmp_path / "identity.json")
    back_up(tmp_path, tmp_path / "backup")
    with tarfile.open(tmp_path / "backup") as tar:
        (tmp_path / "copy").write_bytes(tar.extractfile("journal.db").read())
    with contextlib.closing(sqlite3.connect(tmp_path / "copy")) as db:
        assert db.execute(
            "SELECT * FROM pragma_user_version, (SELECT count(*) FROM jobs)"
        ).fetchone() == (2, 201)


def test_the_second_format_is_upgraded_with_its_names_and_queues(path):
    with contextlib.closing(Journal(path)) as journal:
        spec = JobSpec(command="true", name="résnet", queue="night").to_proto()
        record(journal, [past_job(202), past_job(203), past_job(204, owner="user2")], spec=spec)
        before = journal.unfinished()
    alter(path, TO_SECOND_FORMAT + "UPDATE tasks SET task = x'ff' WHERE job_id = '1-bcdfg'")
    with contextlib.closing(Journal(path)) as journal:
        assert journal.unfinished() == before
        assert journal.named("user1", "résnet").number == 203
        assert journal.named("user1", "job").number == 201
        assert journal.named("user3", "résnet") is None
        for keys in ({"name": "résnet"}, {"queue": "night"}, {"name": "résnet", "queue": "night"}):
            found = journal.newest((), limit=9, owner="user1", **keys)
            assert [job.number for job in found] == [203, 202]
