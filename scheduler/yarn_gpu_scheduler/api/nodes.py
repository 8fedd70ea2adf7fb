"""The public API's calls on nodes."""

from typing import Any

from yarn_gpu.base.units import format_duration
from yarn_gpu.v1 import api_pb2 as api
from yarn_gpu_scheduler.access.authentication import caller_of
from yarn_gpu_scheduler.api.paging import decode_token, next_page_token, page_size
from yarn_gpu_scheduler.engine import drains, wire
from yarn_gpu_scheduler.engine.engine import Engine


class NodesApi:
    """Lists, drains and undrains nodes."""

    def __init__(self, engine: Engine, simulated_gpus: bool) -> None:
        self._engine = engine
        self._simulated_gpus = simulated_gpus

    async def DrainNode(self, request: api.DrainNodeRequest, context: Any) -> api.DrainNodeResponse:
        wall_s = request.drain_time.seconds if request.HasField("drain_time") else None
        operator = caller_of(context).name
        name = drains.drain(self._engine, request.node, request.reason, operator, wall_s)
        return api.DrainNodeResponse(node=self._message(name))

    async def UndrainNode(
        self, request: api.UndrainNodeRequest, context: Any
    ) -> api.UndrainNodeResponse:
        name = drains.undrain(self._engine, request.node)
        return api.UndrainNodeResponse(node=self._message(name))

    async def ListNodes(self, request: api.ListNodesRequest, context: Any) -> api.ListNodesResponse:
        size = page_size(request.page_size)
        after = decode_token(request.page_token, str) if request.page_token else ""
        names = sorted(name for name in self._engine.node_names() if name > after)
        token = next_page_token(names, size)
        return api.ListNodesResponse(nodes=map(self._message, names[:size]), next_page_token=token)

    def _message(self, name: str) -> api.Node:
        status = self._engine.node_status(name)
        node = api.Node(
            name=name,
            state=api.NodeState.Value(f"NODE_STATE_{status.state}"),
            message=status.message,
            simulated=self._simulated_gpus,
            job_ids=status.job_ids,
        )
        if window := self._engine.planned_drain(name):
            clock = self._engine.clock
            node.drain_time.FromSeconds(round(clock.to_wall_s(window.at_s)))
            left = format_duration(max(0, round(window.at_s - clock.now_s())))
            when = f"{node.drain_time.ToDatetime():%Y-%m-%d %H:%M:%S} UTC, in {left}"
            node.message = f"{node.message} It will be drained at {when}: {window.reason}".lstrip()
        if facts := self._engine.nodes.get(name):
            node.total.CopyFrom(wire.resources_to_proto(facts.total))
            node.reserved.CopyFrom(wire.resources_to_proto(status.reserved))
            node.other_use.CopyFrom(wire.resources_to_proto(status.other_use))
            node.free.CopyFrom(wire.resources_to_proto(status.free))
            node.rack, node.label = facts.rack, facts.label
            node.gpu_model, node.gpu_memory_mib = facts.gpu_model, facts.gpu_memory_mib
        return node
