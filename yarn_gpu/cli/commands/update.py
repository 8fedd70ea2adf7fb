import click

from yarn_gpu.base.units import format_duration
from yarn_gpu.cli import options
from yarn_gpu.cli.connection import Invocation, with_invocation
from yarn_gpu.client import has_ended
from yarn_gpu.errors import BadInputError, DeadlineError, UnreachableError, YarnGpuError
from yarn_gpu.protocol.plain import state_name
from yarn_gpu.v1.job_pb2 import Job
from yarn_gpu.v1.sweep_pb2 import Sweep


@click.command("update")
@options.job
@click.option(
    "--set",
    "overrides",
    multiple=True,
    required=True,
    metavar="KEY=VALUE",
    help="time_limit, priority, retries, name or queue. Repeatable.",
)
@with_invocation
def command(cli: Invocation, job_id: str, overrides: tuple[str, ...]) -> None:
    """Change an unfinished job, or each one of a sweep, with no restart.

    A waiting job keeps its place. Only a waiting job can change its queue.
    """
    found = cli.client.get_job_or_sweep(job_id)
    if isinstance(found, Sweep):
        _update_sweep(cli, found, overrides)
        return
    job = cli.client.update(found, overrides=overrides)
    cli.show(job, lambda job: [_line(job)])
    cli.warn(each for each in job.warnings if each not in found.warnings)


def _update_sweep(cli: Invocation, sweep: Sweep, overrides: tuple[str, ...]) -> None:
    if any(each.partition("=")[0].strip() == "name" for each in overrides):
        raise BadInputError(
            "A sweep keeps its name. To rename one of its jobs, give that job's id."
        )
    if has_ended(sweep):
        raise YarnGpuError(f"All the jobs of {sweep.id} have ended.", reason="WRONG_STATE")
    jobs = [job for job in cli.client.list_jobs(sweep_id=sweep.id) if not has_ended(job)]
    updated, warnings, refusals = [], dict[str, None](), dict[str, None]()
    for job in reversed(jobs):
        try:
            updated.append(cli.client.update(job, overrides=overrides))
        except (BadInputError, UnreachableError, DeadlineError):
            raise
        except YarnGpuError as error:
            refusals[str(error)] = None
        else:
            warnings |= {each: None for each in updated[-1].warnings if each not in job.warnings}
    cli.show_list("jobs", updated, lambda jobs: list(map(_line, jobs)), "No job was changed.")
    cli.warn(warnings)
    for refusal in refusals:
        cli.note(f"Error: {refusal}")
    if refusals:
        raise click.exceptions.Exit(1)


def _line(job: Job) -> str:
    spec, limit_s = job.spec, job.time_limit.ToMilliseconds() / 1000
    return (
        f"Job {job.id} is {state_name(job.state)} with name {spec.name}, queue {spec.queue}, "
        f"priority {spec.priority}, retries {spec.retries} and "
        f"{f'time_limit {format_duration(limit_s)}' if limit_s else 'no time_limit'}."
    )
