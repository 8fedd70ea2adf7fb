"""The one style of the benchmarks' plots: small SVG files, with ours in blue and others in grey."""

import statistics

import matplotlib
from matplotlib.figure import Figure

OURS, OTHERS, MARK = "#2563eb", "#9ca3af", "#dc2626"
PALETTE = [OURS, "#f59e0b", "#10b981", "#8b5cf6", OTHERS, MARK]
_INK = "#1f2937"

matplotlib.rcParams.update(
    {
        "axes.axisbelow": True,
        "axes.edgecolor": "#d1d5db",
        "axes.labelcolor": "#6b7280",
        "axes.prop_cycle": matplotlib.cycler(color=PALETTE),
        "axes.spines.right": False,
        "axes.spines.top": False,
        "axes.titlelocation": "left",
        "axes.titlesize": 10,
        "axes.titleweight": "bold",
        "font.sans-serif": ["DejaVu Sans", "Verdana", "sans-serif"],
        "font.size": 9,
        "grid.color": "#e5e7eb",
        "legend.frameon": False,
        # Text stays text, and the same figures give the same file.
        "svg.fonttype": "none",
        "svg.hashsalt": "yarn-gpu",
        "text.color": _INK,
        "xtick.color": "#6b7280",
        "ytick.color": "#6b7280",
        "ytick.labelcolor": _INK,
    }
)


def figure(rows=1, columns=1, height=3.0, **shared):
    """A figure as wide as a page, and a flat list of its axes."""
    whole = Figure(figsize=(9, height), layout="constrained")
    return whole, list(whole.subplots(rows, columns, squeeze=False, **shared).flat)


def bars(axes, title, samples, unit, ours=None):
    """A bar at the median of each contender's samples, with a whisker over their range."""
    # Where nothing is compared with yarn-gpu, every bar is its own.
    ours = ours or (lambda name: "yarn-gpu" in name or not any("yarn-gpu" in n for n in samples))
    for row, (name, values) in enumerate(samples.items()):
        middle = statistics.median(values)
        axes.barh(row, middle, height=0.62, color=OURS if ours(name) else OTHERS)
        axes.hlines(row, min(values), max(values), color=_INK, linewidth=1)
        label = f"{middle:,.0f}" if middle >= 100 else f"{middle:.3g}"
        axes.annotate(label, (max(values), row), (4, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(samples)), list(samples))
    axes.set(title=title, xlabel=unit, ylim=(len(samples) - 0.5, -0.5))
    axes.tick_params(axis="y", length=0)
    axes.margins(x=0.16)
    axes.locator_params(axis="x", nbins=5)
    axes.set_xlim(0, None if any(map(any, samples.values())) else 1)
    axes.grid(axis="x")


def of_measures(report, measures, **style):
    """A panel of bars for each measure of a Report, two to a row."""
    measures = [measure for measure in measures if measure in report.samples]
    columns = min(2, len(measures))
    rows = -(-len(measures) // columns)
    most = max(len(report.samples[measure]) for measure in measures)
    whole, panels = figure(rows, columns, height=rows * (0.9 + 0.32 * most))
    for axes, measure in zip(panels, measures, strict=False):
        bars(axes, measure, report.samples[measure], report.units[measure], **style)
    for axes in panels[len(measures) :]:
        axes.remove()
    return whole


def save(whole, path):
    whole.savefig(path, metadata={"Date": None, "Creator": None})
