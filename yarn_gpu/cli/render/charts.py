"""Curves as text for a terminal."""

import itertools
import math
import os
import shutil
import sys
from collections.abc import Iterator, Sequence

from yarn_gpu.base.output import printable
from yarn_gpu.v1.metric_pb2 import Series

# Curves are keyed by metric, and then by the label of their job.
Curves = dict[str, dict[str, Series]]

_COLOURS = (33, 208, 34, 160, 135, 130, 205, 244, 142, 37)
MAX_JOBS = len(_COLOURS)
_MARKS = "*o+x#%@=~:"
_ROWS = 12
_AXIS_WIDTH = 12
# A Braille character is 2 dots wide and 4 high. These are their bits, from the bottom.
_DOTS = ((0x40, 0x04, 0x02, 0x01), (0x80, 0x20, 0x10, 0x08))


def draw(curves: Curves, labels: Sequence[str], log_scale: bool) -> Iterator[str]:
    """Yield the charts' lines, which are safe to print as they are."""
    style = _Style(labels)
    for index, (name, jobs) in enumerate(curves.items()):
        if index:
            yield ""
        yield printable(f"{name} (log scale)" if log_scale else name)
        yield from _chart(jobs, style, log_scale)
        for label, series in jobs.items():
            text = printable(f"{label}: {facts(series, log_scale)}")
            yield f"{'':{_AXIS_WIDTH}}{style.key(label)} {text}"


def drawable(value: float, log_scale: bool) -> bool:
    return math.isfinite(value) and (value > 0 or not log_scale)


def facts(series: Series, log_scale: bool) -> str:
    if not series.steps:
        return "no points at these steps"
    text = f"{series.values[-1]:.5g} at step {series.steps[-1]:,}"
    if len(finite := list(filter(math.isfinite, series.values))) > 1:
        text += f", min {min(finite):.5g}, max {max(finite):.5g}"
    for step, value in zip(series.steps, series.values, strict=True):
        if not drawable(value, log_scale):
            return f"{text}; {value:.5g} at step {step:,} is not drawn"
    return text


class _Style:
    """Chooses the finer Braille dots, or characters, which tell jobs apart without colour."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._indexes = {label: index for index, label in enumerate(labels)}
        terminal = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
        self._colour = terminal and not os.environ.get("NO_COLOR")
        self.unicode = (sys.stdout.encoding or "").lower().startswith("utf")
        self._dots = self.unicode and (self._colour or len(labels) == 1)
        self.columns = max(20, min(160, shutil.get_terminal_size().columns) - _AXIS_WIDTH - 1)

    def key(self, label: str) -> str:
        return self.cell(label, 0x36)

    def cell(self, label: str, bits: int) -> str:
        index = self._indexes[label]
        text = chr(0x2800 + bits) if self._dots else _MARKS[index]
        return f"\x1b[38;5;{_COLOURS[index]}m{text}\x1b[0m" if self._colour else text


def _chart(jobs: dict[str, Series], style: _Style, log_scale: bool) -> Iterator[str]:
    # Values are halved, so that the span of any two finite values is finite.
    scale, unscale = (math.log10, _power) if log_scale else (lambda v: v / 2, lambda v: v * 2)
    heights = {
        label: [scale(value) if drawable(value, log_scale) else None for value in series.values]
        for label, series in jobs.items()
    }
    drawn = [height for each in heights.values() for height in each if height is not None]
    if not drawn:
        return
    steps = [step for series in jobs.values() for step in series.steps]
    first, last, low, high = min(steps), max(steps), min(drawn), max(drawn)
    rows = _ROWS if high > low else 1
    cells: dict[tuple[int, int], tuple[str, int]] = {}
    # The first job is drawn last, and so on top.
    for label, series in reversed(jobs.items()):
        dots = [
            None
            if height is None
            else (
                _dot_index(step, first, last, 2 * style.columns),
                _dot_index(height, low, high, 4 * rows),
            )
            for step, height in zip(series.steps, heights[label], strict=True)
        ]
        for x, y in _joined(dots):
            owner, bits = cells.get((x // 2, y // 4), (label, 0))
            cells[x // 2, y // 4] = (label, (bits if owner == label else 0) | _DOTS[x % 2][y % 4])
    tick, wall, corner, floor = "┤│└─" if style.unicode else "+|+-"
    for row in reversed(range(rows)):
        marked = row in (0, rows // 2, rows - 1)
        share = {0: 0, rows - 1: 1}.get(row, (row + 0.5) / rows)
        axis = f"{unscale(low + (high - low) * share):.4g} {tick}" if marked else wall
        line = (cells.get((column, row)) for column in range(style.columns))
        text = "".join(style.cell(*cell) if cell else " " for cell in line)
        yield f"{axis:>{_AXIS_WIDTH}}{text}".rstrip()
    yield f"{corner:>{_AXIS_WIDTH}}{floor * style.columns}"
    start = f"step {first:,}"
    end = f" {last:,}".rjust(style.columns - len(start)) if last > first else ""
    yield f"{'':{_AXIS_WIDTH}}{start}{end}"


def _power(exponent: float) -> float:
    return float(10 ** min(exponent, 308))


def _dot_index(value: float, low: float, high: float, dots: int) -> int:
    return round((value - low) / (high - low) * (dots - 1)) if high > low else 0


def _joined(dots: list[tuple[int, int] | None]) -> Iterator[tuple[int, int]]:
    """Yield the dots, and those on the lines between them. None leaves a gap."""
    for before, dot in itertools.pairwise([None, *dots]):
        if dot:
            (x0, y0), (x1, y1) = before or dot, dot
            count = max(1, abs(x1 - x0), abs(y1 - y0))
            for index in range(1, count + 1):
                yield round(x0 + (x1 - x0) * index / count), round(y0 + (y1 - y0) * index / count)
