import dataclasses
import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from yarn_gpu.base import output
from yarn_gpu.base.units import counted, format_duration, parse_duration_s
from yarn_gpu.cli import destination, options
from yarn_gpu.errors import BadInputError

if TYPE_CHECKING:
    from yarn_gpu_scheduler.core.model.policy import ReserveAfter
    from yarn_gpu_scheduler.tools.simulator.engine import TraceJob
    from yarn_gpu_scheduler.tools.simulator.report import Summary

_MAX_NODES = 100_000
_LOAD = 0.8
_FILE = click.Path(path_type=Path, dir_okay=False, readable=False)


def _partitions(
    _context: click.Context, _parameter: click.Parameter, text: str | None
) -> dict[str, int] | None:
    if text is None:
        return None
    partitions: dict[str, int] = {}
    for part in text.strip(", ").split(","):
        match = re.fullmatch(r"\s*([^=]*[^=\s])\s*=\s*([0-9]{1,9})\s*", part)
        if not (match and match[1].isprintable() and 1 <= int(match[2]) <= _MAX_NODES):
            raise click.BadParameter(
                f"{part!r} is not NAME=NODES with 1 to {_MAX_NODES:,} nodes. "
                "Write it like vision=8,speech=4."
            )
        if match[1] in partitions:
            raise click.BadParameter(f"{match[1]} is there twice. Name each partition once.")
        partitions[match[1]] = int(match[2])
    return partitions


def _seconds(_context: click.Context, _parameter: click.Parameter, text: str | None) -> Any:
    try:
        return text if text is None else parse_duration_s(_with_unit(text))
    except ValueError as error:
        raise click.BadParameter(f"{error}.") from None


def _reserve_after(_context: click.Context, _parameter: click.Parameter, text: str | None) -> Any:
    from yarn_gpu_scheduler.config.file import parse_reserve_after

    try:
        return text if text is None else parse_reserve_after(_with_unit(text))
    except ValueError as error:
        raise click.BadParameter(f"{error}.") from None


def _with_unit(text: str) -> str:
    return re.sub(r"^([0-9.]+)$", r"\1s", text)


def _not_nan(_context: click.Context, _parameter: click.Parameter, value: float | None) -> Any:
    if value is not None and math.isnan(value):
        raise click.BadParameter("it must be a number.")
    return value


@click.command("simulate")
@click.argument("trace", type=_FILE, required=False)
@click.option(
    "--synthetic",
    type=click.IntRange(1, 1_000_000),
    metavar="JOBS",
    help="In place of TRACE, generate this many jobs.",
)
@click.option(
    "--load",
    type=click.FloatRange(0.01, 100),
    callback=_not_nan,
    metavar="SHARE",
    help=f"How much of the cluster the generated jobs ask for. Default: {_LOAD}.",
)
@click.option(
    "--history", is_flag=True, help="In place of TRACE, replay the scheduler's finished jobs."
)
@click.option(
    "--nodes", type=click.IntRange(1, _MAX_NODES), metavar="N", help="One pool of N nodes."
)
@click.option(
    "--partitions",
    callback=_partitions,
    metavar="NAME=NODES,...",
    help="Each job runs in the partition that its queue names.",
)
@click.option(
    "--gpus-per-node", type=click.IntRange(1, 1024), default=8, show_default=True, metavar="N"
)
@click.option(
    "--policy",
    default="gpu-fifo",
    metavar="NAME",
    help="fifo, gpu-fifo (default), fair or fair-share.",
)
@click.option(
    "--reserve-after",
    callback=_reserve_after,
    metavar="DURATION",
    help="The wait after which nodes are reserved for the first job, or strict, or never. "
    "Default: 1h, or 1d under fair.",
)
@click.option(
    "--lend", is_flag=True, help="Lend a partition's idle GPUs to other partitions' jobs."
)
@click.option(
    "--launch-delay",
    "launch_delay_s",
    default="0",
    callback=_seconds,
    metavar="SECONDS",
    help="How long each attempt holds its GPUs before it runs. Default: 0.",
)
@click.option(
    "--stop-cost",
    "stop_cost_s",
    callback=_seconds,
    metavar="SECONDS",
    help="What a stop adds to a job's next attempt. Default: 40, or 60 above 8 GPUs.",
)
@click.option(
    "--checkpoint-share",
    type=click.FloatRange(0, 1),
    default=1.0,
    callback=_not_nan,
    metavar="SHARE",
    help="The share of jobs that can checkpoint. Default: 1.",
)
@click.option(
    "--elastic-share",
    type=click.FloatRange(0, 1),
    default=0.0,
    callback=_not_nan,
    metavar="SHARE",
    help="The share of jobs on several nodes that can run on half of them. Default: 0.",
)
@click.option(
    "--scaling",
    type=click.FloatRange(0, 1),
    callback=_not_nan,
    metavar="POWER",
    help="An elastic job's speed is its share of its nodes to this power. Default: 0.9.",
)
@click.option("--seed", default=0, metavar="N", help="The seed for all random choices. Default: 0.")
@click.option("--schedule", type=_FILE, metavar="OUT.csv", help="Write who held what, and when.")
@click.option("--plot", type=_FILE, metavar="OUT.png", help="Draw waiting times and utilisation.")
@options.local
@options.as_json
def command(
    trace: Path | None,
    synthetic: int | None,
    load: float | None,
    history: bool,
    nodes: int | None,
    partitions: dict[str, int] | None,
    gpus_per_node: int,
    policy: str,
    reserve_after: "ReserveAfter | None",
    lend: bool,
    launch_delay_s: float,
    stop_cost_s: float | None,
    checkpoint_share: float,
    elastic_share: float,
    scaling: float | None,
    seed: int,
    schedule: Path | None,
    plot: Path | None,
    local: bool,
    as_json: bool,
) -> None:
    """Replay the jobs in TRACE, a CSV file, under a policy.

    TRACE has the columns job, submit_s, duration_s and gpus, and may have user, queue and
    time_limit_s. It may also be the output of Slurm's `sacct -P`. The scheduler's own code makes
    every decision, and no cluster is needed.
    """
    _require(
        (trace, synthetic, history or None).count(None) == 2,
        "Give one of TRACE, --synthetic and --history.",
    )
    _require((nodes is None) != (partitions is None), "Give either --nodes or --partitions.")
    _require(load is None or synthetic is not None, "--load goes with --synthetic.")
    _require(not local or history, "--local goes with --history.")
    _require(not lend or partitions is not None, "--lend goes with --partitions.")
    _require(scaling is None or elastic_share > 0, "--scaling goes with --elastic-share.")
    _require(
        checkpoint_share > 0 or not elastic_share,
        "Only a job that can checkpoint can be elastic. Raise --checkpoint-share.",
    )
    _check_policy(policy)
    _check_outputs(trace, schedule, plot)
    from yarn_gpu_scheduler.tools.simulator import engine, report

    partitions = partitions or {"": nodes or 0}
    gpus = {name: count * gpus_per_node for name, count in partitions.items()}
    jobs = _history(local) if history else _jobs(trace, synthetic or 0, gpus, load or _LOAD, seed)
    try:
        result = engine.simulate(
            jobs,
            partitions=partitions,
            policy=policy,
            reserve_after=reserve_after,
            gpus_per_node=gpus_per_node,
            lend=lend,
            launch_delay_s=launch_delay_s,
            checkpoint_share=checkpoint_share,
            seed=seed,
            stop_cost_s=stop_cost_s,
            elastic_share=elastic_share,
            scaling=engine.DEFAULT_SCALING if scaling is None else scaling,
        )
    except BadInputError as error:
        flag = "--nodes" if nodes else "--partitions, or use --nodes"
        raise BadInputError(f"{error} Change the job or {flag}.", reason=error.reason) from None
    if elastic_share and not any(job.is_elastic for job in result.jobs):
        output.note(
            "--elastic-share made no job elastic. It picks among the jobs that can checkpoint and "
            f"take several whole nodes of {counted(gpus_per_node, 'GPU')}."
        )
    files = {schedule: report.schedule_csv(result)} if schedule else {}
    if plot:
        from yarn_gpu_scheduler.tools.simulator.plot import draw

        title = f"{len(jobs):,} jobs under {policy}"
        files[plot] = draw(result, sum(gpus.values()), title, plot.suffix[1:].lower())
    for path, data in files.items():
        destination.write(path, data)
    summary = report.summarise(result, sum(gpus.values()))
    if as_json:
        output.json_document({"policy": policy, **dataclasses.asdict(summary)})
    else:
        output.show(_describe(policy, summary))


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise click.UsageError(problem)


def _check_policy(policy: str) -> None:
    from yarn_gpu_scheduler.core.policies import POLICIES

    _require(policy in POLICIES, f"There is no policy {policy!r}. Use {', '.join(POLICIES)}.")


def _check_outputs(trace: Path | None, schedule: Path | None, plot: Path | None) -> None:
    if schedule:
        destination.check("--schedule", schedule, {"TRACE": trace})
    if plot:
        destination.check_picture("--plot", plot, {"TRACE": trace, "--schedule": schedule})


def _jobs(
    trace: Path | None, count: int, gpus: dict[str, int], load: float, seed: int
) -> "list[TraceJob]":
    from yarn_gpu_scheduler.tools.simulator.synthetic import make_workload
    from yarn_gpu_scheduler.tools.simulator.trace import read_trace

    return read_trace(trace, output.note) if trace else make_workload(count, gpus, load, seed)


def _history(local: bool) -> "list[TraceJob]":
    from yarn_gpu.cli import connection
    from yarn_gpu_scheduler.tools.simulator.history import from_history

    with connection.connect(local=local) as client:
        return from_history(client.list_jobs())


def _describe(policy: str, summary: "Summary") -> list[str]:
    by_kind = []
    if summary.mean_delay_saving_s is not None and summary.mean_delay_not_saving_s is not None:
        by_kind = [
            ("Mean delay, jobs that save", _time(summary.mean_delay_saving_s)),
            ("Mean delay, other jobs", _time(summary.mean_delay_not_saving_s)),
        ]
    return output.table(
        [
            ("Policy", policy),
            ("Jobs", f"{summary.jobs:,}"),
            ("Mean completion", _time(summary.mean_completion_s)),
            ("Mean wait", _time(summary.mean_wait_s)),
            ("Mean delay", _time(summary.mean_delay_s)),
            *by_kind,
            ("95% delayed at most", _time(summary.p95_delay_s)),
            ("Worst delay", _time(summary.max_delay_s)),
            ("Stops", f"{summary.stops:,}"),
            ("Utilisation", f"{summary.utilisation:.1%}"),
        ]
    )


def _time(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds:,.0f} s ({format_duration(round(seconds / 60) * 60)})"
