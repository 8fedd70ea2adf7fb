"""Applies the configured queues to the unfinished jobs, at a start and on a reload."""

import logging
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

import msgspec

from yarn_gpu.base import yamlfile
from yarn_gpu.base.units import counted
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.config.loading import load_config
from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.core.model.settings import QueueLimits
from yarn_gpu_scheduler.engine.engine import Engine

_log = logging.getLogger(__name__)


def apply_queues(
    config: Config, jobs: Collection[Job], task_of: Callable[[str], Task]
) -> dict[str, QueueLimits]:
    """Set each job's time slice, from its next attempt on, and return the core's limits."""
    limits = {name: queue.limits for name, queue in config.queues.items()}
    for name in sorted({job.request.queue for job in jobs} - limits.keys()):
        limits[name] = QueueLimits(removed=True)
        left = counted(sum(job.request.queue == name for job in jobs), "unfinished job")
        _log.warning("Queue %s is not configured, and has %s. None of them starts", name, left)
    for job in jobs:
        queue = config.queues.get(job.request.queue)
        # A job that cannot save keeps the limit that it was told of when it was submitted.
        if queue and job.request.can_save and (queue.time_slice_s or job.request.time_slice_s):
            own_s = task_of(job.id).spec.time_slice.ToMilliseconds() / 1000
            slice_s = min(filter(None, (own_s, queue.time_slice_s)), default=None)
            job.request = replace(job.request, time_slice_s=slice_s)
    return limits


class Reloader:
    """Reads the configuration file again on SIGHUP, and applies its queues."""

    def __init__(self, config: Config, path: Path) -> None:
        self._config, self._path = config, path
        # A standby has no engine yet, and only keeps the queues for its takeover.
        self.engine: Engine | None = None
        self.failed = False

    def reload(self) -> None:
        try:
            new = load_config(self._path)
        except (YarnGpuError, OSError) as error:
            self.failed = True
            _log.error("Keeping the old queues: %s", error)
            return
        config, engine = self._config, self.engine
        # Every part shares this Config. The dict is replaced whole, because threads may be reading
        # the old one.
        msgspec.structs.force_setattr(config, "queues", new.queues)
        if engine:
            engine.change_queues(apply_queues(config, engine.jobs.values(), engine.task))
        self.failed = False
        ours, theirs = yamlfile.to_dict(config), yamlfile.to_dict(new)
        if others := sorted(key for key in {*ours, *theirs} if ours.get(key) != theirs.get(key)):
            _log.warning("Only a restart changes %s", ", ".join(others))
        _log.info("Reloaded the queues: %s", ", ".join(config.queues))
