"""What a user who is no operator gets from a scheduler whose configuration says nothing of it."""

import getpass
import json
import os
import subprocess
import sys

import pytest
from harness import LocalCluster, until
from people import refused, with_token

from yarn_gpu import JobSpec
from yarn_gpu.storage import store
from yarn_gpu_scheduler.access import isolation
from yarn_gpu_scheduler.backends.yarn.driver import site_xml
from yarn_gpu_scheduler.config.file import Config, Tls
from yarn_gpu_scheduler.config.loading import private_files

LINUX = {"yarn.nodemanager.container-executor.class": "org.apache.LinuxContainerExecutor"}
NONSECURE = "yarn.nodemanager.linux-container-executor.nonsecure-mode"
OWN, OTHER = os.geteuid(), os.geteuid() + 1


@pytest.mark.slow
def test_only_operators_or_a_queue_that_allows_it_go_above_priority_0(shared):
    """The queue `closed` has no max_priority, and `default` has 5."""

    def submit(person, *settings, code=0, **keys):
        path = shared.job_file("sleep 600", **{"queue": "closed", **keys})
        return person.run("submit", path, *settings, code=code)

    owner, admin = with_token(shared, "owner"), with_token(shared, "admin")
    assert "only operators" in submit(owner, priority=1_000_000, code=1).stderr
    assert "only operators" in submit(owner, "--set", "priority=1", code=1).stderr
    with refused("PRIORITY_NOT_ALLOWED"):
        sweep = {"command": "echo ${params.n}", "sweep": {"grid": {"n": [1, 2]}}}
        owner.client.submit(shared.job_file(**sweep, queue="closed", priority=1))
    assert shared.status(submit(admin, priority=9).stdout.strip())["spec"]["priority"] == 9

    job = submit(owner, queue="default", priority=5).stdout.strip()
    owner.client.cancel(job, wait=True)
    for overrides in ({"queue": "closed"}, {"queue": "closed", "priority": 1}):
        with refused("PRIORITY_NOT_ALLOWED"):
            owner.client.resume(job, overrides=overrides)
    resumed = owner.client.resume(job, overrides={"queue": "closed", "priority": -1})
    assert resumed.spec.priority == -1


@pytest.mark.slow
def test_where_jobs_can_read_the_state_other_users_need_the_operators_word(tmp_path):
    with LocalCluster(tmp_path / "home", listen="127.0.0.1:0") as cluster:
        user = with_token(cluster, "user1")
        job = user.client.submit(cluster.job_file("sleep 600"))
        user.client.cancel(job, wait=True)

        path = cluster.home / "scheduler.yaml"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"access": {"operators": ["a"]}}))
        cluster.kill()
        cluster.start()
        for attempt in (
            lambda: user.client.submit_message(JobSpec(command="true").to_proto()),
            lambda: user.client.resume(job.id),
            lambda: cluster.client.resume(job.id),
            lambda: with_token(cluster, "user2"),
            lambda: with_token(cluster, getpass.getuser()),
        ):
            with refused("USERS_NOT_TRUSTED", "access.trust_all_users: true"):
                attempt()
        assert user.client.get_job(job.id).id == job.id
        for operator in (cluster, with_token(cluster, "a")):
            cluster.succeeds(operator.client.submit(cluster.job_file("true")).id)
        report = json.loads(cluster.run("doctor", "--config", path, "--json").stdout)
        [finding] = (each for each in report["findings"] if each["check"] == "state-privacy")
        assert finding["result"] == "WARNING"
        assert finding["fixes"][0]["setting"] == "access.trust_all_users"


@pytest.mark.parametrize(
    ("node_managers", "settings", "is_exposed"),
    [
        (set(), {}, False),
        ({OWN}, {}, True),
        ({0}, {}, True),
        ({OTHER}, {}, False),
        ({OWN}, LINUX, getpass.getuser() == "nobody"),
        ({OTHER}, LINUX | {f"{NONSECURE}.local-user": getpass.getuser()}, True),
        ({OTHER}, LINUX | {f"{NONSECURE}.limit-users": "false"}, True),
        ({OWN}, LINUX | {"hadoop.security.authentication": "kerberos"}, False),
        ({OWN}, {"hadoop.security.authentication": "kerberos"}, True),
    ],
)
def test_on_yarn_it_depends_on_whom_this_hosts_containers_run_as(
    tmp_path, monkeypatch, plain_hadoop_files, node_managers, settings, is_exposed
):
    for name in ("core-site.xml", "yarn-site.xml"):
        (tmp_path / name).write_text(site_xml(settings))
    monkeypatch.setenv("HADOOP_CONF_DIR", str(tmp_path))
    monkeypatch.setattr(isolation, "node_manager_uids", lambda: node_managers)
    config = Config(state_dir="", listen="127.0.0.1:0", job_root="/jobs")
    assert bool(isolation.find_exposure(config)) == is_exposed


def test_a_node_manager_is_known_by_its_main_class():
    name = "org.apache.hadoop.yarn.server.nodemanager.NodeManager"
    command = [sys.executable, "-c", "import sys; sys.stdin.read()", name]
    with subprocess.Popen(command, stdin=subprocess.PIPE):
        until(lambda: OWN in isolation.node_manager_uids(), 30)


@pytest.mark.skipif(sys.platform != "linux", reason="a scheduler on YARN runs only on Linux")
def test_no_link_in_a_job_folder_leads_the_scheduler_to_its_own_state(tmp_path, request):
    for name in ("state", "job"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "own").write_text(name)
    (tmp_path / "job" / "file").symlink_to(tmp_path / "state" / "own")
    (tmp_path / "job" / "logs").symlink_to(tmp_path / "state")
    (tmp_path / "key").touch()
    (tmp_path / "job" / "key").symlink_to(tmp_path / "key")
    request.addfinalizer(store.close_to_stores)
    store.close_to_stores(tmp_path / "state", tmp_path / "key")
    folder = store.open_store(str(tmp_path / "job"))
    assert folder.read("own") == b"job"
    for path in ("file", "logs/own", "key"):
        with pytest.raises(PermissionError):
            folder.read(path)


def test_the_schedulers_own_files_include_its_keys_and_the_databases_password():
    config = Config(
        state_dir="/state",
        backend="local",
        state_url="postgresql://me@db/jobs?sslkey=/etc/a%20b.key&passfile=/etc/pgpass",
        state_key_file="/etc/state.key",
        tls=Tls(certificate_file="/etc/tls.pem", key_file="/etc/tls.key"),
    )
    secret = {"/etc/a b.key", "/etc/pgpass", "/etc/state.key", "/etc/tls.key", "~/.pgpass"}
    assert set(map(os.path.expanduser, secret)) <= set(map(str, private_files(config)))
