"""The steps that a job's patterns, or its calls of `run.log(step=...)`, give in one attempt."""

from yarn_gpu.v1 import worker_pb2 as wire


class LoggedSteps:
    """Follows the steps of the lowest rank that gives any, since ranks' counts may differ."""

    def __init__(self) -> None:
        self.summary = wire.LoggedSteps()
        self._source: tuple[int, bool] | None = None

    def add(self, source: tuple[int, bool], step: int) -> None:
        if self._source is None or source < self._source:
            self._source = source
            self.summary.Clear()
        if source == self._source:
            summary = self.summary
            # A progress bar draws 0 before it learns where the job resumes, so 0 is not a start.
            summary.first = summary.first or step
            summary.went_back |= step < summary.last
            summary.last = step
