"""When each job next needs attention."""

import heapq
import math
from collections.abc import Iterator


class Timers:
    """Keeps one timer for each job. Setting a job's timer again replaces it."""

    def __init__(self) -> None:
        self._at_s: dict[str, float] = {}
        self._heap: list[tuple[float, str]] = []

    def set(self, job_id: str, at_s: float) -> None:
        if at_s == math.inf:
            self._at_s.pop(job_id, None)
        elif self._at_s.get(job_id) != at_s:
            self._at_s[job_id] = at_s
            heapq.heappush(self._heap, (at_s, job_id))
            if len(self._heap) > 64 + 4 * len(self._at_s):
                self._heap = sorted((at_s, job_id) for job_id, at_s in self._at_s.items())

    def bring_forward(self, job_id: str, at_s: float) -> None:
        self.set(job_id, min(at_s, self._at_s.get(job_id, math.inf)))

    def next_s(self) -> float:
        heap = self._heap
        while heap and self._at_s.get(heap[0][1]) != heap[0][0]:
            heapq.heappop(heap)
        return heap[0][0] if heap else math.inf

    def due(self, now_s: float) -> Iterator[str]:
        while self.next_s() <= now_s:
            _, job_id = heapq.heappop(self._heap)
            del self._at_s[job_id]
            yield job_id
