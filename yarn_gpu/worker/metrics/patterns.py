"""Metrics from the ranks' output, by the patterns of the job file."""

import asyncio
import contextlib
import json
import re
import string
import subprocess
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from yarn_gpu.base.threads import in_thread, start_thread
from yarn_gpu.base.waiting import wait_for_event
from yarn_gpu.storage.metrics.points import MAX_STEP, Points
from yarn_gpu.worker.logs.bars import is_inner
from yarn_gpu.worker.metrics import matcher
from yarn_gpu.worker.metrics.recorder import Recorder

MAX_LINE_CHARACTERS = 4096
_MATCH_EVERY_S = 1.0
_RETRY_S = 0.1
_BATCH_LINES = 500
_BACKLOG_BYTES = 8 << 20
# What a line costs in memory beside its text.
_LINE_BYTES = 150
_MAX_WAITING = 10_000


class _Line(NamedTuple):
    rank: int
    time_s: float
    text: str
    # The text is a state of a progress bar.
    is_drawn: bool


class Point(NamedTuple):
    name: str
    step: int
    value: float
    time_s: float


class _SkippedSteps:
    """Holds a metric's values until the next redraw, and spreads them over the skipped steps.

    A bar skips steps, and values that all got the step that it shows would replace each other.
    """

    def __init__(self) -> None:
        # By the name of each metric that has a point at the bar's step.
        self._waiting: dict[str, deque[Point]] = {}

    def add(self, point: Point) -> list[Point]:
        if point.name in self._waiting:
            self._waiting[point.name].append(point)
            return []
        self._waiting[point.name] = deque(maxlen=_MAX_WAITING)
        return [point]

    def move_to(self, step: int) -> list[Point]:
        """The bar now shows another step. Returns the points that waited."""
        placed = []
        waiting, self._waiting = self._waiting, {}
        for points in filter(None, waiting.values()):
            shown = points[0].step
            distance = max(1, step - shown)
            # With more values than steps, a later value replaces an earlier one as usual.
            for index, point in enumerate(points, 1):
                placed.append(point._replace(step=shown + index * distance // (len(points) + 1)))
        return placed


class Patterns:
    """Matches the ranks' lines in batches, and records the numbers that it finds as points.

    `last_steps` blocks, and gives each metric's last step in the attempts that this one resumes
    from. `note` writes to the log.
    """

    def __init__(
        self,
        patterns: Sequence[str],
        recorder: Recorder,
        note: Callable[[str], None],
        last_steps: Callable[[], dict[str, int]] | None,
    ) -> None:
        self._all = tuple(patterns)
        self._patterns = list(patterns)
        self._has_steps = any("step" in re.compile(each).groupindex for each in patterns)
        self._recorder = recorder
        self._note = note
        self._last_steps = last_steps
        self._resumed = last_steps is not None
        self._lines: list[_Line] = []
        self._backlog_bytes = self._skipped = 0
        self._steps: dict[int, int] = {}
        # For each rank whose step was last given by a progress bar.
        self._bars: dict[int, _SkippedSteps] = {}
        # By rank: the total of the outer bar that last gave its step, or 0; and that total when it
        # last printed a value.
        self._outer_totals: dict[int, int] = {}
        self._training_totals: dict[int, int] = defaultdict(int)
        # What a resumed rank printed before its first step, which step 0 would be wrong for.
        self._early: dict[int, dict[str, float]] = defaultdict(dict)
        self._counted_before: dict[str, int] = {}
        self._counts: dict[tuple[int, str], int] = defaultdict(int)
        self._unreadable: set[str] = set()
        self._process: subprocess.Popen[bytes] | None = None
        self._closing = asyncio.Event()
        self._any = asyncio.Event()
        self._task = asyncio.create_task(self._keep_matching())
        self.losses: list[str] = []

    @property
    def step(self) -> int:
        """The step of the lowest rank that prints one."""
        return self._steps[min(self._steps)] if self._steps else 0

    def hear(self, rank: int, text: str, is_drawn: bool = False) -> None:
        if not self._patterns or text.startswith("yarn-gpu: "):
            return
        if self._backlog_bytes > _BACKLOG_BYTES:
            self._skipped += 1
            return
        self._lines.append(_Line(rank, time.time(), text := text[:MAX_LINE_CHARACTERS], is_drawn))
        self._backlog_bytes += _LINE_BYTES + len(text)
        self._any.set()

    async def close(self) -> None:
        """Returns once every line is matched. It may be cancelled."""
        self._closing.set()
        self._any.set()
        try:
            await self._task
        finally:
            self._end_process()
            for rank, bar in self._bars.items():
                self._record(rank, bar.move_to(self._steps[rank]))
            if skipped := self._skipped + len(self._lines):
                self.losses.append(
                    f"left {skipped:,} lines unmatched: they came faster than the patterns under "
                    "`metrics` ran. Print less, or simplify the patterns."
                )

    async def _keep_matching(self) -> None:
        while self._lines or not self._closing.is_set():
            await self._any.wait()
            await wait_for_event(self._closing, _MATCH_EVERY_S)
            try:
                while self._lines:
                    await self._match(self._lines[:_BATCH_LINES])
            except (OSError, ValueError):
                # When the ranks are ended, so is every other process below the worker.
                self._end_process()
                await asyncio.sleep(_RETRY_S)
            else:
                self._any.clear()

    async def _match(self, lines: list[_Line]) -> None:
        if self._last_steps and not self._has_steps:
            self._counted_before, self._last_steps = await in_thread(self._last_steps), None
        found, slow = await in_thread(self._ask, [line.text for line in lines])
        del self._lines[: len(lines)]
        self._backlog_bytes -= sum(_LINE_BYTES + len(line.text) for line in lines)
        for pattern in dict.fromkeys(slow):
            self._patterns = [each for each in self._patterns if each != pattern]
            loss = (
                f"gave up metrics[{self._all.index(pattern)}], which took over "
                f"{matcher.TIMEOUT_S:g} s on one line. Avoid nested repeats such as (a+)+."
            )
            self.losses.append(loss)
            self._note(f"The worker {loss}")
        placed: dict[int, list[Point]] = defaultdict(list)
        for line, groups in zip(lines, found, strict=True):
            if groups:
                placed[line.rank] += self._points(line, groups)
        for rank, points in placed.items():
            self._record(rank, points)

    def _record(self, rank: int, placed: Iterable[Point]) -> None:
        series: dict[str, Points] = defaultdict(Points)
        for name, step, value, time_s in placed:
            points = series[name]
            points.steps.append(step)
            points.values.append(value)
            points.times.append(time_s)
        for name, points in series.items():
            self._recorder.add((rank, True), name, points)

    def _points(self, line: _Line, groups: dict[str, str]) -> list[Point]:
        rank, before = line.rank, self._steps.get(line.rank)
        if line.is_drawn and "step" in groups and not self._take_bar(line, groups):
            groups = {name: groups[name] for name in groups if name not in ("step", "total_steps")}
        values = self._values(rank, groups)
        if values and not line.is_drawn:
            self._training_totals[rank] = self._outer_totals.get(rank, 0)
        points = [Point(name, step, value, line.time_s) for name, step, value in values]
        bar = self._bars.get(rank)
        if "step" not in groups or rank not in self._steps:
            return [each for point in points for each in bar.add(point)] if bar else points
        moved = self._steps[rank] != before or not line.is_drawn
        waited = self._bars.pop(rank).move_to(self._steps[rank]) if bar and moved else []
        if line.is_drawn:
            self._bars.setdefault(rank, _SkippedSteps())
        return waited + points

    def _take_bar(self, line: _Line, groups: dict[str, str]) -> bool:
        """Whether this bar counts the job's steps. One pattern also matches an evaluation's bar,
        which is drawn below the training's, or after it and with a smaller total."""
        if is_inner(line.text):
            return line.rank not in self._outer_totals
        total = 0
        with contextlib.suppress(ValueError):
            total = _whole(groups.get("total_steps", ""))
        if 0 < total < self._training_totals[line.rank]:
            return False
        self._outer_totals[line.rank] = total
        return True

    def _values(self, rank: int, groups: dict[str, str]) -> list[tuple[str, int, float]]:
        values: dict[str, float] = {}
        for name, text in groups.items():
            try:
                if name == "step":
                    self._steps[rank] = _whole(text)
                    self._recorder.steps.add((rank, True), self._steps[rank])
                elif name == "total_steps":
                    self._recorder.progress.total_steps = _whole(text)
                else:
                    values[name] = float(text.rstrip(string.punctuation))
            except ValueError:
                if name not in self._unreadable:
                    self._unreadable.add(name)
                    self._note(f"Under `metrics`, {name} matched {text[:40]!r}, not a number.")
        for name, value in values.items():
            self._recorder.show((rank, True), name, value)
        if not self._has_steps:
            return [(name, self._count(rank, name), value) for name, value in values.items()]
        if rank not in self._steps and self._resumed:
            self._early[rank] |= values
            return []
        values = self._early.pop(rank, {}) | values
        return [(name, self._steps.get(rank, 0), value) for name, value in values.items()]

    def _count(self, rank: int, name: str) -> int:
        self._counts[rank, name] += 1
        return min(MAX_STEP, self._counted_before.get(name, 0) + self._counts[rank, name])

    def _ask(self, lines: list[str]) -> tuple[list[dict[str, str]], list[str]]:
        self._process = process = self._process or subprocess.Popen(
            [sys.executable, "-I", "-S", "-Wignore", matcher.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert process.stdin
        assert process.stdout
        process.stdin.write(json.dumps([self._patterns, lines]).encode() + b"\n")
        process.stdin.flush()
        found, slow = json.loads(process.stdout.readline())
        return found, slow

    def _end_process(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            # Another thread reaps the process, since a thread may still be reading from it.
            start_thread(_reap, process)


def _reap(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError), process:
        pass


def _whole(text: str) -> int:
    number = int(text.rstrip(string.punctuation).replace(",", ""))
    if not 0 <= number <= MAX_STEP:
        raise ValueError(text)
    return number
