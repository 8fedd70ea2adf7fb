"""Draws the charts of a replay. Only this module needs matplotlib."""

import io
import itertools
from collections import defaultdict

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

from yarn_gpu_scheduler.tools.simulator.engine import Result
from yarn_gpu_scheduler.tools.simulator.report import delay_s

_TICKS = {0: "0", 10: "10 s", 60: "1 min", 600: "10 min", 3600: "1 h", 21600: "6 h"}
_TICKS |= {86400: "1 day", 604800: "1 week", 2592000: "30 days"}
_UNITS = (("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 1))
_SIZES = (("1 GPU", 1, 1), ("2 to 8 GPUs", 2, 8), ("over 8 GPUs", 9, np.inf))
_PERIODS = 300
_BELOW = (0.5, -0.14)


def draw(result: Result, gpus: int, title: str, file_format: str) -> bytes:
    figure = Figure(figsize=(12, 4.5), layout="constrained")
    figure.suptitle(title, parse_math=False)
    _waiting(figure.add_subplot(1, 2, 1), result)
    _utilisation(figure.add_subplot(1, 2, 2), result, gpus)
    for axes in figure.axes:
        axes.set_ylim(0, 1.02)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.3)
    picture = io.BytesIO()
    figure.savefig(picture, format=file_format, dpi=120)
    return picture.getvalue()


def _waiting(axes: Axes, result: Result) -> None:
    right_s = max(60, 1.5 * max(map(delay_s, result.jobs)))
    for label, min_gpus, max_gpus in _SIZES:
        delays = sorted(delay_s(job) for job in result.jobs if min_gpus <= job.gpus <= max_gpus)
        if delays:
            shares = np.arange(len(delays) + 1) / len(delays)
            label = f"{label} ({len(delays):,} jobs)"
            axes.step([0, *delays, right_s], [*shares, 1], where="post", label=label)
    # Most delays are 0, which a plain log scale cannot show.
    axes.set_xscale("symlog", linthresh=10)
    axes.set_xticks(list(_TICKS), list(_TICKS.values()))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlim(0, right_s)
    axes.set(title="Waiting time", xlabel="Delay", ylabel="Jobs delayed no longer")
    if axes.lines:
        axes.legend(loc="upper center", bbox_to_anchor=_BELOW, ncols=3, frameon=False)


def _utilisation(axes: Axes, result: Result, gpus: int) -> None:
    first_s = min(job.submit_s for job in result.jobs)
    span_s = max(1, max(job.end_s for job in result.jobs) - first_s)
    changes: dict[float, int] = defaultdict(int, {0: 0})
    for row in result.schedule:
        changes[row.start_s - first_s] += row.gpus
        changes[row.end_s - first_s] -= row.gpus
    times = sorted(changes)
    held = list(itertools.accumulate(changes[time] for time in times))
    # The use is averaged over each period, since sampling it would miss short jobs.
    served = np.concatenate(([0], np.cumsum(np.diff(times) * held[:-1])))
    edges = np.linspace(0, span_s, _PERIODS + 1)
    shares = np.diff(np.interp(edges, times, served)) / np.diff(edges) / gpus
    unit, unit_s = next((unit for unit in _UNITS if span_s >= 3 * unit[1]), _UNITS[-1])
    axes.stairs(shares, edges / unit_s, fill=True, alpha=0.7)
    last_s = max(job.submit_s for job in result.jobs) - first_s
    axes.axvline(last_s / unit_s, color="black", linestyle=":", label="Last submit")
    axes.set_xlim(0, span_s / unit_s)
    axes.set(title="Utilisation", xlabel=f"Time ({unit})", ylabel=f"Held, of {gpus:,} GPUs")
    axes.legend(loc="upper center", bbox_to_anchor=_BELOW, frameon=False)
