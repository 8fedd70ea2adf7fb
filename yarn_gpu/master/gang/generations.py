"""One allocation's gangs, one after another in the same containers. Pure."""

from yarn_gpu.master.gang import events as ev
from yarn_gpu.master.gang.gang import Gang
from yarn_gpu.v1.master_pb2 import AllocationReport, ClaimAllocationResponse
from yarn_gpu.v1.worker_pb2 import WorkerOrder


class Generations:
    def __init__(
        self,
        claim: ClaimAllocationResponse,
        now_s: float,
        save_every_s: float | None = None,
        address: str = "",
    ) -> None:
        self._settings = (claim, save_every_s, address)
        self.gang = Gang(*self._settings, now_s)

    @property
    def report(self) -> AllocationReport:
        return self.gang.report

    def order_for(self, worker: int) -> WorkerOrder:
        return self.gang.order_for(worker)

    def handle(self, event: ev.Event, now_s: float) -> list[ev.Instruction]:
        instructions = self.gang.handle(event, now_s)
        if not (instructions and self.gang.restarts):
            return instructions
        # Orders and reports are read only when they are sent, so the old gang's last never leave.
        before, self.gang = self.gang, Gang(*self._settings, now_s)
        self.gang.follow(before)
        return [ev.ReopenFolder(), *self.gang.handle(ev.TimePassed(), now_s)]
