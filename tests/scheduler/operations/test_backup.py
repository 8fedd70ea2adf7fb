import contextlib
import io
import json
import sqlite3
import tarfile
import threading
from pathlib import Path

import pytest
from past import long_past, past_job, record

from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.core.model.jobs import State
from yarn_gpu_scheduler.operations.backup import back_up
from yarn_gpu_scheduler.operations.restore import restore
from yarn_gpu_scheduler.state.identity import Identity
from yarn_gpu_scheduler.state.journal import Journal
from yarn_gpu_scheduler.state.store import check_state


def at(state_dir):
    return Config(state_dir=str(state_dir), backend="local")


@pytest.fixture
def state(tmp_path):
    folder = tmp_path / "état 100% #1?"
    (folder / "secrets").mkdir(parents=True)
    with contextlib.closing(Journal(folder / "journal.db")) as journal:
        record(journal, [*long_past(50), past_job(51, state=State.SUSPENDED)])
    for name in ("tokens.json", "secrets/51-bcdfg", "secrets/7-bcdfg"):
        (folder / name).write_text(name)
    Identity.load(folder / "identity.json")
    return folder


@pytest.fixture
def backup(state, tmp_path):
    back_up(at(state), tmp_path / "backup")
    return tmp_path / "backup"


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != "lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def test_a_new_host_gets_all_that_it_needs_closed_to_others(backup, tmp_path):
    assert restore(at(tmp_path / "new"), backup)[1:] == (1, None, True)
    assert set(files_in(tmp_path / "new")) == {
        "journal.db", "identity.json", "tokens.json", "secrets/51-bcdfg", "restore-unconfirmed"
    }  # fmt: skip
    assert not [p for p in (backup, *(tmp_path / "new").rglob("*")) if p.stat().st_mode & 0o77]


def test_a_backup_is_whole_while_the_journal_is_being_written(state, tmp_path):
    def write():
        with contextlib.closing(Journal(state / "journal.db")) as journal:
            while not done.is_set():
                first = journal.last_number() + 1
                record(journal, [past_job(first), past_job(first + 1)])
                writing.set()

    writing, done = threading.Event(), threading.Event()
    (writer := threading.Thread(target=write)).start()
    try:
        assert writing.wait(60)
        back_up(at(state), tmp_path / "backup")
    finally:
        done.set()
        writer.join()
    restore(at(tmp_path / "new"), tmp_path / "backup")
    with contextlib.closing(Journal(tmp_path / "new/journal.db")) as journal:
        last = journal.last_number()
        assert (last > 51, last % 2, len(journal.finished(10**6))) == (True, 1, last - 1)


def test_a_restore_keeps_what_it_replaces_and_revives_no_revoked_token(state, backup):
    (state / "journal.db").write_bytes(b"damaged")
    (state / "tokens.json").write_text("revoked since")
    identity = Identity.load(state / "identity.json")
    identity.operator_token_number += 1
    identity.save(state / "identity.json")
    assert (restore(at(state), backup).replaced / "journal.db").read_bytes() == b"damaged"
    assert (state / "tokens.json").read_text() == "revoked since"
    assert Identity.load(state / "identity.json") == identity


def test_a_backup_replaces_no_file_and_copies_no_damage(state, backup, tmp_path):
    with pytest.raises(YarnGpuError, match="replaces nothing"):
        back_up(at(state), backup)
    with contextlib.closing(sqlite3.connect(state / "journal.db")) as db:
        (page,) = db.execute("SELECT rootpage FROM sqlite_master WHERE name = 'history'").fetchone()
    with (state / "journal.db").open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(bytes(4096))
    with pytest.raises(YarnGpuError, match="is damaged"):
        back_up(at(state), tmp_path / "second")
    assert set(tmp_path.iterdir()) == {state, backup}


def archive(members):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as tar:
        for name, fields in members.items():
            data, entry = json.dumps(fields).encode(), tarfile.TarInfo(name)
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda data: b"", "is damaged"),
        (lambda data: b"some text", "is damaged"),
        (lambda data: data[: len(data) // 2], "is damaged"),
        (lambda data: data[:-8] + bytes(4) + data[-4:], "CRC"),
        (lambda _: archive({"backup.json": {"format": 3}}), "newer yarn-gpu"),
        (lambda _: archive({"backup.json": {"format": 1}}), "lacks the journal"),
        (lambda _: archive({"backup.json": {"format": 1}, "../tokens.json": 1}), "it holds"),
    ],
)
def test_a_bad_backup_changes_nothing(state, backup, spoil, said):
    backup.write_bytes(spoil(backup.read_bytes()))
    before = files_in(state)
    with pytest.raises(YarnGpuError, match=said):
        restore(at(state), backup)
    assert files_in(state) == before


@pytest.mark.parametrize("renames", range(4))
def test_no_scheduler_starts_on_half_a_restore(state, backup, monkeypatch, renames):
    def rename(path, target, left=iter(range(renames)), real=Path.rename):  # noqa: B008
        if next(left, None) is None:
            raise KeyboardInterrupt
        return real(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", rename)
        with pytest.raises(KeyboardInterrupt):
            restore(at(state), backup)
    with pytest.raises(YarnGpuError, match="cut short"):
        check_state(state)
    assert restore(at(state), backup).unfinished_jobs == 1
    check_state(state)
    assert (state / "secrets/51-bcdfg").exists()


@pytest.mark.parametrize("lose", [Path.unlink, lambda path: path.write_bytes(b"")])
def test_a_lost_journal_is_not_taken_for_a_fresh_start(state, lose):
    lose(state / "journal.db")
    with pytest.raises(YarnGpuError, match=r"it is (missing|empty).*yarn-gpu restore"):
        check_state(state)
