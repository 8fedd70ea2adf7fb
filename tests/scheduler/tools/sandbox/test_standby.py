import json

import pytest
from harness import Cluster, need, until
from postgres_harness import has_postgres

from yarn_gpu.protocol.rpc.endpoint import read_endpoint
from yarn_gpu_scheduler.backends.local import is_alive
from yarn_gpu_scheduler.tools.sandbox.daemons import Daemons
from yarn_gpu_scheduler.tools.sandbox.folders import Layout, remove_folder
from yarn_gpu_scheduler.tools.sandbox.kdc import Kdc

pytestmark = pytest.mark.slow


@pytest.mark.extended
@pytest.mark.parametrize(
    "flag", ["--no-hadoop", pytest.param("--kerberos", marks=pytest.mark.hadoop)]
)
def test_a_sandbox_with_a_standby_outlasts_a_scheduler_and_keeps_its_jobs(tmp_path, flag):
    need(has_postgres(), "PostgreSQL")
    box, layout = Cluster(tmp_path / "home"), Layout(tmp_path / "home/sandbox")
    daemons = Daemons(layout)

    def up():
        box.run("sandbox", "up", "--standby", flag)
        if flag == "--kerberos":
            box.env |= Kdc(layout.kerberos).kinit("user1")
        return read_endpoint(layout.client_config)

    try:
        before = up()
        job = box.submit("echo hello; sleep 2")
        [active] = (
            name
            for name in ("scheduler-1", "scheduler-2")
            if "Taking over" in daemons.log(name).read_text()
        )
        daemons.process(active).terminate()
        until(lambda: not daemons.process(active))
        remove_folder(layout.root / active)
        assert "hello" in box.run("logs", "--follow", job).stdout
        assert (
            f"its {active} has ended" in box.run("sandbox", "up", "--standby", flag, code=1).stderr
        )
        processes = [process for name in daemons.names() for process in daemons.family(name)]
        box.run("sandbox", "down")
        assert not any(map(is_alive, processes))

        after = up()
        assert after.token != before.token
        assert json.loads(box.run("status", job, "--json").stdout)["state"] == "SUCCEEDED"
        findings = json.loads(box.run("doctor", "--json", code=None).stdout)["findings"]
        assert [one["result"] for one in findings if one["check"] == "standby"] == ["OK"]
    finally:
        box.run("sandbox", "down", "--delete")
    assert not list(layout.root.rglob("PG_VERSION"))
