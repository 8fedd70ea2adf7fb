"""Curves as a picture. Only this module needs matplotlib."""

import io
import itertools
import math
import warnings
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from yarn_gpu.base.output import printable
from yarn_gpu.cli.render.charts import Curves, drawable
from yarn_gpu.v1.metric_pb2 import Series

_LABEL_CHARACTERS = 60
_MARKED_POINTS = 50
# matplotlib's arithmetic on an axis overflows near the largest float.
_LARGEST = 1e200


def draw(curves: Curves, labels: Sequence[str], log_scale: bool, file_format: str) -> bytes:
    columns = min(len(curves), 2 if len(curves) <= 4 else 3)
    rows = math.ceil(len(curves) / columns)
    legend_columns = 1 if len(labels) == 1 else max(2, columns)
    height = 3.6 * rows + 0.25 * math.ceil(len(labels) / legend_columns)
    figure = Figure(figsize=(max(8, 5.5 * columns), height), layout="constrained")
    colours = {label: f"C{index}" for index, label in enumerate(labels)}
    for number, (name, jobs) in enumerate(curves.items(), 1):
        axes = figure.add_subplot(rows, columns, number)
        drawn = [
            _curve(axes, each, colours[job], log_scale) for job, each in reversed(jobs.items())
        ]
        axes.set_title(_short(name), parse_math=False)
        axes.set(xlabel="Step", yscale="log" if log_scale and any(drawn) else "linear")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
    keys = [Line2D([], [], color=colour) for colour in colours.values()]
    legend = figure.legend(
        keys, map(_short, labels), loc="outside lower center", ncols=legend_columns, frameon=False
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    picture = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(picture, format=file_format, dpi=120)
    return picture.getvalue()


def _curve(axes: Axes, series: Series, colour: str, log_scale: bool) -> bool:
    """Draw one series, and return False if none of its values can be drawn."""
    steps = list(map(float, series.steps))
    values = [
        v if drawable(v, log_scale) and abs(v) < _LARGEST else math.nan for v in series.values
    ]
    marker = "." if len(steps) <= _MARKED_POINTS else ""
    axes.plot(steps, values, color=colour, linewidth=1.2, marker=marker)
    if gaps := [step for step, value in zip(steps, values, strict=True) if math.isnan(value)]:
        at_top = axes.get_xaxis_transform()
        axes.plot(gaps, [1] * len(gaps), "x", color=colour, transform=at_top, clip_on=False)
    for step, (before, attempt) in zip(steps[1:], itertools.pairwise(series.attempts), strict=True):
        if attempt != before:
            axes.axvline(step, color=colour, linestyle=":", linewidth=0.8)
    return len(gaps) < len(steps)


def _short(text: str) -> str:
    text = printable(text)
    return text if len(text) <= _LABEL_CHARACTERS else text[: _LABEL_CHARACTERS - 3] + "..."
