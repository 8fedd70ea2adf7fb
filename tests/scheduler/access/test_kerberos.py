"""Callers with tickets from a real KDC, whose configuration is not at the default path."""

import gzip
import json
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import replace

import grpc
import pytest
from harness import Cluster, until
from people import SERVICE, Person, audited, refused

from yarn_gpu import deadline
from yarn_gpu.protocol.rpc.endpoint import join_endpoints, open_channel, write_endpoint
from yarn_gpu.protocol.rpc.kerberos import negotiate
from yarn_gpu.v1 import api_pb2, api_pb2_grpc
from yarn_gpu_scheduler.access.kerberos import user_of
from yarn_gpu_scheduler.tools.sandbox.kdc import REALM


def error_of(person, *args):
    return json.loads(person.run(*args, "--json", code=1).stdout)["error"]


@pytest.mark.slow
def test_users_run_jobs_as_themselves_and_reach_no_other(kerberized, realm):
    owner, other, admin = (Person(kerberized, realm.kinit(n)) for n in ("owner", "other", "admin"))
    assert "token" not in json.loads((owner.home / "client.yaml").read_text())
    done = owner.run("submit", owner.job_file("echo mine"), "--follow")
    job, line = done.stdout.splitlines()
    assert line.endswith("mine")
    assert kerberized.status(job)["owner"] == "owner"
    assert error_of(other, "logs", job)["reason"] == "NOT_OWNER"
    assert "mine" in admin.run("logs", job).stdout
    assert audited(kerberized, action="SubmitJob", job_id=job, credential=f"owner@{REALM}")
    assert admin.run("token", "create", "service").stdout.startswith("ygt_")


@pytest.mark.slow
def test_an_expired_ticket_is_refused_with_how_to_log_in_again(kerberized, realm):
    realm.add("brief", ticket_lifetime_s=8)
    person = Person(kerberized, {})
    job_file = person.job_file("true")
    person.env.update(realm.kinit("brief"))
    expired_s = time.time() + 9
    job = person.run("submit", job_file).stdout.strip()
    until(lambda: time.time() > expired_s)
    error = error_of(person, "submit", job_file)
    assert error["reason"] == "UNAUTHENTICATED"
    assert "expired" in error["message"]
    assert "kinit" in error["message"]
    assert str(realm.config) in error["message"]
    realm.kinit("brief")
    assert [each["id"] for each in json.loads(person.run("list", "--json").stdout)["jobs"]] == [job]


def test_only_a_named_principal_with_an_instance_is_a_user(kerberized, realm, monkeypatch):
    def log_in(name):
        for variable, value in realm.kinit(name).items():
            monkeypatch.setenv(variable, value)
        return Person(kerberized, {}).client

    assert log_in("owner/cron").submit_message({"shell": "true"}).owner == "owner"
    # Within a deadline, calls take another path through gRPC, and are signed there too.
    client = log_in("owner/cron")
    with deadline(600), tempfile.TemporaryFile() as empty:
        assert next(client.watch("last")).owner == "owner"
        empty.write(gzip.compress(bytes(1024)))
        assert client.upload_snapshot(empty)
    with refused("UNAUTHENTICATED", "access.principals"):
        log_in("owner/admin").submit_message({"shell": "true"})


def test_a_header_is_good_once_and_only_for_this_scheduler(kerberized, realm, monkeypatch):
    for variable, value in realm.kinit("owner").items():
        monkeypatch.setenv(variable, value)

    def code(header):
        try:
            stub.ListJobs(api_pb2.ListJobsRequest(), metadata=[("authorization", header)])
        except grpc.RpcError as error:
            return error.code().name
        return "OK"

    with open_channel(replace(kerberized.endpoint, token="")) as channel:
        stub, header = api_pb2_grpc.SchedulerServiceStub(channel), negotiate(SERVICE)
        assert code(header) == "OK"
        fresh = negotiate(SERVICE)
        for bad in (
            header,
            negotiate("other/localhost"),
            fresh[:-12] + "A" * 12,
            "Negotiate",
            "Negotiate ???",
            # As long as the ticket of someone in many Active Directory groups.
            "Negotiate " + "A" * 64_000,
        ):
            assert code(bad) == "UNAUTHENTICATED"


def test_a_ticket_never_travels_in_the_clear(shared, realm):
    person = Person(shared, realm.kinit("owner"))
    write_endpoint(person.home / "client.yaml", replace(person.endpoint, principal=SERVICE))
    assert "Cannot reach" in person.run("list", code=3).stderr


@pytest.mark.slow
def test_each_of_several_schedulers_has_its_own_principal(kerberized, realm):
    person = Person(kerberized, realm.kinit("owner"))
    own = person.endpoint
    with socket.create_server(("127.0.0.1", 0)) as frozen, socket.socket() as gone:
        gone.bind(("127.0.0.1", 0))
        others = [
            replace(own, address=f"127.0.0.1:{each.getsockname()[1]}", principal=f"{name}@{REALM}")
            for each, name in ((frozen, "other/localhost"), (gone, "unknown/to-the-kdc"))
        ]
        write_endpoint(person.home / "client.yaml", join_endpoints([*others, own]))
        assert error_of(person, "status", "no-such-job")["reason"] == "JOB_NOT_FOUND"


def test_without_a_ticket_the_error_says_how_to_log_in(kerberized, realm, tmp_path):
    env = {"KRB5_CONFIG": str(realm.config), "KRB5CCNAME": f"FILE:{tmp_path}/none"}
    assert "kinit" in error_of(Person(kerberized, env), "list")["message"]


def test_a_keytab_without_the_principal_stops_the_start(realm, tmp_path):
    access = {"principal": SERVICE, "keytab_file": str(realm.keytab("other"))}
    config = {"state_dir": "s", "backend": "local", "listen": "127.0.0.1:0", "access": access}
    (tmp_path / "scheduler.yaml").write_text(json.dumps(config))
    env = {"KRB5_CONFIG": str(realm.config)}
    done = Cluster(tmp_path).run("serve", "--config", tmp_path / "scheduler.yaml", env=env, code=2)
    assert "klist -k" in done.stderr


def test_without_gssapi_only_kerberos_is_missing(monkeypatch):
    imports = "import sys, yarn_gpu.cli.commands.submit, yarn_gpu_scheduler.server.serve"
    subprocess.run(
        [sys.executable, "-c", f"{imports}; assert 'gssapi' not in sys.modules"], check=True
    )
    monkeypatch.setitem(sys.modules, "gssapi", None)
    with refused("KERBEROS_MISSING", "`kerberos` extra"):
        negotiate(SERVICE)


@pytest.mark.parametrize(
    ("principal", "user"),
    [
        ("user1@HOME", "user1"),
        ("user1@PARTNER", "user1"),
        ("guest@FOREIGN", "user2"),
        ("user1@FOREIGN", None),
        ("user1@home", None),
        ("user1", None),
        ("user1/admin@HOME", None),
        (r"user1\@HOME@FOREIGN", None),
        (r"user1\@FOREIGN@HOME", None),
        ("WELLKNOWN/ANONYMOUS@HOME", None),
        ("host$@HOME", None),
        ("..@HOME", None),
        ("-rf@HOME", None),
        ("@HOME", None),
    ],
)
def test_a_principal_becomes_a_user_only_when_that_is_safe(principal, user):
    rules = (("HOME", "PARTNER"), {"guest@FOREIGN": "user2"})
    if user:
        assert user_of(principal, *rules) == user
    else:
        with refused("UNAUTHENTICATED"):
            user_of(principal, *rules)
