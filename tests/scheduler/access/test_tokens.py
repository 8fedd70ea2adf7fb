import contextlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from harness import GATED, processes_with
from people import Person, audited, refused, with_token

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.protocol.credentials import read_master_credentials
from yarn_gpu.protocol.rpc.endpoint import open_channel
from yarn_gpu.v1 import token_pb2 as pb
from yarn_gpu.v1.token_pb2_grpc import TokenServiceStub
from yarn_gpu_scheduler.core.model.events import AllocationId
from yarn_gpu_scheduler.state.files import FolderFiles
from yarn_gpu_scheduler.state.identity import Identity
from yarn_gpu_scheduler.state.tokens import Tokens


def call(person, method, **fields):
    request = getattr(pb, f"{method}Request")(**fields)
    return person.client.unary(getattr(person.client.stub(TokenServiceStub), method), request)


@pytest.mark.slow
def test_a_token_is_made_listed_and_revoked(shared):
    secret = shared.run(
        "token", "create", "service", "--lifetime", "2d", "--note", "nightly"
    ).stdout
    service = Person(shared, {"YARN_GPU_TOKEN": secret})
    (token,) = json.loads(service.run("token", "list", "--json").stdout)["tokens"]
    assert (token["user"], token["state"], token["note"]) == ("service", "ACTIVE", "nightly")
    shared.run("token", "revoke", token["id"])
    assert "was revoked" in service.run("list", code=1).stderr
    assert "no unit" in shared.run("token", "create", "x", "--lifetime", 30, code=2).stderr
    assert "YARN_GPU_TOKEN" in Person(shared, {}).run("list", code=2).stderr
    actions = [entry["action"] for entry in audited(shared, token_id=token["id"], outcome="OK")]
    assert actions == ["CreateToken", "RevokeToken"]


def test_users_manage_only_their_own_tokens_and_no_token_makes_another(shared):
    owner, other, admin = (with_token(shared, name) for name in ("owner", "other", "admin"))
    assert {token.user for token in call(other, "ListTokens").tokens} == {"other"}
    with refused("TOKEN_NOT_FOUND"):
        call(other, "RevokeToken", token_id=owner.token_id)
    with refused("NOT_OPERATOR", "cannot make tokens"):
        call(admin, "CreateToken", user="admin")
    everyone, paged, position = call(admin, "ListTokens").tokens, [], None
    while position != "":
        page = call(admin, "ListTokens", page_size=2, page_token=position)
        paged, position = [*paged, *page.tokens], page.next_page_token
    assert [token.id for token in paged] == [token.id for token in everyone]
    assert [token.user for token in paged[-3:]] == ["owner", "other", "admin"]
    call(owner, "RevokeToken", token_id=owner.token_id)
    with refused("UNAUTHENTICATED"):
        call(owner, "ListTokens")
    other.env["YARN_GPU_TOKEN"] = other.env["YARN_GPU_TOKEN"][:-64] + "0" * 64
    with refused("UNAUTHENTICATED", "does not know"):
        call(Person(shared, other.env), "ListTokens")


@pytest.mark.parametrize(
    "fields",
    [
        {"user": ""},
        {"user": "../owner"},
        {"user": "owner@REALM"},
        {"user": "owner", "lifetime": {"seconds": 0}},
        {"user": "owner", "lifetime": {"seconds": 400 * 86400}},
        {"user": "owner", "note": "two\nlines"},
    ],
)
def test_a_bad_request_makes_no_token(shared, fields):
    with refused("BAD_INPUT"):
        call(shared, "CreateToken", **fields)


@pytest.mark.slow
def test_revocation_and_expiry_end_open_streams(shared, gate):
    revoked = with_token(shared, "owner")
    job = revoked.client.submit_message({"shell": GATED, "env": {"GATE": str(gate)}}).id
    shared.until_printed(job, "up")
    # The token must last until its stream of logs is open, on a busy machine too.
    brief = with_token(shared, "owner", lifetime_s=10)
    with ThreadPoolExecutor() as pool:
        ends = {}
        for person, how in ((brief, "expired"), (revoked, "was revoked")):
            logs = person.client.logs(job, follow=True)
            next(logs)
            ends[pool.submit(list, logs)] = ends[pool.submit(person.client.wait, job)] = how
        call(shared, "RevokeToken", token_id=revoked.token_id)
        for end, how in ends.items():
            with refused("UNAUTHENTICATED", how):
                end.result(60)
    assert shared.status(job)["state"] == "RUNNING"


def test_a_call_that_was_held_open_does_not_outlast_its_token(shared):
    person = with_token(shared, "owner")

    def late_request():
        # Calls on one connection arrive in order, so the held one has passed the guard by now.
        request = pb.RevokeTokenRequest(token_id=person.token_id)
        TokenServiceStub(channel).RevokeToken(request, metadata=person.endpoint.metadata)
        yield b""

    with open_channel(person.endpoint) as channel:
        method = channel.stream_unary("/yarn_gpu.v1.SchedulerService/ListJobs")
        held = method.future(late_request(), metadata=person.endpoint.metadata)
        assert "was revoked" in held.exception(30).details()


@pytest.mark.slow
def test_secrets_and_tokens_show_nowhere(shared, gate):
    owner, value = with_token(shared, "owner"), "hunter2-d41d8cd98f"
    command = f'test -n "$KEY" && test -z "$YARN_GPU_TOKEN" && {GATED}; exit 1'
    job_file = owner.job_file(command, secrets=["KEY"], env={"GATE": str(gate)})
    job = owner.run("submit", job_file, env={"KEY": value}).stdout.strip()
    shared.until_printed(job, "up")
    credentials = read_master_credentials(shared.state_dir / f"containers/local-{job}-1")
    own = owner.env["YARN_GPU_TOKEN"]
    secrets = [
        value,
        own[-64:],
        shared.endpoint.token,
        credentials.scheduler.token,
        credentials.worker_token,
    ]
    shown = {}
    for process in {*processes_with("YARN_GPU_HOME", str(shared.home)), *shared.ranks(job)}:
        with contextlib.suppress(psutil.Error):
            shown[process.pid] = " ".join(process.cmdline())
    assert len(shown) >= 4
    with pytest.raises(YarnGpuError) as pasted:
        call(owner, "RevokeToken", token_id=own)
    gate.touch()
    shared.client.wait(job)
    shown["status"] = f"{shared.client.get_job(job)} {shared.lines(job)} {pasted.value}"
    shown["tokens"] = str(call(shared, "ListTokens"))
    # The operator's own file, and the owner-only files that containers start with.
    holders = {"client.yaml", "master.json", "worker.json"}
    # `rglob` would raise if it met a container's folder just as that is removed.
    paths = (Path(folder, name) for folder, _, names in os.walk(shared.home) for name in names)
    for path in paths:
        if path.name not in holders and path.is_file():
            with contextlib.suppress(FileNotFoundError):
                shown[path] = path.read_text(errors="replace")
    assert shared.state_dir / "tokens.json" in shown
    assert not [where for where, text in shown.items() if any(each in text for each in secrets)]


def test_tokens_and_their_revocation_are_on_disk_at_once(tmp_path):
    path, files = tmp_path / "tokens.json", FolderFiles(tmp_path)
    tokens = Tokens(files)
    (_, kept), (token, revoked) = (tokens.create("user1", 60, "", "admin") for _ in range(2))
    tokens.revoke(token)
    assert [Tokens(files).check(secret).state for secret in (kept, revoked)] == [
        "ACTIVE",
        "REVOKED",
    ]
    for text, said in (('{"format": 2}', "Upgrade"), ("{", "damaged")):
        path.write_text(text)
        with pytest.raises(YarnGpuError, match=said):
            Tokens(files)


def test_the_operators_token_can_be_replaced_without_disowning_masters(tmp_path):
    path = tmp_path / "identity.json"
    old, allocation = Identity.load(path), AllocationId("1-bcdfg", 1)
    path.write_text(json.dumps({**json.loads(path.read_text()), "operator_token_number": 2}))
    new = Identity.load(path)
    assert not new.is_client(old.client_token)
    assert new.allocation_of(old.master_token(allocation)) == allocation
