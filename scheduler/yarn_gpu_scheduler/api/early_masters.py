"""The call with which an early master waits for its job to be admitted."""

from typing import Any

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.protocol.node_names import is_node
from yarn_gpu.protocol.rpc.server import token_of
from yarn_gpu.protocol.rpc.status import abort
from yarn_gpu.v1 import early_master_pb2 as pb
from yarn_gpu.v1.early_master_pb2_grpc import (
    EarlyMasterServiceServicer,
)
from yarn_gpu_scheduler.core.model.events import AllocationId
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.reconcile.early_masters import EarlyMasters
from yarn_gpu_scheduler.state.identity import Identity


class EarlyMastersApi(EarlyMasterServiceServicer):
    """Holds an early master's call, and gives it a master's token once its job is admitted."""

    def __init__(self, engine: Engine, identity: Identity, early: EarlyMasters) -> None:
        self._engine, self._identity, self._early = engine, identity, early

    def admits(self, token: str) -> bool:
        name = self._identity.allocation_of(token, early=True)
        return bool(name and (self._early.expects(name) or self._engine.live(name)))

    async def AwaitAllocation(
        self, request: pb.AwaitAllocationRequest, context: Any
    ) -> pb.AwaitAllocationResponse:
        name = self._identity.allocation_of(token_of(context.invocation_metadata()), early=True)
        node = next(
            (node for node in self._engine.cluster.total if is_node(request.node, node)), ""
        )
        held = name and await self._early.hold(name, request.application_id, node)
        if name and self._serves(name, request.application_id):
            return pb.AwaitAllocationResponse(token=self._identity.master_token(name))
        if not held:
            await abort(context, YarnGpuError("It is no longer wanted.", reason="UNAUTHENTICATED"))
        return pb.AwaitAllocationResponse()

    def _serves(self, name: AllocationId, application_id: str) -> bool:
        """Whether the journal gives this application to the allocation.

        The answer rests on the journal alone, so it survives a restart of the scheduler.
        """
        live = self._engine.live(name)
        return bool(live and application_id and live[1].application_id == application_id)
