"""After a restore, repeats the stops and changes that the audit log has from after the backup."""

import logging
from collections.abc import Iterable

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.spec import JobSpec
from yarn_gpu.spec.job_file import override_spec
from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.engine.drains import drain, undrain
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.state.audit_excerpts import AuditEntry
from yarn_gpu_scheduler.state.tokens import Tokens
from yarn_gpu_scheduler.submit.updates import KEYS, apply_update

_log = logging.getLogger(__name__)


class AuditReplay:
    """Repeats the cancels, suspensions, updates, revocations and drains that a backup lacks.

    Only the last action on each job or node counts, so a replay can safely be repeated.
    """

    def __init__(self, engine: Engine, tokens: Tokens, config: Config) -> None:
        self._engine, self._tokens, self._config = engine, tokens, config
        # By job, the last value of each key.
        self._updates: dict[str, dict[str, str]] = {}
        self._drains: dict[str, AuditEntry] = {}

    def repeat_stops(self, lost: Iterable[AuditEntry], known: Iterable[AuditEntry] = ()) -> None:
        """Repeat cancels, suspensions, updates and revocations, before any call is taken.

        The `known` entries have taken effect already, and an earlier lost one must not undo them.
        """
        jobs: dict[str, str] = {}
        entries = [(entry, True) for entry in lost]
        if others := [(entry, False) for entry in known]:
            # Only times can order two logs. A lost entry wins over its own copy.
            entries = sorted(others + entries, key=lambda each: each[0].time)
        for entry, is_lost in entries:
            action = entry.action if is_lost else ""
            match entry.action:
                case "CancelJob" | "SuspendJob" | "ResumeJob":
                    jobs[entry.job_id] = action
                case "UpdateJob":
                    values = self._updates.pop(entry.job_id, {})
                    values |= {k: v if is_lost else "" for k in KEYS if (v := getattr(entry, k))}
                    if values := {key: value for key, value in values.items() if value}:
                        self._updates[entry.job_id] = values
                case "DeleteJob" if not entry.dry_run:
                    # Its folder is gone, so nothing else shows that the job has ended.
                    jobs[entry.job_id] = action and "CancelJob"
                case "CancelSweep":
                    members = self._engine.sweep_jobs(entry.sweep_id)
                    jobs |= dict.fromkeys(members, action and "CancelJob")
                case "DrainNode" | "UndrainNode":
                    # A node has two names, so the order of the actions must be kept too.
                    self._drains.pop(entry.node, None)
                    if is_lost:
                        self._drains[entry.node] = entry
                case "RevokeToken" if is_lost and (token := self._tokens.get(entry.token_id)):
                    self._tokens.revoke(token)
        with self._engine.batch():
            for job_id, action in jobs.items():
                if action in ("CancelJob", "SuspendJob") and job_id in self._engine.jobs:
                    _log.info("Repeating %s on job %s, from the audit log", action, job_id)
                    stop = ev.CancelRequested if action == "CancelJob" else ev.SuspendRequested
                    self._engine.handle(stop(job_id))
        # A running job must have its longer time limit before the old one is enforced. Only a
        # waiting job changes its queue, and that needs the nodes.
        self._repeat_updates([job_id for job_id in self._updates if not self._moves(job_id)])

    def _moves(self, job_id: str) -> bool:
        job, queue = self._engine.jobs.get(job_id), self._updates[job_id].get("queue")
        return bool(job and queue and queue != job.request.queue)

    def _repeat_updates(self, job_ids: list[str]) -> None:
        engine, queues = self._engine, self._config.queues
        for job_id in job_ids:
            values = self._updates.pop(job_id)
            if job := engine.jobs.get(job_id):
                try:
                    flags = [f"{key}={value}" for key, value in values.items()]
                    spec = override_spec(JobSpec.from_proto(engine.task(job_id).spec), flags)
                    apply_update(engine, queues, job, spec, values, by_operator=True)
                except YarnGpuError as error:
                    _log.warning("Cannot repeat UpdateJob from the audit log: %s", error)

    def repeat_drains(self) -> None:
        """Drain and undrain nodes, and move jobs. Call it once the scheduler knows the nodes."""
        self._repeat_updates(list(self._updates))
        drains, self._drains = self._drains, {}
        for name, entry in drains.items():
            try:
                if entry.action == "DrainNode":
                    clock, wall_s = self._engine.clock, int(entry.drain_time)
                    later_s = wall_s if clock.from_wall_s(wall_s) > clock.now_s() + 1 else None
                    drain(self._engine, name, entry.reason, entry.caller or "an operator", later_s)
                else:
                    undrain(self._engine, name)
            except YarnGpuError as error:
                _log.warning("Cannot repeat %s from the audit log: %s", entry.action, error)
