"""What an elastic job holds above its smallest size, which any other job may take."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from yarn_gpu_scheduler.core.model.resources import Resources


@dataclass(frozen=True, slots=True)
class Surplus:
    """The workers of an elastic job's allocation, as other jobs see them.

    No worker is special: any of them can go, as long as enough others stay.
    """

    size: Resources
    min_workers: int
    # The workers on each node with which the job goes on.
    kept: Counter[str]
    # The workers on each node that it gives up in the stop that is under way.
    given: Counter[str]

    @property
    def workers(self) -> int:
        """How many more workers the job can give up."""
        return max(0, self.kept.total() - self.min_workers)

    @property
    def total(self) -> Resources:
        """All that the job is giving up, and can still give up."""
        return self.size.times(self.given.total() + self.workers)

    @property
    def freed_in_all(self) -> Resources:
        """What the stop that is under way frees on all nodes."""
        return self.size.times(self.given.total())

    def freed(self, node: str) -> Resources:
        """Returns what the node gains from the stop that is under way."""
        return self.size.times(self.given[node])

    def at_most(self, node: str) -> Resources:
        """Returns what the node gains if the job gives up as many workers there as it can."""
        return self.size.times(self.given[node] + min(self.kept[node], self.workers))

    def last(self, count: int) -> Counter[str]:
        """Returns the last `count` of the workers that are kept."""
        return Counter(list(self.kept.elements())[::-1][:count])

    def surely(self, node: str) -> Resources:
        """Returns a gain of the node that does not depend on what the job gives up elsewhere."""
        return self.size.times(self.given[node] + self.last(self.workers)[node])

    def after_giving(self, workers: Mapping[str, int]) -> "Surplus":
        return replace(self, kept=self.kept - Counter(workers), given=self.given + Counter(workers))
