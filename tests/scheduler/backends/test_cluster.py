"""What the scheduler makes of a ResourceManager's nodes and queues."""

import contextlib
import math
import socket
import time
from pathlib import Path

import pytest
from harness import until
from web_servers import vector

from yarn_gpu.errors import BadInputError
from yarn_gpu.hadoop.conf import HadoopConf
from yarn_gpu_scheduler.backends.yarn import cluster as module
from yarn_gpu_scheduler.backends.yarn import liveness, probes
from yarn_gpu_scheduler.backends.yarn.gpu_models import model_in
from yarn_gpu_scheduler.config.file import Config, Node, Queue
from yarn_gpu_scheduler.core.model.resources import Resources
from yarn_gpu_scheduler.hadoop import pending
from yarn_gpu_scheduler.hadoop.replies import UNLIMITED
from yarn_gpu_scheduler.hadoop.resource_manager import ResourceManager

WHOLE = vector(4, 16, 8192)


@pytest.fixture
def yarn(serve):
    """All its nodes are one server, which is the ResourceManager too."""
    server = serve({})

    def node(name, state="RUNNING", age_s=0, **more):
        running = (
            {"availableResource": more.get("totalResource", WHOLE)} if state == "RUNNING" else {}
        )
        return {
            "id": server.address,
            "nodeHostName": name,
            "state": state,
            "totalResource": WHOLE,
            "lastHealthUpdate": int(1000 * (time.time() - age_s)),
            **running,
            **more,
        }

    def show(*nodes, scheduler=None):
        server.replies["nodes"] = {"nodes": {"node": list(nodes)}}
        server.replies["scheduler"] = {"scheduler": {"schedulerInfo": scheduler or capacity()}}

    def cluster(counted=True, **keys):
        values = {"yarn.resourcemanager.webapp.address": server.address}
        values["yarn.resource-types"] = "yarn.io/gpu" * counted
        config = Config(state_dir="", listen="127.0.0.1:0", job_root="/jobs", **keys)
        made = module.YarnCluster(config, ResourceManager(HadoopConf(Path("/conf"), values)))
        return stack.enter_context(contextlib.closing(made))

    server.node, server.show, server.cluster = node, show, cluster
    with contextlib.ExitStack() as stack:
        yield server


def capacity(**leaf):
    return {"queueName": "root", "queues": {"queue": [{"queueName": "default", **leaf}]}}


def problems(cluster):
    return {report.name: report.problem for report in cluster.nodes()}


def test_yarns_own_verdicts_are_passed_on(yarn):
    yarn.show(
        yarn.node("a"),
        yarn.node("a", "LOST"),
        yarn.node("b", "UNHEALTHY", healthReport="1/1 local-dirs usable space is\nbelow 10%"),
        yarn.node("c", "DECOMMISSIONING"),
        yarn.node("scrapped", "LOST", age_s=3 * 86400),
    )
    assert problems(yarn.cluster()) == {
        "a": "",
        "b": "YARN holds it unhealthy: 1/1 local-dirs usable space is below 10%.",
        "c": "YARN is decommissioning it.",
    }


def test_nodes_are_expected_back_for_a_while_after_a_failover(yarn, monkeypatch):
    cluster = yarn.cluster()
    yarn.show(yarn.node("a"), yarn.node("b"))
    before = cluster.nodes()
    yarn.show(yarn.node("a", availableResource=None))
    assert cluster.nodes() == before
    monkeypatch.setattr(module, "_KEEP_MISSING_S", 0)
    assert cluster.nodes() == []


def test_probes_find_a_dead_and_a_frozen_node_and_spare_one_with_a_closed_port(yarn, monkeypatch):
    monkeypatch.setattr(liveness, "STILL_S", 0)
    monkeypatch.setattr(probes, "_EVERY_S", 0.01)
    monkeypatch.setattr(probes, "_TIMEOUT_S", 1)
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(4)]
        for one in sockets:
            one.bind(("127.0.0.1", 0))
        sockets[0].listen()
        frozen, dead, walled, old = (f"127.0.0.1:{one.getsockname()[1]}" for one in sockets)
        yarn.show(
            yarn.node("frozen", id=frozen),
            yarn.node("dead", id=dead),
            yarn.node("walled", id=walled, nodeHTTPAddress=yarn.address),
            yarn.node("restarted", age_s=60),
            yarn.node("restarted", id=old),
        )
        cluster = yarn.cluster()
        until(lambda: problems(cluster)["frozen"])
        assert problems(cluster) == {
            "frozen": "Its NodeManager does not answer, though YARN still lists it.",
            "dead": "Its NodeManager refuses connections, though YARN still lists it.",
            "walled": "",
            "restarted": "",
        }


def test_where_yarn_knows_no_gpus_the_configuration_counts_them(yarn):
    yarn.show(*(yarn.node(name, totalResource=vector(0, 16, 8192)) for name in ("cpu", "g1", "g2")))
    nodes = {"g*": Node(gpus=8), "g2": Node(gpus=2), "*": Node(gpu_model="A100")}
    cluster = yarn.cluster(counted=False, nodes=nodes)
    assert [report.total.gpus for report in cluster.nodes()] == [0, 8, 2]
    assert cluster.request_for(Resources(2, 4, 1024)) == Resources(0, 4, 1024)


def test_a_disagreement_about_who_counts_gpus_is_named(yarn):
    yarn.show(yarn.node("a"))
    with pytest.raises(BadInputError, match=r"nodes.a.gpus is for a cluster where YARN knows"):
        yarn.cluster(nodes={"a": Node(gpus=8)})
    assert "lacks yarn.resource-types" in problems(yarn.cluster(counted=False))["a"]


@pytest.mark.parametrize(
    ("scheduler", "plain", "labelled"),
    [
        (capacity(nodeLabels=["*"]), "", ""),
        (capacity(), "", "root.default.accessible-node-labels"),
        (capacity(nodeLabels="x", defaultNodeLabelExpression="x"), "default-node-label", ""),
        ({"type": "fifoScheduler"}, "FifoScheduler", "FifoScheduler"),
    ],
)
def test_a_node_that_yarn_would_never_grant_is_closed(yarn, scheduler, plain, labelled):
    yarn.show(yarn.node("a"), yarn.node("b", nodeLabels=["x"]), scheduler=scheduler)
    for found, wanted in zip(problems(yarn.cluster()).values(), (plain, labelled), strict=True):
        assert wanted in found
        assert bool(found) == bool(wanted)


def test_a_queue_tied_to_a_label_has_that_labels_ceiling(yarn):
    shares = {"partitionName": "x", "maxCapacity": 50, "effectiveMaxResource": vector(6, 0, 0)}
    used = {"partitionName": "x", "used": vector(2, 1, 1)}
    scheduler = capacity(
        nodeLabels=["x"],
        capacities={"queueCapacitiesByPartition": [shares]},
        resources={"resourceUsagesByPartition": [used]},
    )
    yarn.show(yarn.node("a", nodeLabels=["x"]), scheduler=scheduler)
    cluster = yarn.cluster(queues={"any": Queue(), "tied": Queue(node_label="x")})
    cluster.nodes()
    assert cluster.headroom("user1") == {"tied": Resources(4, UNLIMITED, UNLIMITED)}


MASTER = Resources(0, 1, 512)


@pytest.mark.parametrize(("used_mib", "holds"), [(1024, True), (1536, False)])
def test_the_share_for_masters_is_read_from_either_scheduler(yarn, used_mib, holds):
    limit, used = vector(0, 4, 2048), vector(0, 2, used_mib)
    queue = {"queueName": "root.default", "amMaxResources": limit, "amUsedResources": used}
    fairly = {"rootQueue": {"queueName": "root", "childQueues": {"queue": [queue]}}}
    for scheduler in (capacity(AMResourceLimit=limit, usedAMResource=used), fairly):
        yarn.show(yarn.node("a"), scheduler=scheduler)
        cluster = yarn.cluster()
        cluster.nodes()
        assert cluster.has_room_for_masters("default", 2, MASTER) == holds
        assert not cluster.has_room_for_masters("removed", 2, MASTER)


@pytest.mark.parametrize(
    "limit",
    [
        {"maxParallelApps": 4, "numApplications": 3},
        {"maxApplicationsPerUser": 4, "numApplications": 3},
        {
            "userAMResourceLimit": vector(0, 4, 2048),
            "users": {"user": [{"username": "user1", "AMResourceUsed": vector(0, 3, 1536)}]},
        },
    ],
)
def test_the_other_limits_on_masters_count_too(yarn, limit):
    yarn.show(yarn.node("a"), scheduler=capacity(**limit))
    cluster = yarn.cluster()
    cluster.nodes()
    assert [cluster.has_room_for_masters("default", count, MASTER) for count in (1, 2)] == [
        True,
        False,
    ]


def test_a_fair_parents_limit_on_applications_counts_all_its_children(yarn):
    children = [{"queueName": f"root.{name}", "numActiveApps": 1} for name in ("default", "other")]
    root = {"queueName": "root", "maxApps": 3, "childQueues": {"queue": children}}
    yarn.show(yarn.node("a"), scheduler={"rootQueue": root})
    cluster = yarn.cluster()
    cluster.nodes()
    assert [cluster.has_room_for_masters("default", count, MASTER) for count in (1, 2)] == [
        True,
        False,
    ]


@pytest.mark.parametrize(("limit_s", "lifetime_s"), [(-1, math.inf), (600, 600)])
def test_a_queues_limit_on_an_applications_age_is_read(yarn, limit_s, lifetime_s):
    yarn.show(yarn.node("a"), scheduler=capacity(maxApplicationLifetime=limit_s))
    cluster = yarn.cluster()
    cluster.nodes()
    assert cluster.application_lifetime_s("default") == lifetime_s


def fair():
    whole = vector(16, 64, 8192)
    common = {"clusterResources": whole, "maxResources": whole, "usedResources": vector(4, 3, 99)}
    parent = {"maxResources": vector(6, 64, 8192), "demandResources": vector(8, 5, 199)}
    leaf = {"queueName": "root.ml.small", **common}
    parent = {"queueName": "root.ml", **common, **parent, "childQueues": {"queue": [leaf]}}
    others = {"queueName": "root.default", **common}
    return {
        "rootQueue": {"queueName": "root", **common, "childQueues": {"queue": [others, parent]}}
    }


def test_a_fair_queue_has_its_parents_ceiling(yarn):
    yarn.show(yarn.node("a"), scheduler=fair())
    cluster = yarn.cluster(queues={"default": Queue(), "small": Queue(yarn_queue="ml.small")})
    cluster.nodes()
    assert cluster.headroom("user1") == {"small": Resources(2, UNLIMITED, UNLIMITED)}


def test_a_fair_queues_limit_is_explained():
    def explain(queue):
        reply = {"scheduler": {"schedulerInfo": fair()}}
        return pending.explain({"state": "RUNNING", "queue": queue}, reply, Resources(8, 4, 200))

    assert explain("root.ml.small").startswith("YARN queue root.ml may hold at most 6 GPUs")
    assert explain("root.default") == ""


def test_a_nodes_model_is_what_all_its_gpus_share_in_each_shape():
    a100 = {"productName": "A100", "gpuMemoryUsage": {"totalMemoryMiB": 81053}}
    t4 = {"productName": "T4", "gpuMemoryUsage": {"totalMemoryMiB": 15400}}
    h100 = {"product_name": "H100", "fb_memory_usage": {"free": "81420 MiB", "used": "10 MiB"}}
    assert model_in({"gpuDeviceInformation": {"gpus": [a100, a100]}}) == ("A100", 81920, True)
    assert model_in({"gpuDeviceInformation": {"gpus": [a100, t4]}}) == ("", 16384, True)
    assert model_in({"gpuDeviceInformation": {"gpu": [h100]}}) == ("H100", 81920, True)
    assert model_in({"gpuDeviceInformation": None}) == model_in({}) == ("", 0, False)
    # With `allowed-gpu-devices`, the plugin lists its GPUs but does not describe them.
    assert model_in({"totalGpuDevices": [{"index": 1, "minorNumber": 1}]}) == ("", 0, True)
