"""The public API's calls on nodes."""

from typing import Any

from yarn_gpu.v1 import api_pb2 as api
from yarn_gpu_scheduler.access.callers import caller_of
from yarn_gpu_scheduler.api.paging import decode_token, encode_token, page_size
from yarn_gpu_scheduler.core.scheduler import Cluster
from yarn_gpu_scheduler.engine import drains, wire
from yarn_gpu_scheduler.engine.engine import Engine


def node_state(cluster: Cluster, name: str) -> str:
    state = cluster.health.condition(name).state
    return "DRAINING" if state == "DRAINED" and cluster.on_node.get(name) else state


class NodesApi:
    """Lists, drains and undrains nodes."""

    def __init__(self, engine: Engine, simulated_gpus: bool) -> None:
        self._engine = engine
        self._simulated_gpus = simulated_gpus

    async def DrainNode(self, request: api.DrainNodeRequest, context: Any) -> api.DrainNodeResponse:
        name = drains.drain(self._engine, request.node, request.reason, caller_of(context).name)
        return api.DrainNodeResponse(node=self._message(name))

    async def UndrainNode(
        self, request: api.UndrainNodeRequest, context: Any
    ) -> api.UndrainNodeResponse:
        name = drains.undrain(self._engine, request.node)
        return api.UndrainNodeResponse(node=self._message(name))

    async def ListNodes(self, request: api.ListNodesRequest, context: Any) -> api.ListNodesResponse:
        size = page_size(request.page_size)
        after = decode_token(request.page_token, str) if request.page_token else ""
        names = sorted(name for name in drains.node_names(self._engine) if name > after)
        token = encode_token(names[size - 1]) if len(names) > size else ""
        return api.ListNodesResponse(nodes=map(self._message, names[:size]), next_page_token=token)

    def _message(self, name: str) -> api.Node:
        cluster = self._engine.cluster
        node = api.Node(
            name=name,
            state=api.NodeState.Value(f"NODE_STATE_{node_state(cluster, name)}"),
            message=cluster.health.condition(name).message,
            simulated=self._simulated_gpus,
            job_ids=[
                reservation.job.id
                for reservation in cluster.on_node.get(name, ())
                if not reservation.nominated and name in reservation.job.allocations[-1].nodes
            ],
        )
        if facts := cluster.nodes.facts.get(name):
            node.total.CopyFrom(wire.resources_to_proto(facts.total))
            node.reserved.CopyFrom(wire.resources_to_proto(cluster.reserved(name)))
            node.other_use.CopyFrom(wire.resources_to_proto(cluster.other_use[name]))
            node.free.CopyFrom(wire.resources_to_proto(cluster.free(name)))
            node.rack, node.label = facts.rack, facts.label
            node.gpu_model, node.gpu_memory_mib = facts.gpu_model, facts.gpu_memory_mib
        return node
