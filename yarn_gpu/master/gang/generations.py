"""The gangs of one allocation, which run one after another in the same containers. Pure."""

import functools

from yarn_gpu.master.gang import events as ev
from yarn_gpu.master.gang.gang import Gang
from yarn_gpu.v1.master_pb2 import ClaimAllocationResponse


class Generations:
    """Passes events to the current gang, and replaces it when the job restarts in place.

    Each use of the containers is a generation, which the protocol calls a `round`.
    """

    def __init__(
        self,
        claim: ClaimAllocationResponse,
        now_s: float,
        save_every_s: float | None = None,
        address: str = "",
    ) -> None:
        self._new_gang = functools.partial(Gang, claim, save_every_s, address)
        self.gang = self._new_gang(now_s)

    def has_called(self, worker: int) -> bool:
        return self.gang.has_called(worker)

    def handle(self, event: ev.Event, now_s: float) -> list[ev.Instruction]:
        instructions = self.gang.handle(event, now_s)
        if not (instructions and self.gang.restarts_in_place):
            return instructions
        # Orders and reports are read only when they are sent, so the old gang's are dropped.
        self.gang = self._new_gang(now_s, before=self.gang)
        return [ev.ReopenFolder(), *self.gang.handle(ev.TimePassed(), now_s)]
