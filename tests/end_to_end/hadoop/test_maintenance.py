import json

import pytest

pytestmark = pytest.mark.hadoop


def test_before_a_planned_drain_only_a_job_that_ends_in_time_starts(yarn):
    try:
        for node in yarn.client.list_nodes():
            yarn.run("drain", node.name, "--at", "1h", "--reason", "new disks")
        endless = yarn.submit("true", resources={"gpus": 1})
        yarn.succeeds(yarn.submit("true", resources={"gpus": 1}, time_limit="10m"))
        assert yarn.status(endless)["reason"] == "MAINTENANCE"
        report = json.loads(yarn.run("queues", "--json").stdout)
        assert sum(queue["use"]["waiting_gpus"] for queue in report["queues"]) == 1
        assert sum(user["recent_gpu_hours"] for user in report["users"]) > 0
        yarn.client.cancel(endless)
    finally:
        yarn.forget_failures()
    assert not any(node.HasField("drain_time") for node in yarn.client.list_nodes())
