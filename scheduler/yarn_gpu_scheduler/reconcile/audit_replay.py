"""After a restore, repeats what the audit log shows to have been stopped since the backup."""

import contextlib
import logging
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

import msgspec

from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.engine.drains import drain, undrain
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.state.tokens import Tokens

_log = logging.getLogger(__name__)


class _Entry(msgspec.Struct):
    time: datetime
    action: str
    outcome: str
    caller: str | None = None
    job_id: str = ""
    sweep_id: str = ""
    token_id: str = ""
    node: str = ""
    reason: str = ""
    # The time of a planned drain, in seconds since 1970.
    drain_time: str = "0"


class AuditReplay:
    """Repeats the cancels, suspensions, revocations and drains that a backup lacks.

    Only the last action on each job or node counts, so a replay can safely be repeated.
    """

    def __init__(self, engine: Engine, tokens: Tokens) -> None:
        self._engine, self._tokens = engine, tokens
        self._drains: dict[str, _Entry] = {}

    def repeat_stops(self, audit_file: Path, since_s: float) -> None:
        """Cancels, suspends and revokes. Call it before the scheduler takes any call."""
        jobs: dict[str, str] = {}
        for entry in _entries(audit_file, since_s):
            match entry.action:
                case "CancelJob" | "SuspendJob" | "ResumeJob":
                    jobs[entry.job_id] = entry.action
                case "CancelSweep":
                    members = self._engine.sweep_jobs(entry.sweep_id)
                    jobs |= dict.fromkeys(members, "CancelJob")
                case "DrainNode" | "UndrainNode":
                    # A node has two names, so the order of the actions must be kept too.
                    self._drains.pop(entry.node, None)
                    self._drains[entry.node] = entry
                case "RevokeToken" if token := self._tokens.get(entry.token_id):
                    self._tokens.revoke(token)
        with self._engine.batch():
            for job_id, action in jobs.items():
                if action != "ResumeJob" and job_id in self._engine.jobs:
                    _log.info("Repeating %s on job %s, from the audit log", action, job_id)
                    stop = ev.CancelRequested if action == "CancelJob" else ev.SuspendRequested
                    self._engine.handle(stop(job_id))

    def repeat_drains(self) -> None:
        """Drain and undrain nodes. Call it once the scheduler knows the cluster's nodes."""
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


def _entries(path: Path, since_s: float) -> Iterator[_Entry]:
    decoder = msgspec.json.Decoder(_Entry)
    with contextlib.suppress(FileNotFoundError), path.open("rb") as lines:
        for line in lines:
            try:
                entry = decoder.decode(line)
            except (msgspec.DecodeError, UnicodeError):
                # The crash may have cut a line short.
                continue
            if entry.outcome == "OK" and entry.time.timestamp() >= since_s:
                yield entry
