"""One rank's view of its training run."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import json
import math
import operator
import os
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from yarn_gpu.training._batches import BatchOrder, whole_number
from yarn_gpu.training._elastic import elastic_job
from yarn_gpu.training._origin import is_from_another_job, nothing_to_train
from yarn_gpu.training._overwrites import refusing_overwrites
from yarn_gpu.training._placement import Placement, check_one_gang, find_placement, torch_group
from yarn_gpu.training._worker_link import SOCKET_VARIABLE, NoWorker, Row, WorkerLink

# Reading a value on a GPU waits for the GPU, so logged values are read no more often than this.
_REPORT_EVERY_S = 1.0
# They are read sooner once this many points are waiting.
_REPORT_POINTS = 4096
# Up to here a float holds every whole number.
_MAX_STEP = 2**53
# As in yarn_gpu.storage.metrics.limits.
MAX_METRICS = 100
MAX_NAME_CHARACTERS = 128
# A checkpoint notes the settings of this many calls of `batches`.
_MAX_ORDERS = 100
_attached: Run | None = None


class Stopped(SystemExit):
    """Every rank has saved, and the job will go on later. It exits with 0 unless caught."""


def attach(total_steps: int | None = None) -> Run:
    """Join the job, on every rank. With `total_steps`, status shows progress and the last step is
    saved. A second call returns the same run."""
    global _attached
    if _attached is None or _attached._pid != os.getpid():
        _attached = Run()
    _attached._current_placement()
    if total_steps is not None:
        _attached.total_steps = operator.index(total_steps)
        _attached._report()
    return _attached


class Run:
    """A rank's handle on its job, for reporting steps and metrics and for saving.

    `attach` makes it.
    """

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._placement = find_placement()
        rank, world_size = self._placement.rank, self._placement.world_size
        self._worker: WorkerLink | NoWorker
        if path := os.environ.get(SOCKET_VARIABLE):
            check_one_gang(self._placement)
            self._worker = WorkerLink(path, rank, world_size)
        else:
            self._worker = NoWorker(rank, world_size)
        facts = self._worker.facts
        #: The last step that is done: at first the checkpoint's, or 0.
        self.step: int = facts["step"]
        self.total_steps: int | None = None
        #: A local folder with the last complete checkpoint, or None.
        self.resume_from = Path(facts["resume_from"]) if facts["resume_from"] else None
        #: The job's params, as the text that was written.
        self.params: dict[str, str] = facts["params"]
        self._every_steps: int | None = facts["every_steps"]
        self._is_helper: bool = facts.get("helper", False)
        self._keeps_best: bool = facts["keeps_best"]
        self._stepped = self._stopping = self._saving = self._all_read = False
        self._last_save = (-1, 0)
        self._batches_end: int | None = None
        # The settings of each call of `batches`: in the checkpoint, and in this run.
        self._saved_orders: list[dict[str, int]] = json.loads(facts["batch_orders"] or "[]")
        self._orders: list[dict[str, int]] = []
        self._names: set[str] = set()
        self._dropped_a_name = False
        # The metrics that wait for their step, and the rows that wait for the next report.
        self._pending: dict[str, Any] = {}
        self._rows: list[Row] = []
        self._points = self._counted = 0
        self._first_step = self.step
        self._last_steps: dict[str, int] = {}
        # Each name's newest value since the last report.
        self._latest: dict[str, Any] = {}
        self._since_save: dict[str, float] = {}
        self._report_at_s = self._pause_until_s = 0.0
        atexit.register(self._report_at_exit)

    @property
    def rank(self) -> int:
        return self._current_placement().rank

    @property
    def world_size(self) -> int:
        return self._current_placement().world_size

    @property
    def device(self) -> str:
        """This rank's device in torch's words: "cuda:1", or "cpu"."""
        gpus = self._worker.facts["gpus"]
        return f"cuda:{self._current_placement().local_rank % gpus}" if gpus else "cpu"

    @property
    def data_workers(self) -> int:
        """How many data-loader processes fit beside this rank in its share of the CPUs."""
        return max(0, int(self._worker.facts["cpus"]) // self._current_placement().local_size - 1)

    def _current_placement(self) -> Placement:
        """A script may attach before it starts its ranks, so this can change until it trains."""
        if self._stepped or self._last_save[0] >= 0 or self._pid != os.getpid():
            return self._placement
        found, known = find_placement(), self._placement
        # Once a group has ended, the variables describe the process that started it again.
        if found != known and (found.world_size > known.world_size or torch_group()):
            if isinstance(self._worker, WorkerLink):
                check_one_gang(found)
            self._placement = found
            self._worker.move(found.rank, found.world_size)
        return self._placement

    def batches(
        self, size: int, *, global_batch: int, epochs: int | None = None, seed: int = 0
    ) -> Iterator[tuple[int, list[int]]]:
        """Each step that is left, with this rank's share of its batch, as indices below `size`.

        The whole batch depends only on the step, at any world size. The steps end with `epochs` or
        at `total_steps`, whichever comes first. If `total_steps` is not known yet, this sets it.
        """
        order, last = BatchOrder(size, global_batch, seed), self.total_steps
        if epochs is not None:
            end = whole_number("epochs", epochs, least=0) * order.steps_per_epoch
            last = end if last is None else min(last, end)
        if last is not None and self.step >= last:
            # A resumed run has taken no step yet, but it repeats the call that had nothing left.
            if self._stepped or last == self._batches_end:
                raise ValueError(
                    f"These batches end at step {last}, and the run has done step {self.step}. "
                    "Call run.batches once for all epochs, not once for each."
                )
            if is_from_another_job():
                raise RuntimeError(nothing_to_train(self.step, last))
        elif len(self._orders) < len(self._saved_orders) and not self._stepped:
            order.check_same(self._saved_orders[len(self._orders)], self.step)
        if len(self._orders) < _MAX_ORDERS:
            self._orders.append(order.settings)
        self._batches_end = last
        if self.total_steps is None:
            self.total_steps = last
            self._report()
        steps = itertools.count(self.step + 1) if last is None else range(self.step + 1, last + 1)

        def shares() -> Iterator[tuple[int, list[int]]]:
            # The script may start its ranks between this call and its loop.
            if job := elastic_job():
                order.report_sizes(job, self.world_size)
            share = order.share_of(self.rank, self.world_size)
            for step in steps:
                yield step, order.items(step, share)

        return shares()

    def log(self, /, step: Any = None, **metrics: Any) -> None:
        """Note numbers such as `loss=loss`, for `step` or else for the step that is done next.

        Tensors are read, which syncs, together and about once a second.
        """
        if step is None:
            self._log(metrics)
            return
        own_step = self._as_step(step, metrics)
        if own_step is None:
            self._log({**metrics, "step": step})
        else:
            # The step gets no curve, but `status` and `checkpoint.best` know it as a metric.
            if "step" in self._names or self._admit("step"):
                self._latest["step"] = float(own_step)
            self._log(metrics, own_step)

    def _as_step(self, step: Any, names: Iterable[str]) -> int | None:
        """The value as a step, or None if it is an ordinary metric, such as a count in an epoch.

        As a step, such a count would replace the points after it.
        """
        if not hasattr(step, "__float__") or not getattr(step, "is_cpu", True):
            return None
        number = float(step)
        last = max((self._last_steps.get(name, self._first_step) for name in names), default=0)
        if number.is_integer() and last <= number <= _MAX_STEP:
            return int(number)
        self._counted = max(self._counted, last - self.step)
        return None

    def _log(self, metrics: dict[str, Any], step: int | None = None) -> None:
        logged = {}
        for name, value in metrics.items():
            if not hasattr(value, "__float__"):
                raise TypeError(f"The metric {name} is a {type(value).__name__}, not a number.")
            name = name[:MAX_NAME_CHARACTERS]
            if name not in self._names and not self._admit(name):
                continue
            # The copy holds no graph, and does not change when the caller zeroes a running sum.
            logged[name] = value.detach().clone() if hasattr(value, "detach") else float(value)
        self._latest.update(logged)
        if step is not None:
            self._add_row(step, logged)
        else:
            if not self._stepped and not self._pending.keys().isdisjoint(logged):
                # The script may never say its steps. If it does, its first replaces these.
                self._counted += 1
                self._assign_step(self.step + self._counted)
            self._pending.update(logged)
            self._all_read = False
        if time.monotonic() >= self._report_at_s or self._points >= _REPORT_POINTS:
            self._report()

    def _add_row(self, step: int, metrics: dict[str, Any]) -> None:
        if metrics:
            self._rows.append((step, time.time(), metrics))
            self._points += len(metrics)
            self._last_steps.update(dict.fromkeys(metrics, step))

    def _assign_step(self, step: int) -> None:
        metrics, self._pending = self._pending, {}
        self._add_row(step, metrics)

    def _assign_last_step(self) -> None:
        """Give the last step to what was logged after it, as by a validation."""
        counting = self._counted and not self._stepped
        self._assign_step(self.step + self._counted + 1 if counting else self.step)

    def _admit(self, name: str) -> bool:
        if len(self._names) < MAX_METRICS:
            self._names.add(name)
        elif not self._dropped_a_name:
            self._dropped_a_name = True
            print(
                f"yarn-gpu: run.log keeps {MAX_METRICS} names. {name!r} and every further name "
                "are dropped.",
                file=sys.stderr,
            )
        return name in self._names

    def step_done(self, step: int) -> bool:
        """Call it on every rank after each optimizer update, with the same rising numbers.

        True, on every rank at the same step, means: save now, with `checkpoint()`.
        """
        step, previous = operator.index(step), self.step
        if step < 0 or (step <= previous and self._stepped):
            if step == previous:
                return False
            raise ValueError(
                f"Step {step} comes after step {previous}. Steps must rise, from 0 up."
            )
        if not self._stepped:
            self._current_placement()
        self.step, self._stepped = step, True
        if self._pending:
            self._assign_step(step)
            # With slow steps, the next report would be a whole step late.
            if self._all_read:
                self._report()
        self._report_if_due()
        if self._is_helper:
            return False
        stops = self._worker.pass_boundary(step)
        if self.total_steps is not None and previous < self.total_steps <= step:
            # A run that finishes first has simply completed.
            return True
        if stops is not None:
            self._stopping |= stops
            return True
        return self._every_steps is not None and (
            step // self._every_steps > previous // self._every_steps
        )

    @contextlib.contextmanager
    def checkpoint(self) -> Iterator[Path]:
        """An empty folder to save into; the ranks' files are merged. If a stop is due, leaving the
        block waits for the other ranks and raises `Stopped`."""
        if self._is_helper:
            raise RuntimeError(
                "A helper takes no part in checkpoint(). Write its files into the working folder, "
                "which is stored with each checkpoint, or set `helper: false` for its role."
            )
        if self._saving:
            raise RuntimeError("One checkpoint() block cannot be inside another.")
        placement = self._current_placement()
        shares_folder = placement.local_size > 1 and isinstance(self._worker, WorkerLink)
        last_step, repeat = self._last_save
        self._last_save = (self.step, repeat + 1 if self.step == last_step else 0)
        folder = self._worker.begin(*self._last_save)
        self._saving = True
        try:
            with contextlib.ExitStack() as watching:
                if shares_folder:
                    watching.enter_context(refusing_overwrites(folder, placement.rank))
                yield folder
            self._assign_last_step()
            self._report()
        except BaseException as error:
            self._worker.abort(f"{type(error).__name__}: {error}")
            raise
        finally:
            self._saving = False
        metrics, self._since_save = self._since_save, {}
        orders = self._orders or self._saved_orders
        self._worker.end(metrics, self._stopping, json.dumps(orders) if orders else "")
        if self._stopping:
            raise Stopped

    @contextlib.contextmanager
    def long_phase(self, timeout_s: float | None = None) -> Iterator[None]:
        """Work with no steps, such as an evaluation. While any rank is inside, and for at most
        `timeout_s`, no rank counts as stalled."""
        if timeout_s is not None and not timeout_s > 0:
            raise ValueError(f"timeout_s must be above 0, not {timeout_s}.")
        if self._rows:
            self._report()
        outer_s = self._pause_until_s
        own_s = time.monotonic() + (math.inf if timeout_s is None else timeout_s)
        self._pause_until(max(outer_s, own_s))
        try:
            yield
        finally:
            self._pause_until(outer_s)

    def _pause_until(self, until_s: float) -> None:
        self._pause_until_s = until_s
        self._worker.expect_pause(
            None if until_s == math.inf else max(0, until_s - time.monotonic())
        )

    def _report_if_due(self) -> None:
        if self._rows and time.monotonic() >= self._report_at_s:
            self._report()

    def _report(self) -> None:
        self._report_at_s = time.monotonic() + _REPORT_EVERY_S
        rows, self._rows, self._points, self._all_read = self._rows, [], 0, True
        metrics, self._latest = self._latest, {}
        for logged in (*(row[2] for row in rows), self._pending, metrics):
            # Another thread may be logging.
            for name, value in list(logged.items()):
                logged[name] = float(value)
        self._since_save.update(metrics)
        if rows:
            self._worker.record(rows)
        self._worker.report(self.total_steps, metrics)

    def _report_at_exit(self) -> None:
        if (self._pending or self._rows or self._latest) and self._pid == os.getpid():
            with contextlib.suppress(Exception):
                self._assign_last_step()
                self._report()
