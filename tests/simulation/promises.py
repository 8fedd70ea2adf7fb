"""What must hold, judged by what really runs in the model and not by what the product believes.

The numbers are those of the promises in docs/testing.md.
"""

import functools
import json
from collections import defaultdict

from simulation.kept_files import KeptFiles
from simulation.ranks import Gang
from simulation.scripts import advance
from yarn_gpu.protocol.slots import members_of
from yarn_gpu.storage import records
from yarn_gpu_scheduler.backends.backend import EARLY
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.jobs import State
from yarn_gpu_scheduler.core.policies import fallback

_OWN_FAULTS = (
    "RANK_FAILED",
    "LAUNCH_FAILED",
    "OUT_OF_MEMORY",
    "CHECKPOINT_FAILED",
    "FILES_NOT_STORED",
)
_SAVING_STOPS = (
    "PREEMPTED",
    "DRAINED",
    "SUSPENDED",
    "TIME_SLICE",
    "TIME_LIMIT",
    "TOKENS_EXPIRING",
    "RESIZED",
)


class Promises:
    def __init__(self, world):
        self.world = world
        self.files = KeptFiles(world)
        self.running = []
        # By job and attempt.
        self.gangs = {}
        # The places of checkpoints that a fault has torn.
        self.damaged = set()
        # A quota that stays full past the timeout counts as the job's own fault.
        self.quota_may_fail_jobs = False
        self._ready = defaultdict(int)
        self._launched = set()
        # By application, the allocations that it had been given when its first kill was sent.
        self._before_kill = {}
        self._judged = set()
        self._told = {}
        # By job, attempt and rank: the step that a script saved by itself before a planned stop.
        self._own_saves = {}
        # By job: the number and the allocation of its last record, and the checkpoints that this
        # keeps by their records' numbers.
        self._records = defaultdict(lambda: (0, 0))
        self._kept = defaultdict(dict)
        # By path, what each pruned record had.
        self._pruned = set()

    def require(self, holds, promise, story):
        if not holds:
            self.world.fail(promise, story)

    def _durable(self, job_id):
        """Return the job as a scheduler that started now would find it."""
        return self.world.scheduler.journal.job(job_id)

    def acknowledged(self, user_job, job):
        self.require(
            user_job.id in ("", job.id), "6", f"a repeated submit made {job.id} of {user_job.id}"
        )
        self.require(self._durable(job.id), "6", f"{job.id} was acknowledged but not journaled")
        user_job.id = job.id

    def scheduler_starts(self, journal):
        for user_job in self.world.users.user_jobs:
            self.require(
                not user_job.id or journal.job(user_job.id), "6", f"{user_job.id} was lost"
            )

    def committed(self, scheduler):
        self.require(not scheduler.is_superseded, "stale", f"{scheduler.host} has committed")

    def killed(self, application):
        for name in self._given_to(application):
            live = self._durable(name.job_id).allocation
            wanted = live and live.number == name.number and not live.outcome
            self.require(not wanted, "6", f"{application.id} is killed, but {name} wants it")

    def launched(self, launch):
        name = launch.allocation
        if not launch.gang:
            self.world.count("early master launched", launch.label)
            return
        self.require(name not in self._launched, "6", f"{name} was launched twice")
        self._launched.add(name)

    def _given_to(self, application):
        """Return the allocations that the journal records for the application."""
        return {
            ev.AllocationId(user_job.id, each.number)
            for user_job in self.world.users.user_jobs
            for each in (self._durable(user_job.id).allocations if user_job.id else ())
            if each.application_id == application.id
        }

    def kill_sent(self, application):
        if application not in self._before_kill:
            self._before_kill[application] = self._given_to(application)

    def requested(self, application, slot):
        size = slot.resources
        place = (slot.node, (size.gpus, size.cpus, size.memory_mib))
        self.require(place in application.launch.declared, "1", f"{application.id} lacks {place}")
        self._serves(application)

    def _serves(self, application):
        """Only the application that the journal has for an allocation may use containers for it."""
        name = ev.AllocationId.parse(application.label.removesuffix(EARLY))
        job, first = self._durable(name.job_id), application.launch.task
        what = f"{application.id} serves {name}"
        recorded = {(each.number, each.application_id) for each in job.allocations}
        self.require((name.number, application.id) in recorded, "6", f"{what} unrecorded")
        is_alike = (job.owner, job.request.queue) == (first.owner, first.spec.queue)
        self.require(is_alike, "6", f"{what}, which does not match")
        is_doomed = name != application.launch.allocation and name not in self._before_kill.get(
            application, {name}
        )
        self.require(not is_doomed, "6", f"{what}, with a kill for an earlier job on its way")
        return name

    def assigned(self, container, assignment):
        application = container.application
        name = self._serves(application)
        self.require(name.job_id == assignment.job_id, "6", f"{application.id} is mislabelled")
        if assignment.earlier:
            is_free = all(rank.container is not container for rank in self.running)
            self.require(is_free, "2", f"{name} takes over a container in which a rank runs")
            self.world.count("container taken over", name)
        if assignment.worker == 0 and name not in application.served:
            application.served.append(name)
            if len(application.served) > 1 or not application.launch.gang:
                kind = "master used again" if len(application.served) > 1 else "early master used"
                self.world.count(kind, name)
            self.world.moment("admit", application.master.process)

    def worker_ready(self, container):
        self._ready[
            container, container.context.task.job_id, container.context.task.allocation
        ] += 1

    def found_damaged(self, checkpoint, error):
        torn = checkpoint.place in self.damaged
        self.require(torn, "9", f"{checkpoint.place} cannot be restored: {error}")

    def rank_started(self, rank):
        task, container = rank.context.task, rank.container
        application, who = container.application, container.process.name
        key, now_s = (task.job_id, rank.number), self.world.clock.now_s
        gang = self.gangs.setdefault(key, Gang(*key, application, len(members_of(task)), now_s))
        self.world.note(f"{who} starts attempt {rank.number} at {rank.first_step} on {rank.gpus}")
        ready = sum(
            bool(self._ready[each, task.job_id, task.allocation]) for each in application.workers
        )
        size = len(task.slots)
        self.require(ready == size, "1", f"{who} started with {ready} of {size} ready")
        self._check_shape(rank)
        peers = (*gang.ranks, *gang.helpers)
        whole = len(rank.gpus) == rank.context.slot.resources.gpus and {*rank.gpus} <= {
            *container.gpus
        }
        self.require(whole, "2", f"{who} got {rank.gpus} of {container.gpus}")
        for other in self.running:
            them = other.container.process.name
            self.require(not {*rank.gpus} & {*other.gpus}, "2", f"{who} shares a GPU with {them}")
            beside = other.gang.job_id == task.job_id and other.gang is not gang
            self.require(not beside, "6", f"{who} runs beside attempt {other.number} in {them}")
        fresh = gang.application is application and all(
            peer.container is not container for peer in peers
        )
        self.require(fresh, "5", f"{who} writes the log of attempt {rank.number} a second time")
        places = {_place_of(peer) for peer in (*peers, rank)}
        self.require(len(places) == 1, "1", f"the gang of {who} resumes from {sorted(places)}")
        unfit = self.damaged | self._suspects(task.job_id)
        for _, newer in sorted(self._kept[task.job_id].items(), reverse=True):
            if peers or newer["place"] == _place_of(rank):
                break
            self.require(newer["place"] in unfit, "4", f"{who} passes over {newer['name']}")
        saved = self._own_saves.get((*key, rank.index), 0)
        self.require(rank.first_step >= saved, "4", f"{who} has lost its save of step {saved}")
        if not peers and fallback.is_trying(self._durable(task.job_id)):
            self.world.count("job falls back", who)
        if not peers and self._stayed(task, rank.number):
            self.world.count("containers kept for another slice", who)
        (gang.helpers if rank.context.slot.helper else gang.ranks).append(rank)
        rank.gang = gang
        self.running.append(rank)
        self.files.check_restored(rank)
        self.world.moment("start", container.process)

    def _check_shape(self, rank):
        """The gang has as many workers of the role as the job asks for, each of the role's size."""
        spec, slot, who = rank.context.spec, rank.context.slot, rank.container.process.name
        count = sum(each.role == slot.role for each in rank.context.task.slots)
        fits = (spec.min_workers or spec.workers) <= count <= spec.workers
        self.require(fits, "1", f"{who} is one of {count} workers, not {spec.workers}")
        asked = (spec.resources.gpus, spec.resources.cpus, spec.resources.memory_mib)
        self.require(rank.container.size == asked, "2", f"{who} has {rank.container.size}")
        before = self.gangs.get((rank.context.task.job_id, rank.number - 1))
        if spec.elastic and before and before.size != count and rank.index == 0:
            self.world.count("job grows" if count > before.size else "job shrinks", who)

    def _suspects(self, job_id):
        """The places of checkpoints from which a gang resumed, and then failed by its own fault."""
        return {
            gang.first.context.restored.place
            for gang in self.gangs.values()
            if gang.job_id == job_id and gang.at_fault and gang.first.context.restored
        }

    def _stayed(self, task, number):
        before = self._durable(task.job_id).attempts[: number - 1][-1:]
        return any(
            (each.allocation, each.outcome.reason) == (task.allocation, "TIME_SLICE")
            for each in before
        )

    def rank_ended(self, rank):
        self.running.remove(rank)
        self.world.note(f"The rank in {rank.container.process.name} is gone, at {rank.step}")

    def rank_finished(self, rank):
        self.files.note_state(rank)
        right = functools.reduce(advance, range(1, rank.script.steps + 1), 0)
        self.require(rank.state == right, "result", f"{rank.container.process.name} ended wrong")
        self.world.moment("finish", rank.container.process)

    def file_created(self, path):
        folder, _, name = path.partition("/records/")
        files, faults = self.world.storage.files, self.world.faults
        if "/outcomes/" in path and faults.outcomes_to_tear:
            faults.outcomes_to_tear -= 1
            files[path] = files[path][:20]
            self.world.count("outcome torn", path)
            self.world.harm(0, self.world.clock.process.container.application)
        if not name:
            return
        job_id, record = folder.rpartition("/")[2], json.loads(files[path])
        self.world.note(f"Record {name} of {job_id}: {record['kind']} by {record['allocation']}")
        number, (last, before) = int(name.removesuffix(".json")), self._records[job_id]
        if number <= last:
            # It does not count. If its writer thinks otherwise, that one's next record shows it.
            self.require(path in self._pruned, "5", f"{path} is used again")
            return
        self.require(number == last + 1, "5", f"{path} does not follow record {last}")
        self._records[job_id] = number, record["allocation"]
        self.require(record["allocation"] >= before, "5", f"{path} is from a superseded master")
        kept = self._kept[job_id]
        if checkpoint := record.get("checkpoint"):
            kept[number] = checkpoint
            gang = self.gangs[job_id, checkpoint["attempt"]]
            saved = [files.get(f"{checkpoint['place']}/rank-{n}", b"") for n in range(gang.size)]
            step = checkpoint.get("step")
            whole = not step or all(data.split()[:1] == [step.encode()] for data in saved)
            torn = checkpoint["place"] in self.damaged
            self.require(whole or torn, "4", f"{checkpoint['place']} was published as {saved}")
        else:
            self.require({*record["kept"]} == {*kept}, "5", f"{path} drops a checkpoint")
        self._kept[job_id] = {number: kept[number] for number in record["kept"]}

    def file_removed(self, path):
        # A restore or a download shows whether one of the kept files was still needed.
        if "/.p" in path or "/files/" in path:
            return
        folder, _, name = path.partition("/records/")
        if name:
            self._pruned.add(path)
            job_id, number = folder.rpartition("/")[2], int(name.removesuffix(".json"))
            if json.loads(self.world.storage.files[path])["kind"] == "claim":
                is_spare = number < self._records[job_id][0] - records.SPARE_CLAIMS
            else:
                is_spare = number not in self._kept[job_id]
            self.require(is_spare, "5", f"{path} was removed")
            return
        places = (c["place"] for kept in self._kept.values() for c in kept.values())
        spare = "/checkpoints/" in path and not any(path.startswith(f"{p}/") for p in places)
        self.require(spare, "5", f"{path} was removed")

    def instructed(self, instruction):
        match instruction:
            case ev.StartApplication(name):
                numbers = [each.number for each in self._durable(name.job_id).allocations]
                self.require(name.number in numbers, "6", f"{name} starts before it is journaled")
            case ev.SaveJob(job):
                self._saved(job)

    def event_handled(self, core, event):
        for rank in self.running:
            job = core.jobs.get(rank.gang.job_id)
            if not (job and job.attempt and job.attempt.number == rank.number):
                who = rank.container.process.name
                self.world.fail("2", f"the GPUs of {who} came free while its rank runs, at {event}")
        for job in core.jobs.values():
            if job.state == State.PENDING:
                reason, message = core.waiting_reason(job)
                self.require(reason and message, "7", f"{job.id} waits with no stated cause")

    def _saved(self, job):
        if self._told.get(job.id) != (told := f"{job.state} {job.reason} {job.message}"):
            self._told[job.id] = told
            self.world.note(f"Job {job.id}: {told}")
            if job.allocation and job.state == State.STOPPING:
                application = self.world.yarn.applications.get(job.allocation.application_id)
                self.world.faults.moment("stop", application)
        quiet = job.state in (State.PENDING, State.RUNNING)
        self.require(quiet or (job.reason and job.message), "7", f"{job.id} is {told} for no cause")
        for attempt in job.attempts:
            if attempt.end_s is not None and (job.id, attempt.number) not in self._judged:
                self._judged.add((job.id, attempt.number))
                self._attempt_ended(job, attempt)
        if job.state == State.SUCCEEDED:
            self._check_results(job)
        at_fault = sum(gang.at_fault for gang in self._gangs_of(job))
        spent = job.retry.retries_spent + (job.state == State.FAILED and job.reason in _OWN_FAULTS)
        # With no checkpoint left to go on from, its owner has to decide.
        torn = any(f"/{job.id}/" in place for place in self.damaged)
        fair = spent <= at_fault or torn or self.quota_may_fail_jobs
        self.require(fair, "retries", f"{job.id} paid for the cluster: {told}")

    def _check_results(self, job):
        gang, kept = self.gangs.get((job.id, len(job.attempts))), self._kept[job.id]
        if gang and gang.completed:
            self.files.check_stored(job, gang, kept[max(kept)] if kept else None)

    def _saved_step(self, job_id):
        return max((int(c.get("step", 0)) for c in self._kept[job_id].values()), default=0)

    def _gangs_of(self, job):
        return [gang for gang in self.gangs.values() if gang.job_id == job.id]

    def _attempt_ended(self, job, attempt):
        outcome, gang = attempt.outcome, self.gangs.get((job.id, attempt.number))
        what = f"attempt {attempt.number} of {job.id} ended with {outcome.reason}"
        self.require(outcome.message, "7", f"{what} and no message")
        if outcome.reason == "COMPLETED":
            self.require(gang and gang.completed, "result", f"{what} though it had not finished")
            script = gang and gang.first.script
            stored = not (gang and script.uses_library) or self._saved_step(job.id) == script.steps
            self.require(stored, "8", f"{what} though its last save was not stored")
        if not gang or gang.at_fault or gang.hung or self.world.harmed(gang.application):
            return
        if "CANCELLED" in (outcome.reason, job.status.stop) or job.state == State.CANCELLED:
            return
        is_elastic = gang.first.context.spec.elastic
        self.require(is_elastic or outcome.reason != "RESIZED", "outage", f"{what}, but is rigid")
        planned = outcome.reason in (*_SAVING_STOPS, "COMPLETED")
        self.require(planned, "outage", f"{what}, though nothing harmed it: {outcome.message}")
        if gang.completed and not any(rank.signalled for rank in gang.ranks):
            finished = outcome.reason == "COMPLETED"
            self.require(finished, "outage", f"{what}, though it had finished: {outcome.message}")
        script = gang.first.script
        if script.ignores_sigterm and not script.handles and any(r.signalled for r in gang.ranks):
            # It went on until its grace ran out.
            return
        if script.uses_library:
            done, saved = (
                max((rank.step for rank in gang.ranks), default=0),
                self._saved_step(job.id),
            )
            self.require(saved >= done, "4", f"{what} at step {done}, saved {saved}")
        elif script.style:
            for rank in gang.ranks:
                self._own_saves[job.id, attempt.number + 1, rank.index] = rank.saved_step

    def at_end(self, core):
        for user_job in self.world.users.user_jobs:
            job = self._durable(user_job.id)
            self.require(
                self._ended_right(user_job, job), "result", f"{job.id}: {self._told.get(job.id)}"
            )
            if job.state == State.SUCCEEDED:
                self._check_results(job)
        jobs = self.world.scheduler.journal.newest((), before=1000, limit=1000)
        self.require(len(jobs) == len(self.world.users.user_jobs), "6", "a submit made two jobs")
        held = [name for name in core.cluster.total if any(core.cluster.allocated(name))]
        self.require(not held and not core.cluster.holdings, "held", f"{held} are still held")

    def _ended_right(self, user_job, job):
        gangs = self._gangs_of(job)
        if job.state == State.SUCCEEDED:
            return any(gang.completed for gang in gangs)
        if job.state == State.CANCELLED:
            return user_job.cancelled
        if user_job.must_end_cancelled:
            return False
        if job.reason == "TIME_LIMIT":
            is_up = min(job.time_used_s, self.world.clock.now_s) >= user_job.spec.time_limit_s - 1
            return is_up or self.world.scheduler.may_mistake_time
        if job.reason == "NO_PROGRESS" and gangs[0].first.script.style:
            busy = [g for g in gangs if any(r.saved_step > r.first_step for r in g.ranks)]
            return len(gangs) - sum(not self.world.harmed(g.application) for g in busy) >= 3
        # A script that lingers before its first step is asked for no save, so it never takes one.
        stuck = [g for g in gangs if all(r.lingering and not r.step for r in g.ranks)]
        if job.reason == "NO_PROGRESS" and len(stuck) >= 3:
            return True
        if job.reason in _OWN_FAULTS:
            return job.retry.retries_spent == user_job.spec.retries
        # The cap on the cluster's faults.
        return bool(self.world.harms) and len(job.allocations) + len(gangs) > 3


def _place_of(rank):
    return rank.context.restored.place if rank.context.restored else ""
