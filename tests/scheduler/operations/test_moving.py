"""Backups of PostgreSQL, and moves between the two databases."""

import contextlib
import gzip
import json
import shutil
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from harness import GATED, LocalCluster
from past import long_past, past_job, record
from people import with_token
from state_stores import active_store, config_for, let_lease_run_out

from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.core.model.jobs import State
from yarn_gpu_scheduler.operations.backup import back_up
from yarn_gpu_scheduler.operations.restore import restore
from yarn_gpu_scheduler.operations.stored_state import confirm, replace_operator_token
from yarn_gpu_scheduler.state.database.errors import NotActiveError
from yarn_gpu_scheduler.state.database.schema import TABLES
from yarn_gpu_scheduler.state.host import Host
from yarn_gpu_scheduler.state.lease import SchedulerInfo
from yarn_gpu_scheduler.state.restore_note import read_unconfirmed
from yarn_gpu_scheduler.state.store import open_store
from yarn_gpu_scheduler.state.tokens import Tokens

pytestmark = pytest.mark.slow
FILES = ("identity.json", "tokens.json", "secrets/21-bcdfg", "snapshots/abc")
MARKS = ("uploads/user1/abc", "environments/environments-user1/abc.used")


def fill(config):
    with active_store(config) as store:
        record(store.journal, [*long_past(20), past_job(21, state=State.SUSPENDED)], events=2)
        store.journal.save_drain("nœud", "A \0 and a \1.")
        Tokens(store.files).create("user1", 600, "", "admin")
        for name in FILES[2:]:
            store.files.write(name, name.encode())
        for name in MARKS:
            store.files.touch(name)


def contents(config):
    with active_store(config) as store:
        journal, files = store.journal, store.files
        tables = set(TABLES) - {"lease", "files", "contents", "tasks", "history"}
        return (
            {table: sorted(store.database.rows(f"SELECT * FROM {table}")) for table in tables},
            store.database.rows("SELECT job, time, event FROM history ORDER BY rowid"),
            [journal.task(job.id) for job in journal.newest((), limit=99)],
            [files.read(name) for name in (*FILES, "restore-unconfirmed")],
            [bool(files.entry(name)) for name in MARKS],
        )


def test_a_move_there_and_back_changes_nothing_and_needs_no_confirming(in_postgres, tmp_path):
    embedded, shared = (config_for(tmp_path / "state", keys) for keys in ({}, in_postgres))
    fill(embedded)
    before = contents(embedded)
    for number, (old, new) in enumerate(
        [(embedded, shared), (shared, embedded), (embedded, shared)]
    ):
        back_up(old, backup := tmp_path / f"backup-{number}", move=True)
        with pytest.raises(YarnGpuError, match="given up by `yarn-gpu backup --move`"):
            contents(old)
        assert not restore(new, backup).needs_confirming
        assert contents(new) == before
        with pytest.raises(YarnGpuError):
            contents(old)
        assert urlsplit(shared.state_url).password.encode() not in gzip.decompress(
            backup.read_bytes()
        )
    # A scheduler has run since, so the same file no longer proves that nothing was lost.
    assert restore(shared, backup).needs_confirming


def test_a_backup_of_a_running_scheduler_restores_into_either_database(
    state_keys, in_postgres, tmp_path
):
    fill(old := config_for(tmp_path / "old", in_postgres))
    with active_store(old) as store:
        back_up(old, tmp_path / "backup")
        identity, epoch = store.identity(), store.lease.epoch
        store.database.unguarded("DROP SCHEMA yarn_gpu CASCADE")
        store.lease.epoch = 0
    new = config_for(tmp_path / "new", state_keys)
    assert restore(new, tmp_path / "backup")[1:] == (1, None, True)
    with active_store(new) as store:
        assert store.lease.epoch > epoch
        assert store.journal.job("21").status.restored
        assert store.files.read("secrets/21-bcdfg") == b"secrets/21-bcdfg"
        assert store.identity().secret == identity.secret
        assert store.identity().client_token != identity.client_token
        assert read_unconfirmed(store.files)
        assert [confirm(new), confirm(new)] == [True, False]
        assert not read_unconfirmed(store.files)


def test_a_restore_keeps_what_it_replaces_and_revives_no_revoked_token(in_postgres, tmp_path):
    fill(config := config_for(tmp_path / "state", in_postgres))
    back_up(config, tmp_path / "backup")
    with active_store(config) as store:
        record(store.journal, [past_job(22)])
        (tokens := Tokens(store.files)).revoke(*tokens)
    replaced = restore(config, tmp_path / "backup").replaced
    with active_store(config) as store:
        assert store.journal.last_number() == 21
        assert [token.state for token in Tokens(store.files)] == ["REVOKED"]
    restore(other := config_for(tmp_path / "other", {}), replaced / "database.tar.gz")
    with active_store(other) as store:
        assert store.journal.last_number() == 22


def test_the_right_backup_after_a_wrong_one_brings_its_tokens_and_revocations(state_keys, tmp_path):
    def states(backup):
        restore(new, tmp_path / backup)
        with active_store(new) as store:
            return {token.user: token.state for token in Tokens(store.files)}

    old, new = config_for(tmp_path / "old", {}), config_for(tmp_path / "new", state_keys)
    with active_store(old) as store:
        tokens = Tokens(store.files)
        leaked, _ = tokens.create("user1", 600, "", "admin")
        tokens.create("user2", 600, "", "admin")
        back_up(old, tmp_path / "first")
        tokens.revoke(leaked)
        back_up(old, tmp_path / "second")
        tokens.create("user3", 600, "", "admin")
        back_up(old, tmp_path / "third")
    assert states("first") == {"user1": "ACTIVE", "user2": "ACTIVE"}
    assert states("second") == {"user1": "REVOKED", "user2": "ACTIVE"}
    with active_store(new) as store:
        (tokens := Tokens(store.files)).revoke(list(tokens)[1])
    assert states("third") == {"user1": "REVOKED", "user2": "REVOKED", "user3": "ACTIVE"}


def test_the_operators_token_is_replaced_in_either_database(state_keys, tmp_path):
    config = config_for(tmp_path / "state", state_keys)
    with pytest.raises(YarnGpuError, match="holds no scheduler's state"):
        replace_operator_token(config)
    with active_store(config) as store:
        before = store.identity()
        replace_operator_token(config)
        assert not store.identity().is_client(before.client_token)
        assert store.identity().secret == before.secret


def test_a_folder_that_was_left_behind_revives_no_revoked_token(in_postgres, tmp_path):
    fill(old := config_for(tmp_path / "old", {}))
    back_up(old, tmp_path / "there")
    restore(new := config_for(tmp_path / "new", in_postgres), tmp_path / "there")
    with active_store(new) as store:
        (tokens := Tokens(store.files)).revoke(*tokens)
    back_up(new, tmp_path / "back")
    restore(old, tmp_path / "back")
    with active_store(old) as store:
        assert [token.state for token in Tokens(store.files)] == ["REVOKED"]


def test_a_database_that_is_in_use_or_has_other_state_is_left_alone(in_postgres, tmp_path):
    def refuses(said):
        with pytest.raises(YarnGpuError, match=said):
            restore(config_for(tmp_path / "third", in_postgres), tmp_path / "backup")

    fill(other := config_for(tmp_path / "other", {}))
    back_up(other, tmp_path / "backup")
    fill(config := config_for(tmp_path / "state", in_postgres))
    before = contents(config)
    with active_store(config):
        refuses("in use by first")
        with pytest.raises(YarnGpuError, match="in use by first"):
            back_up(config_for(tmp_path / "third", in_postgres), tmp_path / "move", move=True)
    with open_store(config, Host()) as standby:
        standby.lease.announce(member := SchedulerInfo("standby", "standby:7390"))
        refuses("in use by standby")
        standby.lease.withdraw(member)
    refuses("state of another scheduler")
    assert contents(config) == before
    assert not (tmp_path / "move").exists()


def test_a_move_proves_nothing_once_its_folder_has_served_the_new_database(in_postgres, tmp_path):
    fill(old := config_for(tmp_path / "old", {}))
    back_up(old, tmp_path / "move", move=True)
    restore(config_for(tmp_path / "new", in_postgres), tmp_path / "move")
    with active_store(joined := config_for(old.state_dir, in_postgres)) as store:
        record(store.journal, [past_job(22)])
        store.database.unguarded("DROP SCHEMA yarn_gpu CASCADE")
        store.lease.epoch = 0
    assert restore(joined, tmp_path / "move").needs_confirming


@pytest.mark.parametrize("move", [False, True])
def test_a_scheduler_whose_clock_stood_still_commits_nothing_after_a_restore_or_a_move(
    in_postgres, tmp_path, move
):
    """A virtual machine that was paused wakes with no sign that its lease has run out."""
    other = config_for(tmp_path / "other", in_postgres)
    with active_store(config_for(tmp_path / "paused", in_postgres)) as store:
        let_lease_run_out(store.database)
        back_up(other, tmp_path / "backup", move=move)
        if not move:
            restore(other, tmp_path / "backup")
        with pytest.raises(NotActiveError):
            store.journal.save_drain("node", "This would be acknowledged, and lost.")


def test_jobs_run_on_through_a_move_to_postgres_and_back(in_postgres, tmp_path, gate):
    def move(name, keys):
        cluster.scheduler.terminate()
        cluster.scheduler.wait()
        cluster.run("backup", "--move", "--config", path, tmp_path / name)
        path.write_text(json.dumps({**settings, **keys}))
        assert "lost nothing" in cluster.run("restore", "--config", path, tmp_path / name).stdout
        cluster.start()

    local, job_root = {"nodes": 1, "gpus": 1}, str(tmp_path / "jobs")
    with LocalCluster(tmp_path / "home", local=local, job_root=job_root) as cluster:
        path, needs = cluster.home / "scheduler.yaml", {"resources": {"gpus": 1}}
        settings, cluster.env["KEY"] = json.loads(path.read_text()), "the-secret"
        running = cluster.submit(GATED, env={"GATE": str(gate)}, **needs)
        cluster.until(running, lambda job: job["state"] == "RUNNING")
        move("there", {**in_postgres, "state_lease": "1m"})
        command, files = 'test "$KEY" = the-secret && cat data', {"data": "its snapshot"}
        waiting = cluster.submit(command, files, secrets=["KEY"], **needs)
        with contextlib.closing(with_token(cluster, "user1")) as user:
            shutil.rmtree(Path(cluster.state_dir, "snapshots"))
            move("back", {})
            assert not list(user.client.list_jobs())
        gate.touch()
        assert len(cluster.succeeds(running)["attempts"]) == 1
        cluster.succeeds(waiting)
        assert cluster.lines(waiting) == ["its snapshot"]
