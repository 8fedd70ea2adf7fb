"""How long an attempt will take to reach its last step. Pure."""

import math

from yarn_gpu.v1.checkpoint_pb2 import Progress

_LONGEST_S = 10**10


class EtaEstimator:
    """Estimates the time left from the mean time of a step, with saves but without start-up."""

    def __init__(self) -> None:
        self._first: tuple[float, int] | None = None
        self._step = 0
        self.step_s = 0.0

    def follow(self, step: int, now_s: float) -> None:
        if step == self._step:
            return
        if self._first is None or step < self._step:
            self._first, self.step_s = (now_s, step) if step else None, 0
        else:
            self.step_s = (now_s - self._first[0]) / (step - self._first[1])
        self._step = step

    def estimate(self, progress: Progress) -> None:
        progress.ClearField("time_left")
        if (left_s := (progress.total_steps - self._step) * self.step_s) > 0:
            progress.time_left.FromSeconds(math.ceil(min(left_s, _LONGEST_S)))
