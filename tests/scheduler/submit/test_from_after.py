"""With an unmet `after`, `--from` takes its checkpoint when the job is released."""

import asyncio
import hashlib
import threading
from pathlib import Path

import pytest
from harness import LocalCluster
from people import refused, with_token
from scheduler.submit.test_sweeps import OTHER, OWNER, Site, grid

from yarn_gpu.spec import After, JobSpec
from yarn_gpu.storage.store import OutageError
from yarn_gpu.v1.api_pb2 import ResumeJobRequest, SubmitJobRequest
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint, CheckpointFile
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.jobs import EndReason, State
from yarn_gpu_scheduler.files.checkpoints import Checkpoints
from yarn_gpu_scheduler.files.stores import Stores
from yarn_gpu_scheduler.submit import checkpoint_copy

# Its loss is lowest at the step $BEST, and lower for a higher $BEST. It saves every step.
TRAIN = """
    import os, time
    from yarn_gpu import training

    run, best = training.attach(total_steps=4), int(os.environ["BEST"])
    for step in range(run.step + 1, 5):
        while not os.path.exists(f"{os.environ['GATE']}-{min(step, 2)}"):
            time.sleep(0.05)
        run.log(loss=abs(step - best) - best)
        if run.step_done(step):
            with run.checkpoint() as folder:
                (folder / "w").write_text(f"step {step}, best at {best}\\n")
"""


@pytest.mark.slow
def test_an_evaluation_gets_the_weights_with_which_training_ended(tmp_path, gate):
    def evaluate(origin, after, person=None, code=0, **keys):
        keys |= {"after": {"succeeded": after}, "checkpoint": {}}
        file = owner.job_file("cat $YARN_GPU_RESUME_FROM/w", **keys)
        done = (person or owner).run("submit", file, "--from", origin, code=code)
        return done.stderr if code else done.stdout.strip()

    def train(name, best_step, **keys):
        keys |= {"name": name, "env": {"GATE": str(gate)}}
        policy = {"every": "1 steps", "best": {"metric": "loss", "direction": "min"}}
        command = f"BEST={best_step} python train.py"
        return owner.submit(command, {"train.py": TRAIN}, checkpoint=policy, **keys)

    with LocalCluster(tmp_path / "home", listen="127.0.0.1:0") as cluster:
        owner, other = with_token(cluster, "owner"), with_token(cluster, "other")
        source = train("train", 3)
        sweep = train("tuning", "${params.n}", sweep={"grid": {"n": [1, 4]}})
        before_any_save = evaluate("train:best", "train")
        of_the_winner = evaluate("tuning/best", "tuning")
        missing = evaluate("train:step-99", "train")
        assert "is not other's" in evaluate(f"{sweep}/best", sweep, other, code=1)
        Path(f"{gate}-1").touch()
        cluster.until(source, lambda status: status["checkpoint"])
        after_a_save = evaluate("train", "train")
        swept = evaluate(
            "train:best", "train", sweep={"grid": {"n": [1, 2]}}, env={"N": "${params.n}"}
        )
        assert f"It waits for job {source} to succeed." in owner.run("why", after_a_save).stdout
        # The name now means another job, but the evaluations are bound to the first.
        owner.submit("true", name="train")
        cluster.kill()
        cluster.start()
        Path(f"{gate}-2").touch()

        expected = {
            before_any_save: "step 3, best at 3",
            after_a_save: "step 4, best at 3",
            of_the_winner: "step 4, best at 4",
        }
        expected |= {job.id: "step 3, best at 3" for job in owner.client.list_jobs(sweep_id=swept)}
        assert len(expected) == 5
        for job, weights in expected.items():
            cluster.succeeds(job)
            assert cluster.lines(job, rank=0) == [weights]
        status = cluster.until_state(missing, "FAILED")
        assert (status["reason"], status["attempts"]) == ("CHECKPOINT_FAILED", [])
        assert f"Job {source} has no checkpoint 'step-99'. It has step-4" in status["message"]
        # Once `after` is met, the copy is made at submit, and so is the refusal.
        assert "has no checkpoint 'step-99'" in evaluate(f"{source}:step-99", source, code=1)
        owner.close()
        other.close()


class Pipeline(Site):
    """A job `train` that is placed. The test saves its checkpoints."""

    def __init__(self, folder):
        super().__init__(folder)
        self.train, self._saves = self.submit(name="train"), 0
        self._folder = Stores().folder_of(self.journal.task(self.train.id))

    def save(self, text):
        """It keeps only its newest checkpoint."""
        folder, self._saves = self._folder, self._saves + 1
        name = f"step-{self._saves}"
        folder.store.remove("checkpoints")
        folder.store.create(f"checkpoints/{name}/w", text.encode())
        digest = hashlib.sha256(text.encode()).hexdigest()
        file = CheckpointFile(path="w", size_bytes=len(text), sha256=digest)
        saved = Checkpoint(name=name, place=f"{folder.url}/checkpoints/{name}", files=[file])
        folder.records.publish(self._saves, 1, saved, [self._saves])

    def submit_from(self, origin="train", checkpoint="", after=None, caller=OWNER, **keys):
        spec = JobSpec(command="true", after=After(succeeded=after or self.train.id), **keys)
        request = SubmitJobRequest(spec=spec.to_proto(), from_checkpoint=checkpoint)
        request.from_job_id = self.references.origin(origin, caller)

        async def submit():
            found = await self.submissions.find_origin(request, caller)
            return await self.submissions.submit(request, caller, found)

        return asyncio.run(submit())

    def resume(self, job, from_start=False, **keys):
        spec = JobSpec(command="true", **keys).to_proto() if keys else None
        request = ResumeJobRequest(job_id=job.id, spec=spec, from_start=from_start)
        return asyncio.run(self.submissions.resume(request, OWNER))

    def copy_until(self, condition):
        async def scene():
            copying = asyncio.ensure_future(copier.keep_copying())
            async with asyncio.timeout(60):
                while not condition():
                    assert not copying.done(), copying.exception()
                    await asyncio.sleep(0.005)

        # Its queue belongs to one event loop, so each run has its own.
        copier = checkpoint_copy.CheckpointCopier(self.engine, Checkpoints(self.config, Stores()))
        asyncio.run(scene())

    def weights(self, job):
        """Lets the copy be made, and returns what the job would start from."""
        self.copy_until(lambda: self.reason(job) != "COPYING_CHECKPOINT")
        task, checkpoints = self.journal.task(job.id), Checkpoints(self.config, Stores())
        [kept] = checkpoints.kept(task).values()
        return b"".join(checkpoints.download(task, kept.name)[1]).decode()


@pytest.fixture
def site(tmp_path):
    site = Pipeline(tmp_path)
    yield site
    site.journal.close()


def test_a_job_waits_for_its_copy_across_a_restart(site):
    site.save("early")
    job = site.submit_from()
    site.save("final")
    site.end(site.train)
    assert site.reason(job) == "COPYING_CHECKPOINT"
    site.restart()
    assert (site.weights(job), site.reason(job)) == ("final", "placed")


def test_a_copy_that_a_crash_left_unrecorded_is_not_made_again(site):
    job = site.submit_from()
    site.save("final")
    site.end(site.train)
    checkpoints = Checkpoints(site.config, Stores())
    found = checkpoints.open(site.journal.task(site.train.id), "")
    checkpoints.copy_origin(site.journal.task(job.id), found)
    site.save("of a later resume")
    site.restart()
    assert (site.weights(job), site.reason(job)) == ("final", "placed")


def test_a_repaired_pipeline_takes_the_checkpoint_of_the_repaired_job(site):
    job = site.submit_from()
    site.save("before the failure")
    site.end(site.train, EndReason.RANK_FAILED)
    assert site.reason(job) == "AFTER_UNMET"
    site.resume(site.train)
    assert site.reason(site.resume(job)) == "AFTER"
    site.save("final")
    site.end(site.train)
    assert site.weights(job) == "final"


def test_a_job_that_is_freed_of_its_after_still_gets_its_copy(site):
    job = site.submit_from()
    site.save("so far")
    site.engine.handle(ev.SuspendRequested(job.id))
    site.resume(job, after=None)
    assert (site.weights(job), site.reason(job)) == ("so far", "placed")


def test_a_missing_checkpoint_fails_the_job_and_a_resume_looks_again(site):
    job = site.submit_from()
    later = site.submit(after=After(failed=job.id))
    site.end(site.train)
    site.copy_until(lambda: site.reason(job) == "CHECKPOINT_FAILED")
    failed = site.engine.job(job.id)
    assert (failed.state, failed.allocations, site.reason(later)) == (State.FAILED, [], "placed")
    assert f"Job {site.train.id} has no checkpoint 'last'. It has saved none." in failed.message
    site.save("found")
    assert site.weights(site.resume(job)) == "found"


def test_a_resume_from_the_start_does_without_the_missing_checkpoint(site):
    job = site.submit_from()
    site.end(site.train)
    site.copy_until(lambda: site.reason(job) == "CHECKPOINT_FAILED")
    assert site.reason(site.resume(job, from_start=True)) == "placed"


def test_an_outage_delays_the_copy_with_a_stated_cause(site, monkeypatch):
    def copy_origin(self, task, origin, real=Checkpoints.copy_origin):
        if not told:
            raise OutageError("HDFS is in safe mode")
        real(self, task, origin)

    def placed():
        wait = site.engine.waiting_reason(site.engine.job(job.id))
        told.extend([wait] * ("HDFS is in safe mode" in wait.message))
        return site.reason(job) == "placed"

    job, told = site.submit_from(), []
    monkeypatch.setattr(Checkpoints, "copy_origin", copy_origin)
    monkeypatch.setattr(checkpoint_copy, "_RETRY_S", 0.01)
    site.save("final")
    site.end(site.train)
    site.copy_until(placed)
    assert (told[0].reason, site.weights(job)) == ("COPYING_CHECKPOINT", "final")


def test_a_checkpoint_that_is_replaced_during_the_copy_gives_way_to_the_next(site, monkeypatch):
    def copy_origin(self, task, origin, real=Checkpoints.copy_origin):
        if origin.checkpoint.name == "step-1":
            site.save("second")
        real(self, task, origin)

    prepare = site.submit()
    job = site.submit_from(after=prepare.id)
    monkeypatch.setattr(Checkpoints, "copy_origin", copy_origin)
    site.save("first")
    site.end(prepare)
    assert site.weights(job) == "second"


def test_a_job_that_is_cancelled_during_its_copy_stays_cancelled(site, monkeypatch):
    def copy_origin(self, task, origin, real=Checkpoints.copy_origin):
        copying.set()
        go_on.wait(60)
        real(self, task, origin)

    def second_is_placed():
        if copying.is_set() and not go_on.is_set():
            site.engine.handle(ev.CancelRequested(first.id))
            go_on.set()
        return site.reason(second) == "placed"

    copying, go_on = threading.Event(), threading.Event()
    first, second, third = site.jobs(site.submit_from(sweep=grid(3, max_running=1)))
    monkeypatch.setattr(Checkpoints, "copy_origin", copy_origin)
    site.save("final")
    site.end(site.train)
    site.copy_until(lambda: second_is_placed() and site.reason(third) == "SWEEP_CAP")
    assert (site.reason(first), site.weights(third)) == ("CANCELLED", "final")


def test_what_can_never_be_there_is_refused_at_submit(site):
    sweep = site.submit(sweep=grid(2)).sweep.id
    with refused("CHECKPOINT_NOT_FOUND", "had no `checkpoint.best`"):
        site.submit_from(checkpoint="best")
    with refused("NO_BEST_JOB", "had no `sweep.best`"):
        site.submit_from(f"{sweep}/best", after=sweep)
    for origin in (site.train.id, f"{sweep}/best"):
        with refused("NOT_OWNER"):
            site.submit_from(origin, after=site.submit(OTHER).id, caller=OTHER)
