"""When a master speaks to its scheduler."""

from yarn_gpu.protocol import leases
from yarn_gpu.protocol.rpc.calls import Outbox
from yarn_gpu.v1.master_pb2 import AllocationReport, SyncAllocationRequest


class Pacer:
    """Sends a changed report at once. On a large cluster, mere progress waits for a heartbeat."""

    def __init__(self, outbox: Outbox[SyncAllocationRequest]) -> None:
        self._outbox = outbox
        self._news = AllocationReport()

    def follow(self, heartbeat_s: float) -> None:
        """Use the interval that the scheduler asks for, within what the leases allow."""
        asked_s = min(heartbeat_s, leases.SLOWEST_HEARTBEAT_S)
        self._outbox.heartbeat_s = max(leases.HEARTBEAT_S, asked_s)

    def changed(self, report: AllocationReport) -> None:
        before, self._news = self._news, _news_in(report)
        if self._news != before or self._outbox.heartbeat_s == leases.HEARTBEAT_S:
            self._outbox.changed()


def _news_in(report: AllocationReport) -> AllocationReport:
    news = AllocationReport()
    news.CopyFrom(report)
    news.ClearField("gpu_use")
    if news.HasField("training"):
        news.training.ClearField("progress")
        news.training.ClearField("kept_files")
    return news
