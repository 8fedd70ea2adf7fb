"""Notices TensorFlow workers that only serve a chief which has finished. Pure.

With parameter servers, a worker runs a loop of its own or else serves the chief for ever, depending
on the script. So it counts as a member, but the job does not wait for it without end.
"""

import math
from collections.abc import Sequence

from yarn_gpu.base.units import format_duration
from yarn_gpu.master.gang.workers import WorkerState
from yarn_gpu.v1.spec_pb2 import LAUNCHER_TENSORFLOW, JobSpec
from yarn_gpu.v1.worker_pb2 import WORKER_PHASE_SUCCEEDED

SERVING_WAIT_S = 30.0
SERVING_WARNING = (
    f"Its workers were stopped {format_duration(SERVING_WAIT_S)} after the chief had finished. Set "
    "`helper: true` for the role worker to stop them at once, or `helper: false` to wait for them."
)


class ServingWorkers:
    """Applies only to a job with a chief and a ps, whose role `worker` does not set `helper`."""

    def __init__(self, spec: JobSpec, members: Sequence[WorkerState]) -> None:
        roles = {role.name: role for role in spec.roles}
        self._applies = (
            spec.launcher == LAUNCHER_TENSORFLOW
            and {"chief", "ps", "worker"} <= roles.keys()
            and not (roles["worker"].HasField("helper") or roles["chief"].helper)
        )
        self._others = [member for member in members if member.slot.role != "worker"]
        self._due_s = math.inf

    def are_overdue(self, now_s: float) -> bool:
        if self._applies and all(map(_has_finished, self._others)):
            self._due_s = min(self._due_s, now_s + SERVING_WAIT_S)
        return now_s >= self._due_s


def _has_finished(worker: WorkerState) -> bool:
    return worker.report.phase == WORKER_PHASE_SUCCEEDED and not worker.report.stopped
