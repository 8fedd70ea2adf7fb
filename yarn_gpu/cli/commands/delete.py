from typing import NamedTuple

import click

from yarn_gpu.base import output
from yarn_gpu.base.units import counted, format_bytes
from yarn_gpu.cli import options, selection
from yarn_gpu.cli.connection import Invocation, with_invocation
from yarn_gpu.cli.render import jobs as render_jobs
from yarn_gpu.errors import DeadlineError, UnreachableError, YarnGpuError
from yarn_gpu.protocol.plain import state_name, to_plain
from yarn_gpu.v1.api_pb2 import DeleteJobResponse
from yarn_gpu.v1.job_pb2 import Job


class _Deletion(NamedTuple):
    job: Job
    response: DeleteJobResponse


@click.command("delete")
@options.job_argument("references", metavar="JOB...", nargs=-1, required=True)
@options.yes
@with_invocation
def command(cli: Invocation, references: tuple[str, ...], yes: bool) -> None:
    """Delete ended jobs or whole sweeps, with their logs, outputs and checkpoints.

    It shows what goes, and asks first. A job whose files another job uses stays.
    """
    jobs = selection.named_jobs(cli.client, references)
    going, refusals = _plan([_Deletion(job, cli.client.delete(job, dry_run=True)) for job in jobs])
    for refusal in refusals.values():
        cli.note(f"Not deleting: {refusal}")
    if going:
        cli.note("\n".join(_preview(going)))
        if not yes:
            selection.confirm(f"Delete {_summary(going)} for good?", "Nothing was deleted.")
    deleted = []
    for job, _ in going:
        try:
            deleted.append(_Deletion(job, cli.client.delete(job)))
            cli.warn(deleted[-1].response.warnings)
        except (UnreachableError, DeadlineError):
            raise
        except YarnGpuError as error:
            refusals[job.id] = str(error)
            cli.note(f"Not deleting: {error}")
    if cli.as_json:
        gone = [{"job_id": job.id, **to_plain(response)} for job, response in deleted]
        kept = [{"job_id": job_id, "message": text} for job_id, text in refusals.items()]
        output.json_document({"deleted": gone, "refused": kept})
    elif deleted:
        output.show([f"Deleted {_summary(deleted)}."])
    if refusals:
        raise click.exceptions.Exit(1)


def _plan(dry_runs: list[_Deletion]) -> tuple[list[_Deletion], dict[str, str]]:
    """Return the jobs that can go, each after those that it waits for, and why the rest stay."""
    going: dict[str, _Deletion] = {}

    def can_go(each: _Deletion) -> bool:
        first = set(each.response.delete_first)
        return not each.response.refusal or bool(first and first <= going.keys())

    while ready := [each for each in dry_runs if each.job.id not in going and can_go(each)]:
        going |= {each.job.id: each for each in ready}
    refusals = {job.id: response.refusal for job, response in dry_runs if job.id not in going}
    return list(going.values()), refusals


def _preview(going: list[_Deletion]) -> list[str]:
    rows = [
        (job.id, job.spec.name, job.owner, state_name(job.state), render_jobs.stored(r), r.folder)
        for job, r in going
    ]
    lines = output.table([("JOB", "NAME", "OWNER", "STATE", "STORAGE", "FOLDER"), *rows])
    kept = sorted({response.kept_folder for _, response in going} - {""})
    return lines + [f"The checkpoints in {folder} stay there." for folder in kept]


def _summary(deletions: list[_Deletion]) -> str:
    size = format_bytes(sum(each.response.stored_bytes for each in deletions))
    return f"{counted(len(deletions), 'job')} and {size} of files"
