"""Notices that the job folders' store is down. A job that started then would only fail."""

import asyncio
import random
import re

from yarn_gpu.base.threads import in_thread
from yarn_gpu.base.waiting import wait_for_event
from yarn_gpu.storage.store import Opener, as_outage, cause_of
from yarn_gpu_scheduler.core.model.jobs import EndReason, Outcome

_EVERY_S = 3.0
_TIMEOUT_S = 8.0
# A probe that hangs is a thread that cannot be ended, so their number is limited.
_MAX_HUNG = 8
# What Hadoop's own client says when HDFS refuses the files that skein uploads for an application.
_HDFS_REFUSAL = re.compile(
    r"(The (?:NameSpace|DiskSpace) quota .*?is exceeded|Quota by storage type .*?is exceeded"
    r"|Name node is in safe mode|could only be (?:written|replicated) to .*?nodes"
    r"|Operation category \w+ is not supported in state standby)"
)


class StorageWatch:
    """Probes job_root every few seconds, and keeps the result in `problem`."""

    def __init__(self, job_root: str | None, opener: Opener, rng: random.Random) -> None:
        # Why no job can start, or "".
        self.problem = ""
        self._root, self._opener, self._rng = job_root, opener, rng
        self._probe_wanted = asyncio.Event()

    def probe_now(self) -> None:
        """Probe now, and with a write, because a store that answers may still refuse writes."""
        self._probe_wanted.set()

    async def keep_watching(self) -> None:
        hung: set[asyncio.Future[str]] = set()
        while True:
            await wait_for_event(self._probe_wanted, _EVERY_S / 3 if self.problem else _EVERY_S)
            writes = self._probe_wanted.is_set() or bool(self.problem)
            self._probe_wanted.clear()
            hung = {probe for probe in hung if not probe.done()}
            if not self._root or len(hung) >= _MAX_HUNG:
                continue
            name = f".probe-{self._rng.randbytes(16).hex()}" if writes else ""
            probe = asyncio.ensure_future(in_thread(_probe, self._opener, self._root, name))
            _, late = await asyncio.wait([probe], timeout=_TIMEOUT_S)
            hung |= late
            cause = f"no answer in {_TIMEOUT_S:g} s" if late else probe.result()
            self.problem = cause and f"The job folders at {self._root} cannot be written: {cause}."


def launch_failure(error: Exception) -> Outcome:
    """Turn a failed launch into an outcome. If storage is the cause, the job is not charged."""
    cause = str(error).rstrip(".")
    if outage := as_outage(error, "the scheduler's state_dir or job_root"):
        return Outcome(EndReason.STORAGE_LOST, f"It is waiting for storage: {cause_of(outage)}.")
    if refusal := _HDFS_REFUSAL.search(cause):
        return Outcome(EndReason.STORAGE_LOST, f"It is waiting for HDFS: {refusal[1]}.")
    return Outcome(EndReason.START_FAILED, f"It could not be launched: {cause}.")


def _probe(opener: Opener, root: str, name: str) -> str:
    """Write a file of this name, or only read if there is no name. Return an outage's cause."""
    try:
        store = opener(root)
        if name:
            store.create(name, b"\n")
            store.remove(name)
        else:
            # This lists a missing folder, because the root takes longer to list with every job.
            store.names(".probe")
    except OSError as error:
        if outage := as_outage(error, root):
            return cause_of(outage)[:300]
    return ""
