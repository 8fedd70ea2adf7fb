"""What only a shared database has: a key, a network, and schedulers that share no disk."""

import asyncio
import concurrent.futures
import contextlib
import json
import shutil
import socket
import sys
import threading
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
import pytest
from past import engine_on, past_job, record
from state_stores import active_store, config_for, let_lease_run_out

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu_scheduler.config.loading import load_config
from yarn_gpu_scheduler.core.model.events import DrainChanged
from yarn_gpu_scheduler.core.model.jobs import State
from yarn_gpu_scheduler.engine.group_commit import GroupCommit
from yarn_gpu_scheduler.files.environments import Environments
from yarn_gpu_scheduler.files.stores import Stores
from yarn_gpu_scheduler.operations.backup import back_up
from yarn_gpu_scheduler.operations.restore import restore
from yarn_gpu_scheduler.state.database.errors import DatabaseAwayError
from yarn_gpu_scheduler.state.database.schema import TABLES
from yarn_gpu_scheduler.state.host import Host
from yarn_gpu_scheduler.state.lease import SchedulerInfo
from yarn_gpu_scheduler.state.notices import Content, Notice
from yarn_gpu_scheduler.state.spool import Spool
from yarn_gpu_scheduler.state.store import open_store

pytestmark = pytest.mark.slow
SECOND = SchedulerInfo("second", "second:7390")


@pytest.fixture
def first(in_postgres, tmp_path):
    return config_for(tmp_path / "first", in_postgres)


@pytest.fixture
def second(in_postgres, tmp_path):
    return config_for(tmp_path / "second", in_postgres)


def upload(spool, data):
    async def pieces():
        yield data

    return asyncio.run(spool.add_snapshot(pieces(), "user1", 100, set))


def refusal(config):
    with pytest.raises(YarnGpuError) as caught, open_store(config, Host()):
        pass
    return str(caught.value)


def test_the_next_scheduler_needs_nothing_of_the_first_ones_folder(first, second):
    data, environment = bytes(range(256)) * 20_000, "e" * 64
    with active_store(first) as store:
        identity, spool = store.identity(), Spool(Path(first.state_dir), store.files)
        snapshot_id = upload(spool, data)
        spool.add_secrets("1-a", {"KEY": "value"})
        Path(first.state_dir, "environments/environments-user1", environment).mkdir(parents=True)
        assert Environments(first, Stores(), store.files).get("user1", environment).find()
    shutil.rmtree(first.state_dir)
    with active_store(second) as store:
        spool = Spool(Path(second.state_dir), store.files)
        assert (store.identity(), spool.secrets("1-a")) == (identity, {"KEY": "value"})
        assert spool.has_uploaded("user1", snapshot_id)
        assert spool.snapshot(snapshot_id).read_bytes() == data
        assert Environments(second, Stores(), store.files).get("user1", environment).use()


def test_no_secret_can_be_read_in_the_database(first):
    facts = {"name": "a", "owner": "user1", "state": "FAILED", "message": "", "time": ""}
    content, hook = Content(event="job", **facts), "https://a.test/hidden"
    with active_store(first) as store:
        spool = Spool(Path(first.state_dir), store.files)
        upload(spool, b"hidden")
        spool.add_secrets("1-bcdfg", {"KEY": "hidden"})
        store.journal.add(
            past_job(1, state=State.PENDING), Task(job_id="1-bcdfg", webhook_url=hook), ""
        )
        store.journal.notices.save(
            Notice(id="a", content=content, receiver=hook, made_s=1, allocations=1)
        )
        stored = repr([store.database.rows(f"SELECT * FROM {table}") for table in TABLES])
        for secret in ("hidden", "PRIVATE KEY", store.identity().secret):
            assert secret not in stored
        store.database.write("UPDATE tasks SET task = set_bit(task, 150, 1 - get_bit(task, 150))")
        with pytest.raises(YarnGpuError, match="damaged: an encrypted value has been changed"):
            store.journal.unfinished_tasks()


def test_only_the_right_key_in_a_private_file_opens_the_database(first):
    key = Path(first.state_key_file)
    with active_store(first) as store:
        identity, right = store.identity(), key.read_bytes()
    for content, mode, said in (
        (right, 0o644, "chmod 600"),
        (right, 0o640, "chmod 600"),
        (b"short\n", 0o600, "at least 32"),
        (right[::-1], 0o600, "is not the key of postgresql://"),
    ):
        key.write_bytes(content)
        key.chmod(mode)
        assert said in refusal(first)
    key.write_bytes(b"\xef\xbb\xbf" + right + b"\r\n")
    with active_store(first) as store:
        assert store.identity() == identity
    key.unlink()
    assert "No such file or directory. Copy it from another scheduler" in refusal(first)
    assert not key.exists()


def test_no_error_shows_the_password(in_postgres, tmp_path):
    address, path = urlsplit(in_postgres["state_url"]), tmp_path / "scheduler.yaml"
    user, host = address.username, f"{address.hostname}:{address.port}"
    keys = {"state_dir": "state", "backend": "local", **in_postgres}
    for url, said in (
        (f"postgresql://{user}:hidden@{host}{address.path}", "authentication failed"),
        (f"postgresql://{user}@{host}{address.path}?password=hidden", "authentication failed"),
        (f"postgresql://{user}:hidden%zz@{host}/a", "%25"),
        (f"postgresql://{user}:hidden@{host}/a?colour=red", "names after"),
        (f"postgresql://{user}:a@hidden@{host}/a", "%40"),
        (f"postgresql://{user}:1/hidden@{host}/a", "%2F"),
        (f"postgresql://{user}:hidden/a", "must be postgresql://"),
        (f"mysql://{user}:hidden@{host}/a", "must be postgresql://"),
    ):
        path.write_text(json.dumps({**keys, "state_url": url}))
        with pytest.raises(YarnGpuError, match=said) as caught, active_store(load_config(path)):
            pass
        assert "hidden" not in str(caught.value)


def test_a_missing_library_is_named(first, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    monkeypatch.delitem(sys.modules, "yarn_gpu_scheduler.state.database.postgres", raising=False)
    assert "`postgres` extra" in refusal(first)


def test_no_scheduler_silently_starts_without_the_jobs_that_its_folder_had(first, second):
    with active_store(config_for(first.state_dir, {})):
        pass
    assert "has not been moved to postgresql://" in refusal(first)
    with active_store(second) as store:
        assert "has not been moved" in refusal(first)
    assert "state_url is not set" in refusal(config_for(second.state_dir, {}))
    store.database.unguarded("DROP SCHEMA yarn_gpu CASCADE")
    store.database.close()
    assert "None is in postgresql://" in refusal(second)


def test_a_move_whose_restore_was_forgotten_does_not_start_on_a_standbys_empty_state(
    first, second, tmp_path
):
    with active_store(embedded := config_for(first.state_dir, {})):
        pass
    back_up(embedded, tmp_path / "move", move=True)
    with active_store(second):
        pass
    assert "has not been moved to postgresql://" in refusal(first)
    restore(first, tmp_path / "move")
    with open_store(first, Host()) as moved, open_store(second, Host()) as standby:
        assert standby.identity() == moved.identity()


def test_a_folder_follows_its_database_to_another_address_but_joins_no_other(
    first, second, postgres
):
    def at(config, url):
        return msgspec.structs.replace(config, state_url=url)

    with active_store(first) as store:
        identity = store.identity()
    with active_store(at(second, other_url := postgres.new_database())):
        pass
    assert "Another scheduler's is in postgresql://" in refusal(at(first, other_url))
    with active_store(at(first, first.state_url.replace("127.0.0.1", "localhost"))) as store:
        assert store.identity() == identity


def test_schedulers_that_start_together_agree_on_one_identity(in_postgres, tmp_path):
    def start(name):
        with open_store(config_for(tmp_path / name, in_postgres), Host()) as store:
            return store.identity().id, store.acquire(SchedulerInfo(name, name))

    with concurrent.futures.ThreadPoolExecutor() as pool:
        ids, epochs = zip(*pool.map(start, "abcd"), strict=True)
    assert (len(set(ids)), len(list(filter(None, epochs)))) == (1, 1)


def test_an_older_standby_does_not_take_over_newer_tables(first, second):
    with open_store(second, Host()) as standby:
        with active_store(first) as store:
            store.database.write("UPDATE store SET format = 99")
        with pytest.raises(YarnGpuError, match=r"format 99.*Upgrade"):
            standby.acquire(SECOND)
        assert standby.lease.holder() is None
    assert "format 99" in refusal(first)


def test_a_scheduler_that_is_frozen_in_a_transaction_holds_up_nobody(first, second):
    def frozen():
        with old.journal.transaction():
            old.journal.save_drain("node", "The old one's.")
            assert old.journal.drains()
            old.lease.renew()
            let_lease_run_out(new.database)
            assert new.acquire(SECOND)
            new.journal.save_drain("node", "The new one's.")

    with active_store(first) as old, open_store(second, Host()) as new:
        with pytest.raises(DatabaseAwayError):
            frozen()
        assert new.journal.drains() == {"node": "The new one's."}


def test_commits_wait_for_the_disk_whatever_the_site_has_set(in_postgres, tmp_path):
    url = f"{in_postgres['state_url']}?options=-csynchronous_commit%3Doff"
    with active_store(config_for(tmp_path / "state", {**in_postgres, "state_url": url})) as store:
        assert store.database.rows("SHOW synchronous_commit") == [("on",)]


def test_a_restart_of_the_database_ends_a_term_only_if_the_journal_met_it(first, postgres):
    with active_store(first) as store:
        record(store.journal, [past_job(1)])
        postgres.stop(crash=True)
        with pytest.raises(DatabaseAwayError):
            store.lease.renew()
        postgres.start()
        store.lease.renew()
        record(store.journal, [past_job(2)])
        postgres.stop()
        with pytest.raises(DatabaseAwayError, match="is not available"):
            store.journal.job("1")
        postgres.start()
        with pytest.raises(DatabaseAwayError):
            record(store.journal, [past_job(3)])
        store.lease.release()
        assert store.acquire(SECOND)
        assert [job.number for job in store.journal.finished(9)] == [2, 1]


@contextlib.contextmanager
def relay(port):
    """Yields a port that leads to `port`, and an event after which the answers are lost."""

    def pump(source, target, lost):
        with contextlib.suppress(OSError), source, target:
            while data := source.recv(1 << 16):
                if not lost():
                    target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for ends in ((near.dup(), far.dup(), bool), (far, near, deaf.is_set)):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    deaf = threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield listener.getsockname()[1], deaf
        listener.shutdown(socket.SHUT_RDWR)


def test_a_commit_whose_answer_is_lost_is_not_acknowledged(
    in_postgres, postgres, second, tmp_path, monkeypatch
):
    def work():
        engine.handle(DrainChanged("simulated-1", "Its fan."))
        monkeypatch.setattr(store.database._thread.transaction, "timeout_s", 0.5)
        deaf.set()

    def stop(_):
        stops.append(True)
        store.lease.check()

    stops = []
    monkeypatch.setattr(Host, "exit_at_once", stop)
    with relay(postgres.port) as (port, deaf):
        url = in_postgres["state_url"].replace(f":{postgres.port}/", f":{port}/")
        config = config_for(tmp_path / "first", {**in_postgres, "state_url": url})
        with active_store(config) as store:
            engine = engine_on(store.journal)
            with pytest.raises(DatabaseAwayError, match="no answer in"):
                asyncio.run(GroupCommit(engine).join(work))
            deaf.clear()
    assert stops
    with active_store(second) as store:
        assert store.journal.drains() == {"simulated-1": "Its fan."}
