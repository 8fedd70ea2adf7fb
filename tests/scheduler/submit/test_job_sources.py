"""`job://` sources: the job is bound at submit, and its files when the other job starts."""

import asyncio
import contextlib
from pathlib import Path

import pytest
from harness import LocalCluster
from people import refused
from scheduler.submit.test_from_after import TRAIN
from scheduler.submit.test_sweeps import ADMIN, OTHER, OWNER, Site, grid

from yarn_gpu import JobSpec, Runtime
from yarn_gpu.errors import BadInputError
from yarn_gpu.spec import After
from yarn_gpu.spec.sweeps import Ranking
from yarn_gpu.v1.api_pb2 import ResumeJobRequest
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.jobs import Attempt, EndReason, Outcome

LOWEST_LOSS = Ranking(metric="loss", direction="min")


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path)
    with contextlib.closing(site.journal):
        yield site


def taking(url):
    return {"runtime": Runtime(files={"in": url})}


def bound(site, job):
    task = site.submissions.task(job.id)
    return asyncio.run(site.submissions.sources.bind(task)) or task.bound_sources["in"]


@pytest.mark.parametrize(
    "url",
    ["job://a", "job://a/checkpoints", "job:///outputs", "job:a/outputs", "job://a/outputs/.."],
)
def test_a_wrong_form_is_refused_with_the_right_ones(url):
    with pytest.raises(BadInputError, match="must be job://JOB/outputs or job://JOB/checkpoints/"):
        taking(url)


def test_a_job_waits_across_a_restart_for_the_job_that_the_name_meant_at_submit(site):
    first = site.submit(name="a/b")
    waiting = site.submit(**taking("job://a/b/outputs/model/"))
    later = site.submit(name="a/b")
    site.restart()
    assert site.engine.task(waiting.id).spec.runtime.files == {
        "in": f"job://{first.id}/outputs/model"
    }
    site.end(later)
    assert site.reason(waiting) == "AFTER"
    site.end(first)
    assert (site.reason(waiting), bound(site, waiting).job_id) == ("placed", first.id)


def test_a_failed_source_cancels_the_job_unless_its_after_takes_any_end(site):
    source = site.submit()
    keys = taking(f"job://{source.id}/outputs")
    waiting, tolerant = site.submit(**keys), site.submit(**keys, after=After(ended=(source.id,)))
    site.end(source, EndReason.RANK_FAILED)
    assert [site.reason(job) for job in (waiting, tolerant)] == ["AFTER_UNMET", "placed"]
    assert f"job {source.id} to succeed, but that job failed" in site.engine.job(waiting.id).message
    advice = f"--set after.ended={source.id}"
    assert advice in site.submit(**keys).message
    with refused("AFTER_UNMET", advice):
        site.resume(waiting)
    assert site.reason(site.resume(waiting, **keys, after=After(ended=(source.id,)))) == "placed"


def test_a_pipeline_is_repaired_by_resuming_in_order_and_never_waits_for_itself(site):
    source = site.submit()
    waiting = site.submit(**taking("job://last/outputs"))
    site.end(source, EndReason.RANK_FAILED)
    site.resume(source)
    assert site.reason(site.resume(waiting)) == "AFTER"
    site.end(source)
    site.end(waiting)
    site.resume(source)
    assert site.reason(site.resume(waiting)) == "AFTER"
    again = site.submit()
    site.submit(**taking(f"job://{again.id}/outputs"))
    site.engine.handle(ev.SuspendRequested(again.id))
    site.end(again, EndReason.SUSPENDED)
    with refused("AFTER_CYCLE"):
        site.resume(again, **taking("job://last/outputs"))


def add_attempt(site, job, reason=None, resumed_from=""):
    attempts = site.engine.job(job.id).attempts
    ending = {"end_s": 1, "outcome": Outcome(reason, "")} if reason else {}
    attempts.append(Attempt(len(attempts) + 1, 0, (), (), 0, resumed_from=resumed_from, **ending))


@pytest.mark.parametrize(("ending", "last"), [(None, 1), ("succeeded", 1), ("ended", 2)])
def test_a_source_that_runs_again_gives_no_half_done_outputs(site, ending, last):
    source = site.submit()
    site.end(source)
    after = ending and After(**{ending: (source.id,)})
    job = site.submit(**taking(f"job://{source.id}/outputs"), after=after)
    site.resume(source)
    for reason in (EndReason.COMPLETED, EndReason.RANK_FAILED, None):
        add_attempt(site, source, reason)
    assert bound(site, job).last_attempt == last


def test_outputs_go_back_to_the_last_attempt_that_started_from_nothing(site):
    source = site.submit()
    add_attempt(site, source, EndReason.RANK_FAILED)
    add_attempt(site, source, EndReason.PREEMPTED)
    add_attempt(site, source, EndReason.COMPLETED, resumed_from="step-5")
    site.end(source)
    found = bound(site, site.submit(**taking(f"job://{source.id}/outputs")))
    assert (found.first_attempt, found.last_attempt) == (2, 3)


def test_a_job_that_goes_on_from_its_checkpoint_keeps_the_files_that_it_began_with(site):
    def run_source():
        add_attempt(site, source, EndReason.COMPLETED)
        site.end(source)

    def resume():
        asyncio.run(site.submissions.resume(ResumeJobRequest(job_id=job.id), OWNER))

    source = site.submit()
    run_source()
    job = site.submit(**taking(f"job://{source.id}/outputs"), checkpoint={})
    assert bound(site, job).last_attempt == 1
    add_attempt(site, job, EndReason.PREEMPTED)
    site.resume(source)
    run_source()
    assert bound(site, job).last_attempt == 1
    site.engine.handle(ev.SuspendRequested(job.id))
    site.end(job, EndReason.SUSPENDED)
    site.restart()
    resume()
    assert bound(site, job).last_attempt == 1
    site.end(job, EndReason.RANK_FAILED)
    resume()
    assert bound(site, job).last_attempt == 2


def test_a_sweep_that_has_lost_a_job_has_no_sure_best(site):
    jobs = site.jobs(site.submit(name="tuning", sweep=grid(2, max_running=1, best=LOWEST_LOSS)))
    for loss, job in enumerate(jobs):
        site.end(job, loss=loss)
    site.journal.forget(jobs[:1])
    with refused("NO_BEST_JOB", "runtime.files.in: .*deleted or pruned.* Name one of"):
        site.submit(**taking("job://tuning/best/outputs"))


def test_the_best_of_a_sweep_needs_only_one_job_to_succeed(site):
    jobs = site.jobs(site.submit(name="tuning", sweep=grid(3, max_running=1, best=LOWEST_LOSS)))
    waiting = site.submit(**taking("job://tuning/best/outputs"))
    site.end(jobs[0], loss=2)
    site.restart()
    site.end(jobs[1], EndReason.RANK_FAILED, loss=0)
    assert site.reason(waiting) == "AFTER"
    site.end(jobs[2], loss=1)
    assert (site.reason(waiting), bound(site, waiting).job_id) == ("placed", jobs[2].id)


def test_a_sweep_with_no_best_job_says_why(site):
    def sweep_and_job(reason):
        first = site.submit(name="tuning", sweep=grid(1, best=LOWEST_LOSS))
        job = site.submit(**taking("job://tuning/best/outputs"))
        site.end(first, reason)
        return site.engine.job(job.id)

    assert (
        "all of its jobs ended and none succeeded" in sweep_and_job(EndReason.RANK_FAILED).message
    )
    silent = sweep_and_job(EndReason.COMPLETED)
    assert "none of its jobs that succeeded has reported 'loss'" in bound(site, silent)


@pytest.mark.parametrize(
    ("url", "reason", "message"),
    [
        ("job://typo/outputs", "JOB_NOT_FOUND", "There is no job 'typo'"),
        ("job://unranked/outputs", "NOT_A_JOB", "is a sweep"),
        ("job://unranked/best/outputs", "NO_BEST_JOB", "had no `sweep.best`"),
        ("job://done/checkpoints/best", "CHECKPOINT_NOT_FOUND", "had no `checkpoint.best`"),
        ("job://done/checkpoints/last", "CHECKPOINT_NOT_FOUND", "It has saved none"),
    ],
)
def test_what_cannot_exist_is_refused_at_submit(site, url, reason, message):
    site.end(site.submit(name="done"))
    site.submit(name="unranked", sweep=grid(2))
    with refused(reason, f"runtime.files.in: .*{message}"):
        site.submit(**taking(url))


def test_nobody_gets_another_users_files(site):
    own, others = site.submit(), site.submit(OTHER)
    keys = taking(f"job://{others.id}/outputs")
    site.end(own)
    for attempt in (lambda: site.submit(**keys), lambda: site.resume(own, **keys)):
        with refused("NOT_OWNER", "is not owner's"):
            attempt()
    request = ResumeJobRequest(
        job_id=own.id, spec=JobSpec(command="true", **keys).to_proto(), from_start=True
    )
    with refused("NOT_OWNER", "is not owner's"):
        asyncio.run(site.submissions.resume(request, ADMIN))
    assert site.reason(site.submit(ADMIN, **keys)) == "AFTER"


@pytest.mark.slow
def test_a_pipeline_passes_outputs_and_weights_on(tmp_path, gate):
    (folder := tmp_path / "folder").mkdir()
    with (folder / "large").open("wb") as sparse:
        sparse.truncate((256 << 20) + 1)
    with LocalCluster(tmp_path / "home") as cluster:
        train = cluster.submit(
            "python train.py; mkdir -p out/deep; cd out/deep; echo result > r; chmod +x r",
            {"train.py": TRAIN},
            name="train",
            env={"GATE": str(gate), "BEST": "3"},
            checkpoint={"every": "1 steps", "best": {"metric": "loss", "direction": "min"}},
        )
        files = {
            "weights": "job://train/checkpoints/best",
            "last": "job://train/checkpoints/last/w",
            "all": "job://train/outputs",
            "part": "job://train/outputs/out/deep",
        }
        command = "cat weights/w last all/out/deep/r; test -x part/r; echo $? $YARN_GPU_RESUME_FROM"
        job = cluster.submit(command, runtime={"files": files}, workers=2)
        wrong = cluster.submit("true", runtime={"files": {"a": "job://train/outputs/typo"}})
        cluster.kill()
        cluster.start()
        assert f"job {train} to succeed" in cluster.status(job)["message"]
        for step in (1, 2):
            Path(f"{gate}-{step}").touch()
        cluster.succeeds(job)
        expected = ["step 3, best at 3", "step 4, best at 3", "result", "0"]
        assert cluster.lines(job, rank=0) == cluster.lines(job, rank=1) == expected
        assert list(cluster.client.list_outputs(job).files) == []
        assert (
            "it has no typo. At the top it has out"
            in cluster.until_state(wrong, "FAILED")["message"]
        )

        # A job with no checkpoint starts afresh, so what its first attempt wrote is no result.
        parts = 'touch "part-$YARN_GPU_ATTEMPT"; test "$YARN_GPU_ATTEMPT" = 2'
        retried = {"t": f"job://{cluster.submit(parts, retries=1)}/outputs"}
        cluster.succeeds(job := cluster.submit("ls t/", runtime={"files": retried}))
        assert cluster.lines(job) == ["part-2"]

        # The folder that `--from` brings has a `d` of its own.
        cluster.succeeds(saver := cluster.submit("mkdir d; echo old > d/r", checkpoint={}))
        file = cluster.job_file("cat d/r", checkpoint={}, runtime={"files": {"d": files["part"]}})
        cluster.succeeds(job := cluster.run("submit", file, "--from", saver).stdout.strip())
        assert cluster.lines(job)[-1] == "result"

        forced = "chmod u+w d/large && echo more >> d/large"
        meddler = cluster.submit(forced, runtime={"files": {"d": f"{folder}/"}})
        message = cluster.until_state(meddler, "FAILED")["message"]
        assert "large of runtime.files.d was overwritten while it ran" in message


@pytest.mark.slow
def test_outputs_that_were_stored_in_part_are_taken_only_on_request(tmp_path):
    def submit(command, paths, **keys):
        files = {name: f"job://{source}/outputs/{path}" for name, path in paths.items()}
        return cluster.submit(command, runtime={"files": files}, **keys)

    with LocalCluster(tmp_path / "home", max_kept_files=2) as cluster:
        source = cluster.submit(
            'mkdir d; touch d/1 d/2 d/3; cd "$YARN_GPU_OUTPUT_DIR"; mkdir -p m/x; '
            "echo a > m/a.pt; echo b > m/b.txt; echo c > m/x/c.pt"
        )
        refused_jobs = [submit("true", {"t": path}) for path in ("", "d", "d/*")]
        whole = submit("ls m/; grep -r . g/ | sort", {"m": "m", "g": "m/**/*.pt"})
        both = {"succeeded": source, "ended": source}
        tolerant = submit("ls d/ | wc -l", {"d": "d"}, after=both)
        for job in refused_jobs:
            message = cluster.until_state(job, "FAILED")["message"]
            assert f"job {source} stored only a part of its working folder" in message
        for job in (whole, tolerant):
            cluster.succeeds(job)
        assert cluster.lines(whole) == ["a.pt", "b.txt", "x", "g/a.pt:a", "g/x/c.pt:c"]
        assert cluster.lines(tolerant) == ["2"]
