import time

import click

from yarn_gpu.base.units import counted
from yarn_gpu.cli import options, selection, sweeping
from yarn_gpu.cli.connection import Invocation, with_invocation
from yarn_gpu.cli.render import jobs as render_jobs
from yarn_gpu.client import has_ended
from yarn_gpu.client.client import PAGE_SIZE
from yarn_gpu.protocol.plain import state_name
from yarn_gpu.protocol.references import number_of
from yarn_gpu.v1.api_pb2 import ListJobsRequest
from yarn_gpu.v1.api_pb2_grpc import SchedulerServiceStub
from yarn_gpu.v1.job_pb2 import JOB_STATE_CANCELLED, JOB_STATE_PENDING, Job, JobState
from yarn_gpu.v1.sweep_pb2 import Sweep

_WAIT_S = 15
_UNFINISHED = [state for state in JobState.values() if state and not has_ended(Job(state=state))]


@click.command("cancel")
@options.job_argument("references", metavar="[JOB]...", nargs=-1)
@click.option("--all", "-a", "everything", is_flag=True, help="All the jobs that `list` shows.")
@options.job_filters
@options.yes
@with_invocation
def command(
    cli: Invocation,
    references: tuple[str, ...],
    everything: bool,
    states: tuple[str, ...],
    name: str | None,
    user: str | None,
    queue: str | None,
    sweep: str | None,
    yes: bool,
) -> None:
    """Cancel jobs or whole sweeps, and wait briefly for them to end.

    Name them, or choose them with the filters of `list`. If a filter finds other users' jobs, as
    an operator's can, it asks first.
    """
    if bool(references) == any((everything, states, name, user, queue, sweep)):
        raise click.UsageError("Name the jobs, or give --all or filters such as --state, not both.")
    if len(references) == 1:
        _cancel_one(cli, references[0])
    elif references:
        _cancel_many(cli, selection.named_jobs(cli.client, references))
    else:
        wanted = [state for state in _UNFINISHED if not states or state_name(state) in states]
        request = ListJobsRequest(
            states=wanted,
            name=name or "",
            owner=user or "",
            queue=queue or "",
            sweep_id=sweep or "",
            page_size=PAGE_SIZE,
        )
        # With no states, the request would match every job.
        _cancel_many(cli, _matching(cli, request, ask=not (yes or user)) if wanted else [])


def _matching(cli: Invocation, request: ListJobsRequest, *, ask: bool) -> list[Job]:
    pages = list(cli.client.pages(cli.client.stub(SchedulerServiceStub).ListJobs, request))
    jobs = [job for page in pages for job in page.jobs]
    if ask and (others := sum(job.owner != pages[0].caller for job in jobs)):
        cli.note("\n".join(render_jobs.job_table(jobs)))
        question = f"Cancel {counted(len(jobs), 'job')}, including {others} of other users?"
        selection.confirm(question, "Nothing was cancelled.")
    return jobs


def _cancel_one(cli: Invocation, reference: str) -> None:
    found = cli.client.get_job_or_sweep(reference)
    if isinstance(found, Sweep):
        sweeping.cancel(cli, found, timeout_s=_WAIT_S)
        return
    job = cli.client.cancel(found)
    if not has_ended(job):
        *_, job = cli.client.watch(job.id, timeout_s=_WAIT_S)
    cli.show(job, _lines)
    if not has_ended(job):
        cli.note(f"It is still stopping. `yarn-gpu wait {job.id}` returns when it has ended.")


def _cancel_many(cli: Invocation, jobs: list[Job]) -> None:
    # The newest waiting job goes first, or it could start in the room that another has just left.
    jobs.sort(key=lambda job: (job.state != JOB_STATE_PENDING, -number_of(job.id)))
    jobs = [cli.client.cancel(job) for job in jobs]
    give_up_s = time.monotonic() + _WAIT_S
    for index, job in enumerate(jobs):
        if not has_ended(job):
            *_, jobs[index] = cli.client.watch(job, timeout_s=max(0, give_up_s - time.monotonic()))
    none = "No unfinished job matches."
    cli.show_list("jobs", jobs, lambda jobs: [line for job in jobs for line in _lines(job)], none)
    if stopping := sum(not has_ended(job) for job in jobs):
        cli.note(f"{counted(stopping, 'job')} of these will end once the ranks are gone.")


def _lines(job: Job) -> list[str]:
    if has_ended(job) and job.state != JOB_STATE_CANCELLED:
        return [f"Job {job.id} had already ended: {state_name(job.state)}."]
    return render_jobs.headline(job)
