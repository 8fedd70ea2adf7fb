"""Submitting, naming and resuming, on a real journal and core, with nothing launched."""

import asyncio
import math

import pytest
from past import engine_on, submissions_on
from people import refused

from yarn_gpu.spec import After, JobSpec, Ranking, Sweep
from yarn_gpu.v1.api_pb2 import ResumeJobRequest, SubmitJobRequest
from yarn_gpu.v1.job_pb2 import JOB_STATE_FAILED, JOB_STATE_RUNNING
from yarn_gpu_scheduler.access.authentication import Caller
from yarn_gpu_scheduler.access.references import References
from yarn_gpu_scheduler.api.sweeps import describe_sweep
from yarn_gpu_scheduler.config.file import Access, Config
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.jobs import EndReason, Outcome, State
from yarn_gpu_scheduler.core.model.training import Progress
from yarn_gpu_scheduler.engine.job_folders import JobFolders
from yarn_gpu_scheduler.engine.sweeps import jobs_of
from yarn_gpu_scheduler.files.stores import Stores
from yarn_gpu_scheduler.state.journal import Journal
from yarn_gpu_scheduler.state.spool import Spool

OWNER, OTHER, ADMIN = Caller("owner", False), Caller("other", False), Caller("admin", True)


def grid(size, **keys):
    return Sweep(grid={"lr": tuple(map(str, range(size)))}, **keys)


class Site:
    def __init__(self, folder):
        access = Access(max_jobs_per_user=1000, trust_all_users=True)
        self.config = Config(state_dir=str(folder), backend="local", access=access)
        self.journal, self.spool = Journal(folder / "journal.db"), Spool(folder)
        self.restart()

    def restart(self):
        self.engine = engine = engine_on(self.journal)
        folders = JobFolders(engine, self.spool, Stores())
        self.submissions = submissions_on(self.config, engine, self.spool, folders)
        self.references = References(engine)

    def submit(self, caller=OWNER, request_id="", values=None, **keys):
        spec = JobSpec(**{"command": "true", **keys}).to_proto()
        request = SubmitJobRequest(spec=spec, request_id=request_id, secrets=values)
        return asyncio.run(self.submissions.submit(request, caller, None))

    def resume(self, job, **keys):
        spec = JobSpec(command="true", **keys).to_proto() if keys else None
        request = ResumeJobRequest(job_id=job.id, spec=spec, from_start=True)
        return asyncio.run(self.submissions.resume(request, OWNER))

    def end(self, job, reason=EndReason.COMPLETED, **metrics):
        job = self.engine.job(job.id)
        job.status.progress = Progress(1, metrics=metrics)
        name = ev.AllocationId(job.id, job.allocations[-1].number)
        self.engine.handle(ev.AllocationEnded(name, Outcome(reason, "", exits_confirmed=True)))

    def reason(self, job):
        job = self.engine.job(job.id)
        return "placed" if job.allocation else self.engine.waiting_reason(job).reason

    def jobs(self, first):
        return jobs_of(self.engine, first.sweep.id)


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path)
    yield site
    site.journal.close()


def test_a_sweep_is_queued_once_and_each_job_has_its_own_params_and_secrets(site):
    keys = {"sweep": grid(3, max_running=1), "params": {"a": "b"}, "secrets": ("KEY",)}
    first = site.submit(request_id="once", values={"KEY": "hush"}, **keys)
    site.restart()
    assert site.submit(request_id="once").id == first.id
    jobs = site.jobs(first)
    assert [job.number for job in jobs] == [1, 2, 3]
    assert site.journal.last_number() == 3
    site.end(first)
    assert [site.reason(job) for job in jobs] == ["COMPLETED", "placed", "SWEEP_CAP"]
    for number, job in enumerate(jobs[1:], 1):
        task = site.submissions.task(job.id)
        assert (task.spec.params, task.secrets) == ({"a": "b", "lr": str(number)}, {"KEY": "hush"})
        assert task.folder.endswith(f"/jobs/{job.id}")
        assert not task.spec.HasField("sweep")


def test_an_operators_own_secrets_never_reach_a_job_that_they_resume(site):
    job = site.submit(secrets=("KEY",), values={"KEY": "the owner's"})
    request = ResumeJobRequest(job_id=job.id, secrets={"KEY": "the operator's"}, from_start=True)
    site.engine.handle(ev.SuspendRequested(job.id))
    asyncio.run(site.submissions.resume(request, ADMIN))
    assert site.submissions.task(job.id).secrets == {"KEY": "the owner's"}
    site.end(job)
    with refused("NOT_OWNER", "needs KEY again, which only its owner can give"):
        asyncio.run(site.submissions.resume(request, ADMIN))


def test_a_sweep_that_is_refused_leaves_nothing(site):
    site.submit()
    with refused("TOO_MANY_JOBS", "has 1 unfinished jobs, the sweep has 1000, and the limit"):
        site.submit(sweep=grid(1000))
    with refused("BAD_INPUT", "over 32 MiB"):
        site.submit(sweep=grid(999), env={"A": "x" * 40_000})
    with refused("BAD_INPUT", "command: is empty"):
        site.submit(command=("${params.a}",), sweep=Sweep(grid={"a": ("true", "")}))
    assert site.journal.last_number() == len(site.engine.jobs) == 1


def test_jobs_are_ranked_and_the_best_can_be_resumed_under_the_cap(site):
    best = Ranking(metric="loss", direction="min")
    jobs = site.jobs(site.submit(name="net", sweep=grid(5, max_running=1, best=best)))
    with refused("NO_BEST_JOB", "none of its jobs has reported 'loss'"):
        site.references.job("net/best", OWNER)
    site.end(jobs[0], loss=None)
    site.end(jobs[1], EndReason.RANK_FAILED, loss=0.1)
    site.end(jobs[2], loss=0.5, top=1)
    site.end(jobs[3], loss=0.3, top=0)
    site.restart()
    sweep = describe_sweep(site.engine, jobs[0].sweep.id)
    assert [row.params for row in sweep.jobs] == [{"lr": lr} for lr in "32104"]
    assert math.isnan(sweep.jobs[3].progress.metrics["loss"])
    assert (sweep.state, sweep.best_job_id) == (JOB_STATE_RUNNING, jobs[3].id)
    assert sweep.message == "5 jobs: 1 starting, 3 succeeded, 1 failed."
    by_top = describe_sweep(site.engine, sweep.id, Ranking(metric="top", direction="max"))
    assert by_top.best_job_id == jobs[2].id

    winner = site.references.job("net/best", OWNER)
    with refused("BAD_INPUT", "one job"):
        site.resume(winner, sweep=grid(2))
    assert site.reason(site.resume(winner, name="final")) == "SWEEP_CAP"
    assert site.references.job("final", OWNER).id == jobs[3].id
    site.end(jobs[4])
    site.end(winner)
    assert describe_sweep(site.engine, sweep.id).state == JOB_STATE_FAILED


def test_names_mean_the_callers_newest_and_tell_nothing_of_others(site):
    find = site.references.job
    site.submit(name="net")
    newest, digits = site.submit(name="net"), site.submit(name="1")
    theirs = site.submit(OTHER, name="net")
    private = site.submit(OTHER, name="private", sweep=grid(2))
    assert [find(text, OWNER).number for text in ("net", "last", "1")] == [2, digits.number, 1]
    assert (find("net", OTHER), find(newest.id, ADMIN)) == (theirs, newest)
    for caller, text in [(OWNER, "private"), (OWNER, "private/best"), (ADMIN, "last")]:
        with refused("JOB_NOT_FOUND"):
            find(text, caller)
    for text in (theirs.id, "4", private.sweep.id, f"{private.sweep.id}/best", "5/best"):
        with refused("NOT_OWNER"):
            find(text, OWNER)
    for text in ("private", "last", private.sweep.id):
        with refused("NOT_A_JOB", f"`yarn-gpu status {private.sweep.id}` shows.$"):
            find(text, OTHER)
    for text, reason in [(theirs.id, "NOT_OWNER"), ("private", "JOB_NOT_FOUND")]:
        with refused(reason, "after.ended"):
            site.submit(after=After(ended=text))


def test_after_is_pinned_to_ids_and_judged_at_once_for_what_has_ended(site):
    done, swept = site.submit(name="prepare"), site.submit(name="net", sweep=grid(2))
    site.end(done)
    site.end(swept, EndReason.RANK_FAILED)
    job = site.submit(after=After(succeeded="prepare", failed="net"))
    pinned = JobSpec.from_proto(site.journal.task(job.id).spec).after
    assert pinned == After(succeeded=done.id, failed=swept.sweep.id)
    never = site.submit(after=After(succeeded="net"), sweep=grid(2))
    assert [site.reason(each) for each in site.jobs(never)] == ["AFTER_UNMET"] * 2
    assert f"but job {swept.id} failed" in never.message

    # What has been met needs no record of the jobs that met it.
    site.journal.forget([done, swept])
    site.restart()
    assert site.reason(job) == "AFTER"
    site.end(site.jobs(swept)[0])
    assert site.reason(job) == "placed"
    site.end(job)
    assert site.reason(site.resume(job)) == "placed"
    summary = describe_sweep(site.engine, swept.sweep.id).message
    assert summary == "2 jobs: 1 succeeded, 1 deleted or pruned."
    with refused("JOB_NOT_FOUND", "has been deleted or pruned"):
        site.submit(after=After(succeeded="net"))


def test_a_broken_pipeline_is_repaired_by_resuming_in_order(site):
    first = site.submit()
    second = site.submit(after=After(succeeded="last"))
    third = site.submit(after=After(succeeded="last"))
    site.end(first, EndReason.RANK_FAILED)
    site.restart()
    with refused("AFTER_UNMET", "that job failed. Resume that first"):
        site.resume(second)
    assert site.engine.job(second.id).state == State.CANCELLED
    jobs = [site.resume(job) for job in (first, second, third)]
    assert [site.reason(job) for job in jobs] == ["placed", "AFTER", "AFTER"]
    site.engine.handle(ev.CancelRequested(second.id))
    assert site.reason(site.resume(third, after=None)) == "placed"


def test_no_resume_makes_a_job_wait_for_itself(site):
    first = site.submit(name="net", sweep=grid(2))
    middle = site.submit(after=After(ended="net"), sweep=grid(2))
    last, apart = site.submit(after=After(ended="last")), site.submit()
    site.engine.handle(ev.SuspendRequested(first.id))
    for target in (first.id, first.sweep.id, middle.id, middle.sweep.id, last.id):
        with refused("AFTER_CYCLE", f"by way of {target}"):
            site.resume(first, after=After(ended=(apart.id, target)))
    assert site.reason(site.resume(first, after=After(ended=apart.id))) == "AFTER"


def test_what_was_met_stays_met_for_a_job_that_is_cancelled_at_submit(site):
    good, bad = site.submit(), site.submit()
    site.end(good)
    site.end(bad, EndReason.RANK_FAILED)
    job = site.submit(after=After(succeeded=(good.id, bad.id)))
    assert site.reason(job) == "AFTER_UNMET"
    site.resume(good)
    site.end(site.resume(bad))
    assert site.reason(site.resume(job)) == "placed"
