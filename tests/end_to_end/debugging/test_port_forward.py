"""`port-forward`, mostly on one job. tests/protocol/test_tunnel.py has the corners of TCP."""

import asyncio
import hashlib
import os
import signal
import socket
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import pytest
from forwards import Forward
from harness import LocalCluster, free_port, need
from people import audited, refused, with_token

from yarn_gpu.cli.main import run
from yarn_gpu.v1.debug_pb2 import OpenTunnelRequest
from yarn_gpu.v1.debug_pb2_grpc import DebugServiceStub

SERVER = """
import hashlib, os
from aiohttp import web

async def who(request):
    return web.Response(text="rank {RANK} attempt {YARN_GPU_ATTEMPT}".format(**os.environ))

async def digest(request):
    body = await request.content.read()
    return web.Response(body=hashlib.sha256(body).digest() + body)

async def shout(request):
    await (ws := web.WebSocketResponse()).prepare(request)
    async for message in ws:
        await ws.send_str(message.data.upper())
    return ws

app = web.Application()
app.add_routes([web.get("/", who), web.post("/", digest), web.get("/ws", shout)])
rank = int(os.environ["RANK"])
port = int(os.environ["PORTS"].split()[rank])
web.run_app(app, host=("127.0.0.1", "0.0.0.0")[rank], port=port, shutdown_timeout=0)
"""
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("forward") / "home") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def owner(site):
    return with_token(site, "owner")


@pytest.fixture(scope="module")
def ports():
    return free_port(), free_port()


@pytest.fixture(scope="module")
def job(owner, ports):
    keys = {"workers": 2, "checkpoint": {}, "env": {"PORTS": "{} {}".format(*ports)}}
    return owner.submit("python server.py", {"server.py": SERVER}, **keys)


@pytest.fixture(scope="module")
def forward(owner, job, ports):
    """It starts before the job listens, on the same machine, and must leave the job its port."""
    with Forward(owner, job, ports[0]) as forward:
        forward.until_said("Forwarding to")
        yield forward


def fetch(url, data=None):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, data, timeout=120) as response:
        return response.read()


@slow
def test_several_large_exchanges_and_a_websocket_share_one_session(site, job, ports, forward):
    def exchange(data):
        return fetch(forward.url, data) == hashlib.sha256(data).digest() + data

    async def talk():
        async with aiohttp.ClientSession() as http, http.ws_connect(f"{forward.url}/ws") as ws:
            with ThreadPoolExecutor(4) as pool:
                assert all(pool.map(exchange, [os.urandom(3 << 20) for _ in range(4)]))
            await ws.send_str("grüße")
            return await ws.receive_str()

    wanted = {"caller": "owner", "job_id": job, "port": str(ports[0]), "outcome": "OK"}
    assert (sessions := audited(site, action="OpenTunnel", **wanted))
    assert asyncio.run(talk()) == "GRÜSSE"
    assert audited(site, action="OpenTunnel", **wanted) == sessions
    assert forward.port != ports[0]
    assert "is not free on this machine" in forward.said


@slow
def test_another_worker_is_reached_and_ctrl_c_is_quiet(owner, job, ports):
    with Forward(owner, job, f"0:{ports[1]}", "--worker", 1) as forward:
        forward.until_said("Forwarding to")
        assert fetch(forward.url) == b"rank 1 attempt 1"
        with forward.connect():
            forward.process.send_signal(signal.SIGINT)
            assert forward.process.wait(60) == 130


@slow
def test_another_account_on_this_machine_is_refused(forward):
    need(os.geteuid() == 0, "root")
    script = f"exec 3<> /dev/tcp/127.0.0.1/{forward.port}; printf 'GET / HTTP/1.0\r\n\r\n' >&3; "
    command = ["bash", "-c", script + "cat <&3"]
    for uid in (0, 65534):
        done = subprocess.run(command, user=uid, cwd="/", capture_output=True, timeout=120)
        assert (b"rank 0" in done.stdout) == (uid == 0)
    forward.until_said("Refused a connection from another account (uid 65534)")


@slow
def test_a_port_that_is_not_the_jobs_is_never_connected_to(owner, job):
    """The listener has the job's own account, as another job's has without Kerberos."""
    port = free_port()
    with Forward(owner, job, f"0:{port}") as forward:
        forward.until_said(f"Waiting for the job to listen on port {port} of worker 0")
        with socket.create_server(("127.0.0.1", port)) as foreign:
            forward.until_said("a program that is not the job's holds")
            with pytest.raises(ConnectionResetError), forward.connect() as connection:
                connection.recv(1)
            foreign.setblocking(False)
            with pytest.raises(BlockingIOError):
                foreign.accept()


@slow
def test_only_the_owner_forwards_and_mistakes_are_refused(site, owner, job, forward):
    for person in (site, with_token(site, "other")):
        open_tunnel = person.client.stub(DebugServiceStub).OpenTunnel
        with refused("NOT_OWNER"):
            person.client.unary(open_tunnel, OpenTunnelRequest(job_id=job, port=80))
    assert len(audited(site, action="OpenTunnel", outcome="NOT_OWNER", job_id=job)) == 2
    assert not site.run("port-forward", job, "0:80", code=1).stdout
    assert "no worker 2" in owner.run("port-forward", job, 80, "--worker", 2, code=2).stderr
    taken = owner.run("port-forward", job, f"{forward.port}:80", code=1).stderr
    assert f"Cannot listen on port {forward.port} of this machine: Address already in use" in taken


@pytest.mark.parametrize("ports", ["0", "65536", "70000:80", "node:80", "1:node:80", "", "٨٠"])
def test_what_is_not_a_port_is_refused(ports, capsys):
    assert run(["port-forward", "1", ports]) == 2
    assert "as in 6006 or 8000:6006" in capsys.readouterr().err


@slow
def test_it_outlasts_a_restart_and_a_requeue_and_ends_with_the_job(site, owner, job, forward):
    """It comes last, because it cancels the job that the other tests share."""
    before = forward.said.count("Forwarding to")
    site.kill()
    site.start()
    forward.until_said("Forwarding to", before + 1)
    assert fetch(forward.url) == b"rank 0 attempt 1"
    owner.client.suspend(job)
    forward.until_said(f"Waiting for job {job} to run. It is SUSPENDED")
    before = forward.said.count("Forwarding to")
    owner.client.resume(job)
    forward.until_said("Forwarding to", before + 1)
    assert fetch(forward.url) == b"rank 0 attempt 2"
    owner.client.cancel(job)
    assert forward.process.wait(120) == 1
    assert f"Job {job}: CANCELLED" in forward.said
    assert "is CANCELLED, so it has no ports" in owner.run("port-forward", job, 80, code=1).stderr
