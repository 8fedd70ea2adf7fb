import contextlib
import re
import sqlite3
import tarfile

import pytest
from harness import Cluster
from past import long_past, past_job, record

from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.core.model.jobs import State
from yarn_gpu_scheduler.operations.backup import back_up
from yarn_gpu_scheduler.state.database.schema import FORMAT
from yarn_gpu_scheduler.state.identity import Identity
from yarn_gpu_scheduler.state.journal import Journal


@pytest.fixture
def path(tmp_path):
    with contextlib.closing(Journal(tmp_path / "journal.db")) as journal:
        record(journal, [*long_past(200), past_job(201, state=State.SUSPENDED)])
    return tmp_path / "journal.db"


def alter(path, script):
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def contents(path):
    """All but the epoch, which each start raises."""
    with contextlib.closing(sqlite3.connect(path)) as db:
        lines = [line for line in db.iterdump() if not line.startswith('INSERT INTO "lease"')]
        return lines, db.execute("PRAGMA user_version").fetchone()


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
        (lambda path: alter(path, "PRAGMA user_version = 2"), "format 2.*Start yarn-gpu 0.1.0"),
        (lambda path: alter(path, "PRAGMA user_version = 99"), "format 99.*Upgrade"),
    ],
)
def test_a_journal_that_cannot_be_read_is_named_and_left_as_it_is(path, damage, said):
    damage(path)
    before = path.read_bytes()
    with pytest.raises(YarnGpuError, match=said), contextlib.closing(Journal(path)) as journal:
        journal.unfinished()
    assert path.read_bytes() == before


def change_record(path, number, expression):
    """`expression` is SQL, in which `text` is the record."""
    new = expression.replace("text", "CAST(record AS TEXT)")
    alter(path, f"UPDATE jobs SET record = CAST({new} AS BLOB) WHERE number = {number}")


@pytest.mark.parametrize(
    "field", ["colour", "allocations[0].outcome.colour", "attempts[0].gpus[0][1].colour"]
)
@pytest.mark.parametrize("value", ["'red'", "NULL"])
def test_a_record_with_an_unknown_field_is_refused(path, field, value):
    change_record(path, 7, f"json_set(text, '$.{field}', {value})")
    with contextlib.closing(Journal(path)) as journal:
        said = rf"job 7-bcdfg .* does not know: {re.escape(field)}\. .* Run the yarn-gpu that wrote"
        with pytest.raises(YarnGpuError, match=said) as caught:
            journal.job("7")
        assert caught.value.reason == "JOURNAL_UNKNOWN_FIELD"
        assert journal.job("8").number == 8


@pytest.mark.parametrize("number", [200, 201])
@pytest.mark.parametrize("journal_format", [3, FORMAT])
def test_no_scheduler_starts_on_a_renamed_field_or_changes_its_journal(
    path, number, journal_format
):
    change_record(path, number, """replace(text, '"retries_spent"', '"retries_used"')""")
    alter(path, f"PRAGMA user_version = {journal_format}")
    before = contents(path)
    config = path.with_name("scheduler.yaml")
    config.write_text("{state_dir: ., backend: local}")
    refused = Cluster(path.parent).run("serve", "--config", config, code=1)
    assert f"job {number}-bcdfg has fields that this yarn-gpu does not know: retries_used." in (
        refused.stderr
    )
    assert "Traceback" not in refused.stderr
    assert contents(path) == before


def test_a_record_from_before_a_field_was_added_takes_its_default(path):
    with contextlib.closing(Journal(path)) as journal:
        before = journal.job("7")
    change_record(path, 7, "json_remove(text, '$.gated', '$.attempts[0].save_error')")
    with contextlib.closing(Journal(path)) as journal:
        assert journal.job("7") == before


def test_a_backup_keeps_the_format_that_it_found(path, tmp_path):
    alter(path, "PRAGMA user_version = 3")
    Identity.load(tmp_path / "identity.json")
    back_up(Config(state_dir=str(tmp_path), backend="local"), tmp_path / "backup")
    with tarfile.open(tmp_path / "backup") as tar:
        (tmp_path / "copy").write_bytes(tar.extractfile("journal.db").read())
    with contextlib.closing(sqlite3.connect(tmp_path / "copy")) as db:
        assert db.execute(
            "SELECT * FROM pragma_user_version, (SELECT count(*) FROM jobs)"
        ).fetchone() == (3, 201)
