import socket
from pathlib import Path

import pytest
from web_servers import vector

from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu.hadoop.conf import HadoopConf
from yarn_gpu_scheduler.core.model.resources import Resources
from yarn_gpu_scheduler.hadoop import queues
from yarn_gpu_scheduler.hadoop.resource_manager import (
    UNLIMITED,
    Limits,
    ResourceManager,
    YarnApplication,
    YarnNode,
)

RM = "yarn.resourcemanager"
APP = "application_1_0001"
GANG = Resources(8, 4, 2048)


@pytest.fixture
def silent():
    """An address that accepts connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}"


def configured(values, **options):
    return ResourceManager(HadoopConf(Path("/conf"), values), **options)


def client(server, values=None):
    return configured({f"{RM}.webapp.address": server.address, **(values or {})})


NODE = {
    "id": "n1:45454",
    "nodeHostName": "n1",
    "state": "RUNNING",
    "usedResource": vector(3, 2, 1024),
    "availableResource": vector(1, 14, 7168),
}
N1 = YarnNode("n1", total=Resources(4, 16, 8192), used=Resources(3, 2, 1024))
ONE_NODE = {"nodes": {"nodes": {"node": [NODE]}}}


@pytest.mark.parametrize(
    "listing",
    [
        NODE,
        [{**NODE, "totalResource": vector(4, 16, 8192), "usedResource": vector(0, 0, 0)}],
        [{"id": "n1:1", "nodeHostName": "n1", "state": "LOST"}, NODE],
    ],
)
def test_running_nodes_are_read_in_each_shape(serve, listing):
    assert client(serve({"nodes": {"nodes": {"node": listing}}})).nodes() == [N1]


@pytest.mark.parametrize("labels", [["a100"], "a100"])
def test_a_node_has_its_rack_and_label(serve, labels):
    listing = {**NODE, "rack": "/r2", "nodeLabels": labels}
    [node] = client(serve({"nodes": {"nodes": {"node": listing}}})).nodes()
    assert (node.rack, node.label) == ("/r2", "a100")


def test_a_name_has_a_port_only_where_yarn_wants_one(serve):
    manager = client(serve(ONE_NODE), {"yarn.scheduler.include-port-in-node-name": "true"})
    assert [node.name for node in manager.nodes()] == ["n1:45454"]


@pytest.mark.parametrize("reply", [{}, {"apps": None}, {"apps": {}}, {"apps": {"app": []}}])
def test_no_applications_in_each_shape(serve, reply):
    assert client(serve({"apps": reply})).applications("ours") == []


def test_applications_are_the_unfinished_ones_with_the_tag(serve):
    ours = {"id": APP, "state": "ACCEPTED", "applicationTags": "job-1,ours", "queue": "default"}
    listing = [ours, {**ours, "state": "KILLED"}, {**ours, "applicationTags": ""}]
    server = serve({"apps": {"apps": {"app": listing}}})
    assert client(server).applications("Ours") == [
        YarnApplication(APP, "ACCEPTED", frozenset({"job-1", "ours"}), "default", "")
    ]
    assert server.queries[0]["applicationTags"] == ["ours"]


def test_an_application_that_the_list_hides_is_looked_up(serve):
    def app(name, state):
        return {"id": name, "state": state, "applicationTags": "ours"}

    pages = {
        "apps": {"apps": {"app": [app("listed", "RUNNING")]}},
        "apps/hidden": {"app": app("hidden", "ACCEPTED")},
        "apps/ended": {"app": app("ended", "KILLED")},
        "apps/unknown": (404, "app with id: unknown not found"),
    }
    server = serve(pages)
    manager = configured({f"{RM}.webapp.address": server.address}, user="gpus")
    found = manager.applications("ours", {"listed", "hidden", "ended", "unknown"})
    assert [each.id for each in found] == ["listed", "hidden"]
    assert [query["user.name"] for query in server.queries] == [["gpus"]] * 4


def test_an_application_is_gone_only_if_yarn_says_so(serve):
    manager = client(
        serve(
            {
                "apps/a": {"app": {"id": "a", "state": "FAILED", "diagnostics": "no space\n"}},
                "apps/b": (404, '{"RemoteException": {"message": "app with id: b not found"}}'),
            }
        )
    )
    assert manager.application("a") == YarnApplication("a", "FAILED", frozenset(), "", "no space")
    assert manager.application("b") is None
    with pytest.raises(YarnGpuError, match="HTTP 404"):
        manager.application("c")


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((307, ""), "it is a standby"),
        ((200, "This is standby RM."), "not an active ResourceManager's"),
        ((200, "[]"), "not an active ResourceManager's"),
        ((401, ""), "it refuses our credentials"),
        ((500, ""), "HTTP 500"),
    ],
)
def test_a_failure_names_the_address_and_the_cause(serve, reply, cause):
    server = serve({"nodes": reply})
    with pytest.raises(YarnGpuError, match=f"{server.address} .*{cause}") as raised:
        client(server).nodes()
    assert raised.value.reason == "RESOURCE_MANAGER_UNREACHABLE"


def test_the_active_resource_manager_is_found_and_remembered(serve, silent):
    standby, active = serve({"nodes": (307, "")}), serve(ONE_NODE)
    addresses = {"a": silent, "b": standby.address, "c": active.address}
    values = {f"{RM}.webapp.address.{name}": address for name, address in addresses.items()}
    values |= {f"{RM}.ha.enabled": "true", f"{RM}.ha.rm-ids": "a, b, c"}
    manager = configured(values, timeout_s=1)
    assert manager.nodes() == manager.nodes() == [N1]
    assert len(standby.queries) == 1


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_standby_that_redirects_is_not_taken_for_the_active_one(serve, host):
    active = serve(ONE_NODE)
    standby = serve({"nodes": (307, f"{host}:{active.server_port}")})
    values = {f"{RM}.webapp.address.a": standby.address, f"{RM}.webapp.address.b": active.address}
    manager = configured(values | {f"{RM}.ha.enabled": "true", f"{RM}.ha.rm-ids": "a,b"})
    assert (manager.nodes(), manager.active_url) == ([N1], f"http://{active.address}")


def test_a_standby_is_followed_and_a_proxy_is_not(serve, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://{serve({}).address}")
    monkeypatch.setenv("no_proxy", "")
    assert client(serve({"nodes": (307, serve(ONE_NODE).address)})).nodes() == [N1]


@pytest.mark.parametrize(
    ("values", "url"),
    [
        ({}, "http://127.0.0.1:8088"),
        ({f"{RM}.hostname": "rm"}, "http://rm:8088"),
        ({f"{RM}.hostname": "rm", f"{RM}.webapp.address": "0.0.0.0:80"}, "http://rm:80"),
        ({f"{RM}.hostname": "rm", "yarn.http.policy": "HTTPS_ONLY"}, "https://rm:8090"),
        (
            {f"{RM}.ha.enabled": "true", f"{RM}.ha.rm-ids": "a", f"{RM}.hostname.a": "rm-a"},
            "http://rm-a:8088",
        ),
    ],
)
def test_addresses_follow_hadoops_defaults(values, url):
    assert configured(values).urls == [url]


def test_high_availability_without_ids_is_refused():
    with pytest.raises(BadInputError, match="rm-ids"):
        configured({f"{RM}.ha.enabled": "true"})


def test_limits_come_from_the_configuration():
    stock = configured({})
    assert stock.limits() == Limits(Resources(0, 1, 1024), Resources(UNLIMITED, 4, 8192))
    assert not stock.counts_gpus
    site = configured(
        {
            "yarn.resource-types": "yarn.io/fpga, yarn.io/gpu",
            "yarn.resource-types.yarn.io/gpu.maximum-allocation": "8",
            "yarn.resource-types.vcores.maximum-allocation": "64",
            "yarn.scheduler.maximum-allocation-vcores": "16",
            "yarn.scheduler.minimum-allocation-mb": "128",
        }
    )
    assert site.limits() == Limits(Resources(0, 1, 128), Resources(8, 64, 8192))
    assert site.counts_gpus


def explanation(serve, app=None, leaf=None, parent=None):
    """Ann's application has its master and one of two workers, in the queue root.ml.small."""
    held = vector(4, 3, 1536)
    usage = {"used": held, "amUsed": vector(0, 1, 512)}
    app = {
        "state": "RUNNING",
        "user": "ann",
        "queue": "root.ml.small",
        "resourceInfo": {"resourceUsagesByPartition": [usage]},
        **(app or {}),
    }
    user = {"username": "ann", "resourcesUsed": held, "userResourceLimit": vector(2, 8, 16384)}
    leaf = {
        "queueName": "small",
        "absoluteCapacity": 25.0,
        "userLimitFactor": 100.0,
        "users": {"user": user},
        **(leaf or {}),
    }
    parent = {"queueName": "ml", "resourcesUsed": held, "queues": {"queue": leaf}, **(parent or {})}
    root = {"queueName": "root", "queues": {"queue": [{"queueName": "default"}, parent]}}
    replies = {f"apps/{APP}": {"app": app}, "scheduler": {"scheduler": {"schedulerInfo": root}}}
    return client(serve(replies), {"yarn.resource-types": "yarn.io/gpu"}).explain_pending(APP, GANG)


@pytest.mark.parametrize("queue", ["root.ml.small", "small"])
def test_a_user_limit_is_explained(serve, queue):
    assert explanation(serve, app={"queue": queue}, leaf={"userLimitFactor": 1.0}) == (
        "YARN queue root.ml.small limits user ann to 2 GPUs, and ann holds 4 GPUs while this job "
        "still needs 4 GPUs, 2 CPUs and 1GiB of memory; "
        "raise yarn.scheduler.capacity.root.ml.small.user-limit-factor (now 1)."
    )


def test_a_parent_queues_maximum_is_explained(serve):
    parent = {"maxCapacity": 50.0, "maxEffectiveCapacity": vector(6, 16, 32768)}
    assert explanation(serve, parent=parent) == (
        "YARN queue root.ml may hold at most 6 GPUs, and holds 4 GPUs while this job still needs "
        "4 GPUs, 2 CPUs and 1GiB of memory; "
        "raise yarn.scheduler.capacity.root.ml.maximum-capacity (now 50%)."
    )


def test_the_masters_share_is_explained(serve):
    diagnostics = (
        "Queue's AM resource limit exceeded.  Details : AM Partition = <DEFAULT_PARTITION>; "
        "AM Resource Request = <memory:1024, vCores:1>; "
        "Queue Resource Limit for AM = <memory:2048, vCores:3, yarn.io/gpu: 1>; "
        "Queue AM Resource Usage = <memory:2048, vCores:2>; "
    )
    assert explanation(serve, app={"state": "ACCEPTED", "diagnostics": diagnostics}) == (
        "YARN queue root.ml.small lets the masters of all applications hold 2GiB of memory, its "
        "masters hold 2GiB of memory and this one needs 1GiB of memory; wait, or raise "
        "yarn.scheduler.capacity.root.ml.small.maximum-am-resource-percent."
    )


def test_no_cause_is_made_up(serve):
    assert explanation(serve) == ""
    assert explanation(serve, app={"queue": "elsewhere"}) == ""
    assert explanation(serve, app={"state": "KILLED"}, leaf={"userLimitFactor": 1.0}) == ""
    assert explanation(serve, leaf={"userLimitFactor": None}) == ""
    assert client(serve({})).explain_pending(APP, GANG) == ""


@pytest.mark.parametrize(
    ("leaf", "parent", "room"),
    [
        ({}, {}, None),
        ({}, {"maxCapacity": 50.0}, Resources(6, 54, UNLIMITED)),
        # Her limit, and one more container, less what she holds.
        ({"userLimitFactor": 2.0}, {}, Resources(8 + 4 - 5, 32 + 16 - 6, 2048 + 4096 - 100)),
        ({"userLimitFactor": 2.0}, {"maxCapacity": 50.0}, Resources(6, 42, 6044)),
    ],
)
def test_a_queues_headroom_is_the_least_that_any_limit_leaves(serve, leaf, parent, room):
    users = [{"username": name, "resourcesUsed": vector(5, 6, 100)} for name in ("bob", "ann")]
    leaf = {
        "queueName": "small",
        "absoluteCapacity": 12.5,
        "userLimitFactor": -1.0,
        "minEffectiveCapacity": vector(4, 16, 1024),
        "users": {"user": users},
    } | leaf
    parent = {
        "queueName": "ml",
        "resourcesUsed": vector(10, 10, 200),
        "maxEffectiveCapacity": vector(16, 64, 0),
        "queues": {"queue": leaf},
    } | parent
    root = {"queueName": "root", "queues": {"queue": parent}}
    reply, container = {"scheduler": {"schedulerInfo": root}}, Resources(4, 16, 4096)
    assert queues.headroom(reply, "small", "ann", container) == room
    assert queues.headroom(reply, "elsewhere", "ann", container) is None


def test_the_fair_scheduler_rounds_to_its_own_step():
    values = {
        f"{RM}.scheduler.class": "a.b.FairScheduler",
        "yarn.scheduler.minimum-allocation-mb": "0",
    }
    assert configured(values).limits().minimum == Resources(0, 1, 1024)
    values["yarn.resource-types.memory-mb.increment-allocation"] = "512"
    values["yarn.scheduler.minimum-allocation-mb"] = "600"
    assert configured(values).limits().minimum == Resources(0, 1, 1024)
