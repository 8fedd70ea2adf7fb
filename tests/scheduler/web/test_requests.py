"""What the dashboard's port refuses, and where it opens."""

import asyncio
import http.client
import json
import socket
import ssl

import pytest
from browsing import Session, login
from people import audited, with_token

from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu.spec import JobSpec
from yarn_gpu_scheduler.access.authentication import Caller
from yarn_gpu_scheduler.config.file import Config, Dashboard, Tls
from yarn_gpu_scheduler.config.loading import load_config
from yarn_gpu_scheduler.state import dashboard_address
from yarn_gpu_scheduler.state.certificates import new_key_pair
from yarn_gpu_scheduler.state.identity import Identity
from yarn_gpu_scheduler.web import sessions
from yarn_gpu_scheduler.web.gateway import CALLS
from yarn_gpu_scheduler.web.site import open_site

WITHOUT_A_JOB = {"ListNodes", "ListJobs", "ListQueues", "ListUsage", "GetSweep"}
WITHOUT_A_JOB |= {"ListHolders", "ListQueue", "FindJobs"}


@pytest.mark.slow
def test_a_session_can_do_no_more_than_its_user_and_only_from_our_pages(served):
    owner, other = with_token(served, "user1"), with_token(served, "user2")
    job = owner.client.submit_message(JobSpec(command="echo up; sleep 600").to_proto()).id
    owner.until_printed(job, "up")
    own, theirs = Session(login(owner.client).link), Session(login(other.client).link)

    for name in CALLS.keys() - WITHOUT_A_JOB:
        assert theirs.call(name, job_id=job)["error"]["reason"] == "NOT_OWNER", name
    assert theirs.call("GetSweep", sweep_id=job)["error"]["reason"] == "NOT_OWNER"
    assert theirs.call("ListHolders") == {"holders": []}
    assert [holder["id"] for holder in own.call("ListHolders")["holders"]] == [job]
    for name in CALLS:
        assert own.send("POST", f"/api/{name}", {}, Cookie=None).status == 401, name
    assert audited(served, action="CancelJob", caller=None, outcome="UNAUTHENTICATED")

    def cancel(**headers):
        return own.send("POST", "/api/CancelJob", {"job_id": job}, **headers).status

    assert cancel(X_Session_Key=None) == 401
    assert cancel(X_Session_Key=theirs.headers["X-Session-Key"]) == 401
    for origin in (None, "null", "http://127.0.0.1:1", "https://example.com"):
        assert cancel(Origin=origin) == 403
    assert cancel(Host="example.com", Origin="http://example.com") == 421
    assert own.send("GET", "/api/CancelJob").status == 405
    assert own.send("GET", "/", Host="[").status in (400, 421)
    assert own.send("GET", "/", Host="localhost:8000").status == 200
    assert own.send("GET", "/static/../site.py").status == 404
    assert "default-src 'none'" in own.send("GET", "/").getheader("Content-Security-Policy")

    for name in ("SubmitJob", "CreateToken", "CreateLogin"):
        assert own.call(name)["error"]["reason"] == "UNKNOWN_CALL"
    assert "cannot set spec" in own.call("ResumeJob", job_id=job, spec={})["error"]["message"]
    for body in (b"", b"[]", b"\xff", b'{"job_id": 1}', b'{"job_id": "\\ud800"}', b"[" * 5000):
        assert own.send("POST", "/api/GetJob", body).status == 400, body
        assert own.send("POST", "/session", body).status == 400, body
    assert own.send("POST", "/api/GetJob", b" " * 70_000).status == 413
    assert served.status(job)["state"] == "RUNNING"

    for end in ("sign out", "revoke"):
        session = Session(login(owner.client).link)
        stream = session.send("POST", "/api/StreamLogs", {"job_id": job, "follow": True})
        assert json.loads(stream.readline())["lines"][0]["text"] == "up"
        if end == "revoke":
            served.run("token", "revoke", owner.token_id)
        else:
            session.send("DELETE", "/session")
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            stream.read()
        assert session.send("GET", "/session").status == 401


def test_links_and_sessions_expire_and_each_user_has_only_so_many():
    now_s = 0
    kept, user = sessions.Sessions(lambda: now_s), Caller("user1", False)
    late = kept.new_link(user)
    theirs, their_cookie = kept.sign_in(kept.new_link(Caller("user2", False)))
    made = [kept.sign_in(kept.new_link(user)) for _ in range(sessions.MAX_PER_USER + 1)]
    alive = [bool(kept.find(cookie, session.key)) for session, cookie in made]
    assert alive == [False] + [True] * sessions.MAX_PER_USER

    now_s = sessions.LINK_S
    with pytest.raises(YarnGpuError, match="over 5 minutes old"):
        kept.sign_in(late)
    assert kept.find(their_cookie, theirs.key)
    now_s = sessions.SESSION_S
    assert not kept.find(their_cookie, theirs.key)


@pytest.mark.parametrize(("user", "ended"), [("user1", []), ("user2", ["download"])])
def test_a_new_link_ends_the_browsers_downloads_only_if_it_is_another_users(user, ended):
    kept, heard = sessions.Sessions(), []
    old, old_cookie = kept.sign_in(kept.new_link(Caller("user1", False)))
    old.watchers.add(lambda: heard.append("download"))
    new, new_cookie = kept.sign_in(kept.new_link(Caller(user, False)))
    kept.replace(old_cookie, new)
    assert (heard, kept.of_cookie(old_cookie)) == (ended, None)
    kept.sign_out(new_cookie)
    assert heard == ["download"]


def opened(tmp_path, then=lambda site: None, **keys):
    config = Config(state_dir=str(tmp_path), backend="local", **keys)

    async def run():
        identity = Identity.load(tmp_path / "identity.json")
        site = await open_site(config, identity, sessions.Sessions(), None)
        await asyncio.to_thread(then, site)
        await site.close()
        return site

    return asyncio.run(run())


def test_a_port_is_kept_and_one_that_is_taken_is_explained(tmp_path):
    first = opened(tmp_path)
    assert first.url.startswith("http://127.0.0.1:")
    assert opened(tmp_path).url == first.url
    port = int(first.url.rpartition(":")[2])
    with socket.create_server(("127.0.0.1", port)):
        moved = opened(tmp_path)
        assert f"has taken the dashboard's port, {port}" in moved.warnings[0]
        with pytest.raises(YarnGpuError, match=rf"{port}: .*change dashboard\.listen"):
            opened(tmp_path, dashboard=Dashboard(listen=f"127.0.0.1:{port}"))
    config = Config(state_dir=str(tmp_path), backend="local")
    assert dashboard_address.job_page(config, "1-bcdfg") == f"{moved.url}/jobs/1-bcdfg"


@pytest.mark.parametrize(
    "keys", [{"listen": "0.0.0.0:7390"}, {"dashboard": Dashboard(enabled=False)}]
)
def test_no_port_opens_to_the_network_unasked(tmp_path, keys):
    with pytest.raises(YarnGpuError, match="dashboard is off"):
        opened(tmp_path, **keys)


def test_it_has_the_apis_certificate_and_answers_to_its_public_name(tmp_path):
    keys = new_key_pair("localhost")
    (tmp_path / "crt").write_text(keys.certificate)
    (tmp_path / "key").write_text(keys.key)

    def fetch(_site):
        port = json.loads((tmp_path / "dashboard.json").read_text())["port"]
        trust = ssl.create_default_context(cadata=keys.certificate)
        connection = http.client.HTTPSConnection("localhost", port, context=trust)
        connection.request("GET", "/queue", headers={"Host": "gpus.example.com"})
        assert b"<title>yarn-gpu" in connection.getresponse().read()
        connection.close()

    site = opened(
        tmp_path,
        fetch,
        tls=Tls(certificate_file=f"{tmp_path}/crt", key_file=f"{tmp_path}/key"),
        dashboard=Dashboard(listen="127.0.0.1:0", url="https://GPUs.example.com/"),
    )
    assert site.url == "https://gpus.example.com"


@pytest.mark.parametrize(
    ("section", "key"),
    [
        ({"listen": "7392"}, "listen"),
        ({"listen": "unix:/tmp/socket"}, "listen"),
        ({"url": "https://example.com"}, "url"),
        ({"listen": "127.0.0.1:0", "url": "https://example.com/gpus"}, "url"),
        ({"listen": "127.0.0.1:0", "url": "javascript:alert(1)"}, "url"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, section, key):
    path = tmp_path / "scheduler.yaml"
    path.write_text(json.dumps({"state_dir": ".", "backend": "local", "dashboard": section}))
    with pytest.raises(BadInputError, match=f"dashboard.{key}"):
        load_config(path)
