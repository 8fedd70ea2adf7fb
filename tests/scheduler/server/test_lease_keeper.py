import contextlib
import queue

import pytest
from state_stores import config_for

from yarn_gpu_scheduler.config import agreement
from yarn_gpu_scheduler.config.file import Config, Queue, Tls, Yarn
from yarn_gpu_scheduler.server import lease_keeper
from yarn_gpu_scheduler.state.failover_status import FailoverStatus
from yarn_gpu_scheduler.state.host import Host
from yarn_gpu_scheduler.state.lease import SchedulerInfo, Seen
from yarn_gpu_scheduler.state.store import open_store


def settings(host="a", **keys):
    own = {"state_dir": f"/{host}", "listen": f"{host}:7390", "job_root": "hdfs:///yarn-gpu"}
    login = Yarn(principal=f"yarn-gpu/{host}@EXAMPLE.COM", keytab_file=f"/{host}.keytab")
    return agreement.digests(Config(**own | keys, yarn=login))


def test_what_describes_one_host_is_no_difference():
    ours, theirs = (settings(h, tls=Tls(certificate_file=h, key_file=h)) for h in "ab")
    assert agreement.differing(ours, theirs | {"a key of a newer release": ""}) == []
    other = settings(queues={"vision": Queue()})
    assert agreement.differing(ours, other) == ["queues", "tls"]
    assert agreement.conflicting(ours, other) == ["tls"]


def test_clients_are_given_every_scheduler_that_could_come_back():
    me = SchedulerInfo("me", "b:1", principal="b", settings=settings())
    seen = (
        Seen(SchedulerInfo("its new host", "a:1", principal="new", has_stopped=True), 1),
        Seen(SchedulerInfo("its old host", "a:1", principal="old"), 9000),
        Seen(SchedulerInfo("left behind", "c:1", settings=settings(job_root="/old")), 9000),
    )
    endpoint = FailoverStatus(seen=seen).endpoint(me)
    assert (endpoint.address, endpoint.principal) == ("a:1,b:1", "new,b")
    assert FailoverStatus(seen=seen).standbys == []


@pytest.mark.slow
def test_a_scheduler_whose_event_loop_is_stuck_steps_down(in_postgres, tmp_path, monkeypatch):
    monkeypatch.setattr(lease_keeper, "_STUCK_S", 0.1)
    config = config_for(tmp_path / "state", in_postgres, lease_s=12)
    host, causes = Host(), queue.Queue()
    host.step_down = causes.put
    with (
        open_store(config, host) as store,
        contextlib.closing(
            lease_keeper.LeaseKeeper(config, store, host, SchedulerInfo("a", "a:1"))
        ) as own,
    ):
        own.join()
        assert own.try_to_lead()
        own.note_loop_runs()
        assert "answered no call" in causes.get(timeout=60)
