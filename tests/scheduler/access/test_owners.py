"""What one user may do with queues, uploads and request ids, and what operators may."""

import asyncio
import getpass
import grp
import json
import os
import signal
import tempfile
from types import SimpleNamespace

import pytest
from harness import until
from people import audited, refused, with_token

from yarn_gpu import JobSpec
from yarn_gpu.bundles import snapshot
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.v1.api_pb2 import ResumeJobRequest
from yarn_gpu.v1.api_pb2_grpc import SchedulerServiceStub
from yarn_gpu_scheduler.access.authentication import Authenticator, Caller
from yarn_gpu_scheduler.config.file import Access, Config, Queue, Yarn
from yarn_gpu_scheduler.config.loading import load_config
from yarn_gpu_scheduler.state.files import FolderFiles
from yarn_gpu_scheduler.state.identity import Identity
from yarn_gpu_scheduler.submit.eligibility import Eligibility

OWN_GROUP = grp.getgrgid(os.getgid()).gr_name
TRUSTING = Access(trust_all_users=True)


def spec(**keys):
    return JobSpec(command="sleep 600", **keys).to_proto()


def send_resume(client, **fields):
    client.unary(client.stub(SchedulerServiceStub).ResumeJob, ResumeJobRequest(**fields))


def test_request_ids_and_uploads_give_nothing_to_another_user(shared, tmp_path):
    owner, other = with_token(shared, "owner").client, with_token(shared, "other").client
    (tmp_path / "private.txt").write_text("the owner's code")
    with tempfile.TemporaryFile() as archive:
        snapshot.pack(tmp_path, archive)
        uploaded = owner.upload_snapshot(archive)
        first = owner.submit_message(spec(), snapshot_id=uploaded, request_id="key")
        with refused("SNAPSHOT_NOT_FOUND"):
            other.submit_message(spec(), snapshot_id=uploaded)
        second = other.submit_message(spec(), request_id="key")
        assert (second.owner, second.id != first.id) == ("other", True)
        other.cancel(second.id)
        other.wait(second.id)
        with refused("SNAPSHOT_NOT_FOUND"):
            send_resume(other, job_id=second.id, snapshot_id=uploaded)
        assert other.upload_snapshot(archive) == uploaded
        send_resume(other, job_id=second.id, snapshot_id=uploaded)
    assert {job.owner for job in other.list_jobs(page_size=1)} == {"other"}


def test_an_operator_controls_any_job_and_that_is_audited(shared):
    owner, admin = with_token(shared, "owner"), with_token(shared, "admin")
    job = owner.client.submit_message(spec()).id
    assert job in [each.id for each in admin.client.list_jobs()]
    admin.client.cancel(job.partition("-")[0])
    admin.client.wait(job)
    assert admin.client.resume(job).owner == "owner"
    with refused("WRONG_STATE"):
        owner.client.resume(job)
    story = [(e["action"], e["caller"], e["outcome"]) for e in audited(shared, job_id=job)]
    assert story == [
        ("SubmitJob", "owner", "OK"),
        ("CancelJob", "admin", "OK"),
        ("ResumeJob", "admin", "OK"),
        ("ResumeJob", "owner", "WRONG_STATE"),
    ]
    assert audited(shared, job_id=job, owner="owner", proof="token", credential=admin.token_id)


def test_a_queue_says_who_may_use_it_also_on_resume(shared):
    owner, other = with_token(shared, "owner").client, with_token(shared, "other").client
    owner.submit_message(spec(queue="closed"))
    job = other.submit_message(spec(priority=5)).id
    other.cancel(job)
    other.wait(job)
    for bad, reason, said in (
        (spec(queue="closed"), "QUEUE_NOT_ALLOWED", "Use one of: default"),
        (spec(priority=6), "PRIORITY_NOT_ALLOWED", "at most 5"),
    ):
        with refused(reason, said):
            other.submit_message(bad)
        with refused(reason, said):
            other.dry_run(bad, timeout_s=30)
        with refused(reason, said):
            send_resume(other, job_id=job, spec=bad)
        assert audited(shared, action="ResumeJob", job_id=job, outcome=reason)
    assert other.get_job(job).spec == spec(priority=5)


def test_a_reload_changes_who_may_use_a_queue(shared):
    path, other = shared.home / "scheduler.yaml", with_token(shared, "other").client
    config = json.loads(path.read_text())

    def refusal():
        try:
            other.dry_run(spec(queue="reloaded"), timeout_s=30)
        except YarnGpuError as error:
            return error.reason
        return None

    for user, expected in (("other", None), ("owner", "QUEUE_NOT_ALLOWED")):
        config["queues"]["reloaded"] = {"users": [user]}
        path.write_text(json.dumps(config))
        shared.scheduler.send_signal(signal.SIGHUP)
        until(lambda expected=expected: refusal() == expected)


def admit(config, caller, queue="default"):
    eligibility = Eligibility(config, SimpleNamespace(jobs={}, indexers=[]))
    asyncio.run(eligibility.check(caller, caller.name, JobSpec(command="true", queue=queue)))


def test_groups_come_from_the_hosts_accounts(tmp_path):
    queues = {"lab": Queue(groups=(OWN_GROUP,))}
    config = Config(state_dir="", backend="local", queues=queues, access=TRUSTING)
    admit(config, Caller(getpass.getuser(), False, "token"), "lab")
    with refused("QUEUE_NOT_ALLOWED", "Ask an operator"):
        admit(config, Caller("user1", False, "token"), "lab")
    identity = Identity.load(tmp_path / "identity.json")
    authenticator = Authenticator(
        Access(operator_groups=(OWN_GROUP,)), tmp_path, identity, FolderFiles(tmp_path)
    )
    for user, is_operator in ((getpass.getuser(), True), ("user1", False)):
        _, secret = authenticator.tokens.create(user, 60, "", "admin")
        assert asyncio.run(authenticator.caller("bearer", secret)).is_operator == is_operator


def on_yarn(**keys):
    yarn = Yarn(**keys)
    return Config(state_dir="", listen="127.0.0.1:0", job_root="/jobs", yarn=yarn, access=TRUSTING)


@pytest.mark.parametrize("name", ["root", "hdfs", "YARN", "etl", "sched", getpass.getuser()])
def test_no_system_account_owns_a_job_on_yarn(name):
    config = on_yarn(principal="sched/host@REALM", keytab_file="k", system_users=("etl",))
    admit(config, Caller("user1", False, "kerberos"))
    for proof in ("kerberos", "token"):
        with refused("SYSTEM_ACCOUNT"):
            admit(config, Caller(name, True, proof))


def test_the_operators_own_token_submits_only_while_nobody_is_impersonated():
    operator = Caller(getpass.getuser(), True, "operator-token")
    admit(on_yarn(), operator)
    with refused("SYSTEM_ACCOUNT", "token create"):
        admit(on_yarn(impersonate=True), operator)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("{principal: a/b}", "needs keytab_file"),
        ("{realms: [A]}", "needs principal"),
        ("{operators: [admin@REALM]}", "no realm"),
        ("{principal: a, keytab_file: k, principals: {b/c: d}}", "needs its realm"),
        ("{max_jobs_per_user: 0}", "at least 1"),
    ],
)
def test_a_bad_access_section_names_the_line_and_the_fix(tmp_path, text, said):
    (tmp_path / "scheduler.yaml").write_text(f"state_dir: s\nbackend: local\naccess: {text}")
    with pytest.raises(YarnGpuError, match=f"yaml:3.*{said}"):
        load_config(tmp_path / "scheduler.yaml")
