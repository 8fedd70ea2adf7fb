import bisect
import fnmatch
import glob
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from yarn_gpu.base import output
from yarn_gpu.cli import destination, options
from yarn_gpu.cli.connection import Invocation, with_invocation
from yarn_gpu.cli.render import charts, exports
from yarn_gpu.cli.render.checkpoints import losses_first
from yarn_gpu.client import Client
from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu.storage.metrics.points import MAX_STEP, MIN_POINTS
from yarn_gpu.v1.metric_pb2 import Series
from yarn_gpu.v1.sweep_pb2 import Sweep

_CHARTS = 6
_DRAWN_POINTS = 2000
_STEP = click.IntRange(0, MAX_STEP)


@click.command("plot")
@options.job_argument("references", metavar="JOB...", nargs=-1, required=True)
@click.option(
    "--metric",
    "-m",
    "wanted",
    multiple=True,
    metavar="NAME",
    help="Only this metric; * stands for any text. Repeatable.",
)
@click.option("--min-step", type=_STEP, default=0, metavar="N", help="Leave out earlier steps.")
@click.option("--max-step", type=_STEP, default=MAX_STEP, metavar="N", help="Leave out later ones.")
@click.option("--log-scale", is_flag=True, help="Draw values on a logarithmic scale.")
@click.option(
    "--output",
    "-o",
    "picture",
    metavar="FILE",
    type=click.Path(path_type=Path, dir_okay=False),
    help="Draw to a .png, .svg or .pdf file.",
)
@click.option("--csv", "as_csv", is_flag=True, help="Print every point as CSV.")
@with_invocation
def command(
    cli: Invocation,
    references: tuple[str, ...],
    wanted: tuple[str, ...],
    min_step: int,
    max_step: int,
    log_scale: bool,
    picture: Path | None,
    as_csv: bool,
) -> None:
    """Draw and compare the metrics of jobs or sweeps, or export them."""
    if as_csv + cli.as_json + bool(picture) > 1:
        raise BadInputError("Give only one of --output, --csv and --json.")
    if min_step > max_step:
        raise BadInputError(f"--min-step {min_step} is above --max-step {max_step}.")
    if picture:
        destination.check_picture("--output", picture, {})
    client = cli.client
    labels = _labels(client, references)
    if not (as_csv or cli.as_json) and len(labels) > charts.MAX_JOBS:
        cli.note(f"Drawing the first {charts.MAX_JOBS} of {len(labels)} jobs.")
        labels = dict(list(labels.items())[: charts.MAX_JOBS])
    if as_csv or cli.as_json:
        names = _names(client, list(labels), wanted) if wanted else []
        jobs = {job: _every_point(client, job, names, min_step, max_step) for job in labels}
        (exports.print_json if cli.as_json else exports.print_csv)(jobs)
        return
    names = _names(client, list(labels), wanted)
    if not wanted and len(names) > _CHARTS:
        cli.note(f"Not drawn: {', '.join(names[_CHARTS:])}. Choose with --metric.")
        del names[_CHARTS:]
    curves: charts.Curves = {name: {} for name in names}
    for job_id, label in labels.items():
        found = client.thinned_metrics(
            job_id, names, max_points=_DRAWN_POINTS, min_step=min_step, max_step=max_step
        )
        for warning in found.warnings:
            cli.note(f"Warning: job {job_id}: {warning}")
        for series in found.series:
            curves[series.name][label] = series
    if picture:
        from yarn_gpu.cli.render.pictures import draw  # matplotlib is optional, and slow

        file_format = picture.suffix[1:].lower()
        destination.write(picture, draw(curves, list(labels.values()), log_scale, file_format))
    else:
        output.verbatim(charts.draw(curves, list(labels.values()), log_scale))


def _labels(client: Client, references: Sequence[str]) -> dict[str, str]:
    """Return a label for each job id. A sweep's jobs come best first."""
    labels = {}
    for found in (client.get_job_or_sweep(reference) for reference in references):
        if isinstance(found, Sweep):
            for job in found.jobs:
                params = (f"{name}={value}" for name, value in sorted(job.params.items()))
                labels[job.id] = " ".join((job.id, *params))
        else:
            labels.setdefault(found.id, f"{found.id} {found.spec.name}")
    return labels


def _names(client: Client, jobs: list[str], wanted: Sequence[str]) -> list[str]:
    listings = (client.thinned_metrics(job, max_points=MIN_POINTS) for job in jobs)
    known = sorted({name for listing in listings for name in listing.names})
    subject, it = (
        (f"Job {jobs[0]} has", "It has") if len(jobs) == 1 else ("The jobs have", "They have")
    )
    if not known:
        raise YarnGpuError(
            f"{subject} no metrics so far. They come from run.log, or from patterns under "
            "`metrics` in the job file.",
            reason="METRIC_NOT_FOUND",
        )
    chosen: list[str] = []
    for each in wanted:
        pattern = "*".join(map(glob.escape, each.split("*")))
        matches = [each] if each in known else [n for n in known if fnmatch.fnmatchcase(n, pattern)]
        if not matches:
            message = f"{subject} no metric {each!r}. {it} {', '.join(known)}."
            raise YarnGpuError(message, reason="METRIC_NOT_FOUND")
        chosen += matches
    return list(dict.fromkeys(chosen)) or losses_first(known)


def _every_point(
    client: Client, job_id: str, names: list[str], low: int, high: int
) -> Iterator[Series]:
    for piece in client.export_metrics(job_id, names):
        start, end = bisect.bisect_left(piece.steps, low), bisect.bisect_right(piece.steps, high)
        for column in (piece.steps, piece.values, piece.times, piece.attempts):
            del column[end:], column[:start]
        if piece.steps:
            yield piece
