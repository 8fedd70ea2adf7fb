"""The scheduler without Kerberos: acting for owners, and losing skein's driver."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import pytest
from harness import until

from yarn_gpu.containers.skein_library import skein
from yarn_gpu.storage.store import open_store
from yarn_gpu.v1.token_pb2 import CreateTokenRequest
from yarn_gpu.v1.token_pb2_grpc import TokenServiceStub
from yarn_gpu_scheduler.backends.yarn.driver_process import DriverProcess

pytestmark = pytest.mark.hadoop


def children(yarn, word):
    found = []
    for child in yarn.daemons.process("scheduler").children():
        with contextlib.suppress(psutil.Error):
            found += [child] * (word in child.cmdline())
    return found


def drivers(yarn):
    return children(yarn, "com.anaconda.skein.Driver")


def gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_a_job_runs_as_its_owner_after_the_driver_was_killed_and_then_frozen(yarn):
    hdfs = yarn.conf.get("fs.defaultFS")
    yarn.hdfs("-mkdir", "-p", "/user/user1")
    yarn.hdfs("-chown", "user1", "/user/user1")
    yarn.reconfigure(job_root=f"{hdfs}/shared", yarn={"impersonate": True})
    request = CreateTokenRequest(user="user1", lifetime={"seconds": 3600})
    token = yarn.client.unary(yarn.client.stub(TokenServiceStub).CreateToken, request).secret

    [frozen] = drivers(yarn)
    frozen.send_signal(signal.SIGSTOP)
    until(lambda: gone(frozen), 30)
    [killed] = until(lambda: drivers(yarn), 30)
    killed.kill()
    until(lambda: drivers(yarn) not in ([], [killed]), 30)

    job_file = yarn.job_file("echo $HADOOP_USER_NAME")
    job = yarn.run("submit", job_file, env={"YARN_GPU_TOKEN": token}).stdout.strip()
    yarn.succeeds(job)
    assert "user1" in yarn.lines(job)
    [application] = (app for app in yarn.rest("apps")["apps"]["app"] if job in app["name"])
    assert application["user"] == "user1"
    assert open_store(f"{hdfs}/shared").status(job)[:2] == ("user1", 0o700)
    assert "system account" in yarn.run("submit", job_file, code=1).stderr

    # A frozen driver does not see its input close.
    [driver] = drivers(yarn)
    driver.send_signal(signal.SIGSTOP)
    yarn.kill("scheduler")
    until(lambda: gone(driver), 30)


def test_a_driver_that_waits_for_yarn_is_not_taken_for_frozen(yarn, tmp_path):
    """It has two threads for calls, so here its ping gets no answer."""

    def wait_for_yarn():
        with contextlib.suppress(skein.SkeinError):
            driver.client.get_nodes()

    with mock.patch.dict(os.environ, yarn.hadoop_env):
        driver = DriverProcess(tmp_path, [], lambda: False)
    yarn.freeze("resourcemanager")
    with ThreadPoolExecutor(2) as pool:
        try:
            calls = [pool.submit(wait_for_yarn) for _ in range(2)]
            until(lambda: all(call.running() for call in calls))
            assert [driver.problem(4) for _ in range(2)] == ["", ""]
        finally:
            driver.kill()
