"""How an elastic job's ranks tell their worker at which sizes they can keep the global batch."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import threading
from collections.abc import Iterable
from typing import NamedTuple

# The worker sets this to an `ElasticJob` as JSON, and only for a job that has `elastic`.
ELASTIC_VARIABLE = "YARN_GPU_ELASTIC"
_sent: set[tuple[str, str]] = set()


class SizeReport(NamedTuple):
    """One line of the file through which ranks report to their worker."""

    # The numbers of workers that are usable. Empty if the report is only a warning.
    workers: list[int]
    # A sentence for `status`, or "".
    warning: str


class ElasticJob(NamedTuple):
    """What a rank knows of its elastic job, and its way to rule out sizes."""

    workers: int
    min_workers: int
    full_workers: int
    # It differs between jobs, and changes when a resume changes the code or the settings.
    version: str
    command_has_world_size: bool
    report_file: str

    @property
    def sizes(self) -> range:
        return range(self.min_workers, self.full_workers + 1)

    def use_only(self, workers: Iterable[int], why: str) -> None:
        """Call it on every rank, before a step. At any other size it never returns.

        `why` completes a sentence after "because".
        """
        usable, warning = list(workers), ""
        if len(usable) < len(self.sizes):
            *others, last = map(str, usable)
            counts = f"{', '.join(others)} or {last}" if others else last
            noun = "worker" if usable == [1] else "workers"
            warning = f"It can keep its global batch only on {counts} {noun}, because {why}."
        self._send(SizeReport(usable, warning))
        if self.workers not in usable:
            _wait_to_be_ended()

    def use_only_full_size(self, why: str) -> None:
        self.use_only([self.full_workers], why)

    def warn(self, warning: str) -> None:
        self._send(SizeReport([], warning))

    def _send(self, report: SizeReport) -> None:
        line = json.dumps(report)
        if (self.report_file, line) not in _sent:
            _sent.add((self.report_file, line))
            with open(self.report_file, "a", encoding="ascii") as file:
                file.write(f"{line}\n")


def elastic_job() -> ElasticJob | None:
    text = os.environ.get(ELASTIC_VARIABLE)
    return ElasticJob(*json.loads(text)) if text else None


def _wait_to_be_ended() -> None:
    """The worker ends the rank. An exit would look like a failure, or like the end of training."""
    sys.stdout.flush()
    # A framework's handler would only set a flag. Threads other than the main one cannot do this.
    with contextlib.suppress(ValueError):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Event().wait()
