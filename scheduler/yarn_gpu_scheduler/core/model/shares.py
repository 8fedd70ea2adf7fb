"""How much GPU time each user has had lately, and how much weight each has."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from yarn_gpu_scheduler.core.model.jobs import Attempt, Job

DEFAULT_HALF_LIFE_S = 7 * 24 * 3600


class Use(NamedTuple):
    """One attempt's use of GPUs."""

    owner: str
    gpus: int
    start_s: float
    end_s: float


@dataclass(slots=True)
class _Account:
    """One user's recent GPU time at the moment `at_s`, and the GPUs that are adding to it."""

    gpu_s: float = 0
    at_s: float = -math.inf
    gpus: int = 0
    # The GPUs of the user's placed jobs. A job with no GPU counts as one.
    placed: int = 0


class Shares:
    """Counts each user's GPU time, with older use counting for less.

    Like the journal's usage, it counts an attempt from the start of its ranks until they are gone.
    """

    def __init__(
        self,
        half_life_s: float = DEFAULT_HALF_LIFE_S,
        weights: Mapping[str, float] | None = None,
        earlier: Iterable[Use] = (),
    ) -> None:
        self._lifetime_s = half_life_s / math.log(2)
        self._weights = weights or {}
        self._accounts: dict[str, _Account] = defaultdict(_Account)
        # By job id, what each placed job adds to its owner's account.
        self._placed: dict[str, int] = {}
        self._running: dict[str, tuple[Attempt, int]] = {}
        for owner, gpus, start_s, end_s in earlier:
            self._change(owner, gpus, start_s)
            self._change(owner, -gpus, end_s)

    @property
    def users(self) -> Iterable[str]:
        return self._accounts.keys()

    def weight(self, user: str) -> float:
        return self._weights.get(user, 1)

    def gpu_s(self, user: str, now_s: float) -> float:
        """Returns the user's recent GPU time."""
        if not (account := self._accounts.get(user)):
            return 0
        passed_s = max(0, now_s - account.at_s)
        kept = account.gpu_s * math.exp(-passed_s / self._lifetime_s)
        return max(0, kept + account.gpus * self._worth_s(passed_s))

    def level(self, user: str, now_s: float) -> float:
        """Returns 1 plus the user's recent GPU time for their weight, which is never 0.

        A job counts for a second as soon as it is placed. So users with equal use take turns even
        within one event, and so do users whose jobs need no GPU.
        """
        placed = self._accounts[user].placed if user in self._accounts else 0
        return 1 + (self.gpu_s(user, now_s) + placed) / self.weight(user)

    def track(self, job: Job) -> None:
        """Updates the owner's account. Call it after every change to a job."""
        if not job.allocation and job.id not in self._placed:
            return
        account, gpus = self._accounts[job.owner], job.total().gpus
        account.placed -= self._placed.pop(job.id, 0)
        if job.allocation:
            self._placed[job.id] = max(1, gpus)
            account.placed += max(1, gpus)
        if job.id in self._running and (end_s := self._running[job.id][0].end_s) is not None:
            self._change(job.owner, -self._running.pop(job.id)[1], end_s)
        if job.attempt and job.id not in self._running:
            self._running[job.id] = (job.attempt, gpus)
            self._change(job.owner, gpus, job.attempt.start_s)

    def _change(self, user: str, gpus: int, since_s: float) -> None:
        """Adds GPUs to what the user has held since a moment, which may be any past one."""
        account = self._accounts[user]
        at_s = max(account.at_s, since_s)
        account.gpu_s = self.gpu_s(user, at_s) + gpus * self._worth_s(at_s - since_s)
        account.at_s, account.gpus = at_s, account.gpus + gpus

    def _worth_s(self, seconds: float) -> float:
        """Returns what it counts for to have held one GPU for the last `seconds`."""
        return -self._lifetime_s * math.expm1(-seconds / self._lifetime_s)
