"""Which nodes take no workers or have lost GPUs, and why."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from yarn_gpu.base.units import counted, format_duration
from yarn_gpu_scheduler.core.cluster.maintenance import Maintenance
from yarn_gpu_scheduler.core.model.events import NodeReport, SaveHealth
from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.core.model.node_health import NodeHealth, TimedCondition, Window
from yarn_gpu_scheduler.core.model.resources import NOTHING, Resources

# A node is avoided after this many jobs in a row have failed on it.
STRIKES = 3
FIRST_AVOIDANCE_S = 600
_MAX_AVOIDANCE_S = 4 * 3600
# Only a worker can tell that a GPU is usable again, so one is allowed to try after this time.
UNFIT_GPUS_S = 600
# A node that has gone or has lost GPUs is reported as such for this long.
REMEMBERED_S = 24 * 3600


class NodeCondition(NamedTuple):
    """A node's health, and the reason that users are shown for it."""

    state: Literal["READY", "DEGRADED", "AVOIDED", "DRAINED", "DOWN"]
    message: str = ""

    @property
    def closed(self) -> bool:
        return self.state not in ("READY", "DEGRADED")


READY = NodeCondition("READY")


class Health:
    """Tracks which nodes are down, drained, avoided or short of GPUs.

    The journal stores the drains, and a record of each node that has a problem or a planned drain.
    """

    def __init__(self, drains: Mapping[str, str], saved: Mapping[str, NodeHealth]) -> None:
        self.drains = dict(drains)
        self.maintenance = Maintenance()
        # The health of some node has changed since `Cluster.see` last ran.
        self.changed = False
        self.reports: dict[str, NodeReport] = {}
        # By node: YARN no longer lists it, reports fewer GPUs than before, or a worker has found
        # some of its GPUs unfit.
        self._gone: dict[str, TimedCondition] = {}
        self._shrunk: dict[str, TimedCondition] = {}
        self._unfit: dict[str, TimedCondition] = {}
        # For each node, why its GPUs may be in use by a job that the scheduler does not know.
        self._withheld: Mapping[str, str] = {}
        # The nodes that take no workers for a while, because jobs keep failing there.
        self._avoided: dict[str, TimedCondition] = {}
        # For each node, the jobs that have failed there since its last healthy run. The inner key
        # says who is blamed, so that one cause counts once.
        self._strikes: dict[str, dict[str, str]] = defaultdict(dict)
        # How often each node has been avoided since its last healthy run.
        self._avoidances: dict[str, int] = defaultdict(int)
        # When the next timed condition expires.
        self.next_s = math.inf
        # The records that the journal has, and the nodes whose records may be out of date.
        self._saved = dict(saved)
        self._touched: set[str] = set()
        # After a restart, the first report is compared with these.
        self._last_seen = {
            name: NodeReport(name, record.total, label=record.label)
            for name, record in saved.items()
        }
        for name, record in saved.items():
            self._load(name, record)

    def _load(self, name: str, record: NodeHealth) -> None:
        conditions = (record.gone, record.shrunk, record.unfit, record.avoided)
        for by_node, timed in zip(self._timed, conditions, strict=True):
            if timed:
                by_node[name] = timed
                self.next_s = min(self.next_s, timed.until_s)
        if record.strikes:
            self._strikes[name] = record.strikes
        self._avoidances[name] = record.avoidances
        if record.window:
            self.maintenance.set(name, record.window)

    def take_unsaved(self) -> list[SaveHealth]:
        """Returns the records that have changed since the last call."""
        instructions = []
        for name in sorted(self._touched):
            report = self.reports.get(name) or self._last_seen.get(name) or NodeReport("", NOTHING)
            healthy = NodeHealth(report.total, report.label)
            record = replace(
                healthy,
                window=self.maintenance.windows.get(name),
                gone=self._gone.get(name),
                shrunk=self._shrunk.get(name),
                unfit=self._unfit.get(name),
                avoided=self._avoided.get(name),
                strikes=self._strikes.get(name, {}),
                avoidances=self._avoidances.get(name, 0),
            )
            before = self._saved.pop(name, healthy)
            if record != healthy:
                self._saved[name] = record
            if record != before:
                instructions.append(SaveHealth(name, self._saved.get(name)))
        self._touched.clear()
        return instructions

    @property
    def _timed(self) -> tuple[dict[str, TimedCondition], ...]:
        return self._gone, self._shrunk, self._unfit, self._avoided

    def see(self, reports: Iterable[NodeReport], now_s: float) -> None:
        before, self.reports = self.reports, {report.name: report for report in reports}
        self.changed |= not self.reports.keys() <= before.keys()
        if self._last_seen:
            before, self._last_seen, self.changed = self._last_seen, {}, True
        for name, last in before.items():
            report = self.reports.get(name)
            if report == last and name not in self._gone:
                continue
            if name in self._saved:
                self._touched.add(name)
            self.changed |= (
                name in self._gone or not report or replace(report, used=last.used) != last
            )
            if report is None:
                if name not in self._gone:
                    self._begin(self._gone, name, now_s + REMEMBERED_S, "YARN no longer lists it.")
                self.reports[name] = replace(last, used=Resources(), problem="")
                continue
            self._gone.pop(name, None)
            if report.problem:
                # YARN shows no resources for a node that it has lost.
                self.reports[name] = replace(report, total=last.total)
            elif report.total.gpus != last.total.gpus:
                max_gpus = self._shrunk.pop(name).gpus if name in self._shrunk else last.total.gpus
                if report.total.gpus < max_gpus:
                    message = f"It had {counted(max_gpus, 'GPU')}, and now has {report.total.gpus}."
                    self._begin(self._shrunk, name, now_s + REMEMBERED_S, message, max_gpus)

    def expire(self, now_s: float) -> None:
        kinds = self._timed
        for by_node in kinds:
            for name in [name for name, timed in by_node.items() if timed.until_s <= now_s]:
                del by_node[name]
                self._touched.add(name)
                if by_node is self._gone:
                    self.reports.pop(name, None)
                    self._last_seen.pop(name, None)
                    self._clear(name)
        self.next_s = min((s.until_s for kind in kinds for s in kind.values()), default=math.inf)
        self.changed = True

    def condition(self, name: str) -> NodeCondition:
        if reason := self.drains.get(name):
            return NodeCondition("DRAINED", reason)
        if name in self._gone or name not in self.reports:
            return NodeCondition("DOWN", "YARN no longer lists it.")
        if problem := self.reports[name].problem:
            return NodeCondition("DOWN", problem)
        if name in self._avoided:
            return NodeCondition("AVOIDED", self._avoided[name].message)
        if name in self._withheld and self.reports[name].total.gpus:
            return NodeCondition("DEGRADED", self._withheld[name])
        if name in self._shrunk or name in self._unfit:
            by_node = (kind[name] for kind in (self._shrunk, self._unfit) if name in kind)
            return NodeCondition("DEGRADED", " ".join(timed.message for timed in by_node))
        return READY

    def lost_gpus(self, name: str) -> int:
        if name in self._withheld and name in self.reports:
            return self.reports[name].total.gpus
        return self._unfit[name].gpus if name in self._unfit else 0

    def withhold_gpus(self, reasons: Mapping[str, str]) -> None:
        self._withheld, self.changed = reasons, True

    def drain(self, name: str, reason: str) -> None:
        """Drains the node. An empty reason undrains it, and clears its other problems too."""
        self.plan_drain(name, None)
        if reason:
            self.drains[name] = reason
        else:
            for known in (self.drains, self._shrunk, self._unfit, self._avoided):
                known.pop(name, None)
            self._clear(name)
        self.changed = True

    def plan_drain(self, name: str, window: Window | None) -> None:
        self.maintenance.set(name, window)
        self._touched.add(name)

    def lose_gpus(self, name: str, count: int, problems: str, now_s: float) -> None:
        # A later report of the same problem must not keep postponing the next try.
        if count > self.lost_gpus(name):
            message = f"{counted(count, 'GPU')} cannot be used: {problems}."
            self._begin(self._unfit, name, now_s + UNFIT_GPUS_S, message, count)

    def lose_all_gpus(self, name: str, problems: str, now_s: float) -> None:
        """Keeps jobs off all of the GPUs, since YARN's plugin would grant the unfit one again."""
        count = self.reports[name].total.gpus
        if count > self.lost_gpus(name):
            message = (
                f"It takes no job that needs GPUs, since YARN would grant one that is unfit: "
                f"{problems}. Fix that, or leave the GPU out of the node's "
                "yarn.nodemanager.resource-plugins.gpu.allowed-gpu-devices."
            )
            self._begin(self._unfit, name, now_s + UNFIT_GPUS_S, message, count)

    def is_suspect(self, name: str, job: Job) -> bool:
        """Whether another job has failed on the node since its last healthy run."""
        return any(other != job.id for other in self._strikes.get(name, {}).values())

    def failed(self, job: Job, name: str, *, own_fault: bool, now_s: float) -> None:
        """Records that the job failed on the node. Call it before `failed_on` has that node."""
        if set(job.retry.failed_on) - {name}:
            # The job fails on several nodes, so its failures say nothing about any of them.
            self._withdraw(job)
        else:
            # A broken script that one user submits again and again counts as one failure.
            self._strike(name, f"user {job.owner}" if own_fault else job.id, job, now_s)

    def went_well(self, job: Job, names: Sequence[str], now_s: float) -> None:
        if self._strikes:
            for name in names:
                self._clear(name)
        # The job's script works, so the nodes on which it failed earlier were at fault.
        for name in sorted(set(job.retry.failed_on) - set(names)):
            self._strike(name, job.id, job, now_s)

    def _strike(self, name: str, key: str, job: Job, now_s: float) -> None:
        strikes = {k: other for k, other in self._strikes[name].items() if other != job.id}
        self._strikes[name] = strikes = dict([*strikes.items(), (key, job.id)][-STRIKES:])
        self._touched.add(name)
        # At most half of the nodes are avoided, since the fault may be the whole cluster's.
        spare = 2 * (len(self._avoided) + 1) <= len(self.reports)
        if len(strikes) >= STRIKES and spare and name not in self._avoided:
            for_s = min(_MAX_AVOIDANCE_S, FIRST_AVOIDANCE_S << self._avoidances[name])
            self._avoidances[name] += 1
            message = (
                f"Jobs {', '.join(strikes.values())} failed on it in a row. It is tried again "
                f"after {format_duration(for_s)}, or when an operator runs `yarn-gpu undrain`."
            )
            self._begin(self._avoided, name, now_s + for_s, message)

    def _withdraw(self, job: Job) -> None:
        for name in self._strikes.keys() & job.retry.failed_on:
            self._strikes[name] = {k: v for k, v in self._strikes[name].items() if v != job.id}
            self._touched.add(name)

    def _clear(self, name: str) -> None:
        self._strikes.pop(name, None)
        self._avoidances.pop(name, None)
        self._touched.add(name)

    def _begin(
        self,
        by_node: dict[str, TimedCondition],
        name: str,
        until_s: float,
        message: str,
        gpus: int = 0,
    ) -> None:
        by_node[name] = TimedCondition(until_s, message, gpus)
        self._touched.add(name)
        self.next_s, self.changed = min(self.next_s, until_s), True
