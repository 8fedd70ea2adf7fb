"""The jobs of a seed, and what their owners and the operator do."""

import contextlib
import dataclasses
from dataclasses import dataclass

from msgspec.structs import replace

from simulation.scripts import HELPERS, SCRATCH, STYLES, Script
from yarn_gpu.client.staging import update_request
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.spec import CheckpointPolicy, Elastic, JobSpec, ResourceRequest, Role
from yarn_gpu.v1.api_pb2 import ResumeJobRequest, SubmitJobRequest
from yarn_gpu.v1.job_pb2 import Job
from yarn_gpu_scheduler.access.authentication import Caller
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.jobs import State


@dataclass
class UserJob:
    """One job, as its owner knows it."""

    spec: JobSpec
    owner: str
    # It is set once a submit has been acknowledged.
    id: str = ""
    # Its owner has asked, and may not have heard the answer.
    cancelled: bool = False
    # The scheduler has acknowledged a cancel that came in time.
    must_end_cancelled: bool = False


class Users:
    def __init__(self, world, queues, crowded):
        self.world, rng = world, world.rng
        self.user_jobs, self.scripts = [], {}
        # Calls that have not been answered yet, or not been made.
        self.pending = 0
        for number in range(rng.choice((3, 4) if crowded else (1, 2, 2, 3))):
            spec = self._reshaped(self._draw(f"job{number}", queues))
            user_job = UserJob(spec, f"user{rng.randint(1, 2)}")
            if (
                self.user_jobs
                and world.seed % 3 == 0
                and not (spec.roles or self.user_jobs[0].spec.roles)
            ):
                # As in a sweep, so that it can take over another job's master and containers.
                first = self.user_jobs[0]
                alike = {"resources": first.spec.resources, "queue": first.spec.queue}
                user_job = UserJob(replace(user_job.spec, **alike), first.owner)
            self.user_jobs.append(user_job)
            self._later(rng.uniform(0, 8) * bool(number), self._submit, user_job)
        for _ in range(rng.choice((0, 0, 1, 1, 2))):
            action = rng.choice(
                (self._submit, self._cancel, self._suspend, self._drain, self._save)
            )
            self._later(rng.uniform(2, 18), action, rng.choice(self.user_jobs))
        for user_job in self.user_jobs if world.seed % 10 == 7 else ():
            self._later(rng.uniform(2, 25), self._update, user_job)

    def _draw(self, name, queues):
        rng, nodes = self.world.rng, list(self.world.yarn.nodes.values())
        uses_library = rng.random() < 0.5
        style = rng.choice(STYLES) if not uses_library and rng.random() < 0.65 else ""
        handles = rng.choice(("", "", "SIGTERM", "SIGUSR1")) if style else ""
        saves = uses_library or bool(style)
        every_steps = rng.choice((None, None, 2, 3)) if uses_library else None
        self.scripts[name] = script = Script(
            steps=rng.randint(2, 8),
            step_s=rng.choice((0.8, 2) if style else (0.3, 0.8, 2)),
            uses_library=uses_library,
            every_steps=rng.choice((1, 2, 3)) if style else every_steps,
            lockstep=rng.random() < 0.7,
            ignores_sigterm=rng.random() < 0.3,
            lingers=rng.random() < 0.7,
            style=style,
            handles=handles,
            saves_in=rng.choice(("work", "work", "output", "checkpoint")),
            result_in=rng.choice(("work", "output", "", "") if saves else ("work", "output")),
        )
        # A script that only logs in each slice would go on for ever, since a log may be its result.
        saves_seldom = style and not handles and script.every_steps * script.step_s > 3
        slices_s = (30,) if saves_seldom else (6, 12, 30)
        policy = CheckpointPolicy(
            every=f"{every_steps} steps" if every_steps else rng.choice(("4s", "10s", "10m")),
            keep=rng.randint(1, 3),
            grace_s=rng.choice((None, 25)),
            signal=handles or None,
        )
        workers = rng.choice((1, 1, 2, 2, min(3, len(nodes))))
        gpus = rng.randint(1, len(nodes[0].gpus)) if rng.random() < 0.9 else 0
        return JobSpec(
            name=name,
            command="train",
            workers=workers,
            min_workers=1 if rng.random() < 0.1 and not style else None,
            resources=ResourceRequest(gpus=gpus, cpus=1, memory_mib=512),
            retries=rng.choice((0, 1, 2)),
            priority=rng.choice((0, 0, 1, 2)),
            queue=rng.choice(queues),
            stall_timeout_s=20 if uses_library else None,
            time_limit_s=rng.choice((10, 600)) if rng.random() < 0.15 else None,
            time_slice_s=rng.choice(slices_s) if saves and rng.random() < 0.3 else None,
            checkpoint=policy if saves else None,
            scratch=(SCRATCH,),
        )

    def _reshaped(self, spec):
        """In some seeds, jobs have roles or are elastic. Other seeds draw nothing for that."""
        if self.world.seed % 5 == 1 and self.world.rng.random() < 0.8:
            return self._with_roles(spec)
        if self.world.seed % 5 == 2 and spec.name == "job0":
            return self._made_elastic(spec)
        return spec

    def _made_elastic(self, spec):
        """It wants every GPU, and runs for long enough that growing again is worth a restart."""
        rng, nodes = self.world.rng, list(self.world.yarn.nodes.values())
        script = dataclasses.replace(self.scripts[spec.name], steps=rng.randint(15, 25), step_s=2)
        if script.style:
            # Rank 0 saves for all, so any number of ranks can resume.
            script = dataclasses.replace(script, lockstep=True)
        else:
            script = dataclasses.replace(script, uses_library=True)
        self.scripts[spec.name] = script
        return replace(
            spec,
            workers=len(nodes),
            min_workers=rng.choice((1, len(nodes) - 1)),
            elastic=Elastic(grow_after_s=rng.choice((1, 5))),
            resources=ResourceRequest(gpus=len(nodes[0].gpus), cpus=1, memory_mib=512),
            checkpoint=spec.checkpoint or CheckpointPolicy(),
            stall_timeout_s=20 if script.uses_library else None,
            time_slice_s=spec.time_slice_s and 30,
        )

    def _with_roles(self, spec):
        rng, size = self.world.rng, spec.resources
        roles = {"chief": Role(workers=1)}
        if spec.workers > 1:
            gpus = rng.randint(0, size.gpus)
            other = ResourceRequest(gpus=gpus, cpus=1, memory_mib=1024)
            roles["worker"] = Role(workers=spec.workers - 1, resources=other)
        # The smallest cluster has room for four workers.
        if rng.random() < 0.8:
            gpus = int(spec.workers == 1 and rng.random() < 0.5)
            own = ResourceRequest(gpus=gpus, cpus=1, memory_mib=256)
            roles = {"server": Role(workers=1, resources=own, helper=True), **roles}
            script = self.scripts[spec.name]
            self.scripts[spec.name] = dataclasses.replace(script, helper=rng.choice(HELPERS))
        return replace(spec, min_workers=None, roles=roles)

    def _later(self, delay_s, action, subject):
        self.pending += 1
        self.world.clock.after(delay_s, self._call, action, subject)

    def _call(self, action, subject):
        """As a client does, it repeats the call until it has an answer."""
        scheduler = self.world.scheduler
        process, task = scheduler.process, None

        async def ask():
            try:
                return await action(subject, scheduler)
            except YarnGpuError as error:
                self.world.note(f"A call is refused: {error}")
                return False

        if scheduler.serving:
            task = self.world.spawn(process, ask())

        def look():
            if task and not (task.done() or process.dead):
                self.world.clock.after(2, look)
            elif task and task.done() and task.result():
                self.pending -= 1
            else:
                self._call(action, subject)

        self.world.clock.after(2, look)

    def call_when_it_wakes(self, scheduler):
        """A submit lies in a frozen scheduler's socket, and its user has long since given up."""

        async def ask():
            if scheduler.is_superseded:
                request = SubmitJobRequest(spec=self.user_jobs[0].spec.to_proto())
                self.world.count("stale scheduler is called", scheduler.host)
                with contextlib.suppress(YarnGpuError):
                    job = await scheduler.submissions.submit(request, Caller("user1", False), None)
                    self.world.fail("stale", f"{scheduler.host} has acknowledged {job.id}")

        self.world.spawn(scheduler.process, ask())

    async def _submit(self, user_job, scheduler):
        request = SubmitJobRequest(spec=user_job.spec.to_proto(), request_id=user_job.spec.name)
        job = await scheduler.submissions.submit(request, Caller(user_job.owner, False), None)
        self.world.promises.acknowledged(user_job, job)
        return True

    async def _cancel(self, user_job, scheduler):
        if user_job.id:
            self.world.count("user cancels", user_job.id)
            user_job.cancelled, late = True, scheduler.engine.job(user_job.id).state.ended
            scheduler.engine.handle(ev.CancelRequested(user_job.id))
            user_job.must_end_cancelled |= not late
        return bool(user_job.id)

    async def _suspend(self, user_job, scheduler):
        if user_job.id and user_job.spec.checkpoint:
            self.world.count("user suspends", user_job.id)
            scheduler.engine.handle(ev.SuspendRequested(user_job.id))
            self._later(self.world.rng.uniform(0, 8), self._resume, user_job)
        return bool(user_job.id)

    async def _resume(self, user_job, scheduler):
        state = scheduler.engine.job(user_job.id).state
        if state == State.SUSPENDED:
            self.world.count("user resumes", user_job.id)
            await scheduler.submissions.resume(
                ResumeJobRequest(job_id=user_job.id), Caller(user_job.owner, False)
            )
        return state != State.STOPPING

    async def _save(self, user_job, scheduler):
        if user_job.id and user_job.spec.checkpoint:
            self.world.count("user asks for a save", user_job.id)
            scheduler.engine.handle(ev.SaveRequested(user_job.id))
        return True

    async def _update(self, user_job, scheduler):
        """It only ever gives more time, since a repeated call must not end the job sooner."""
        if not user_job.id or scheduler.engine.job(user_job.id).state.ended:
            return bool(user_job.id)
        self.world.count("user updates", user_job.id)
        keys = {"priority": self.world.rng.randint(0, 2), "time_limit": "1h"}
        request = update_request(Job(id=user_job.id, spec=user_job.spec.to_proto()), keys)
        await scheduler.submissions.updates.update(request, Caller(user_job.owner, True))
        user_job.spec = replace(user_job.spec, time_limit_s=3600)
        return True

    async def _drain(self, _user_job, scheduler):
        node = self.world.rng.choice(list(self.world.yarn.nodes))
        self.world.count("operator drains", node)
        self._later(self.world.rng.uniform(3, 20), self._undrain, node)
        if self.world.rng.random() < 0.5:
            at_s = scheduler.engine.clock.now_s() + self.world.rng.uniform(1, 40)
            scheduler.engine.handle(ev.DrainPlanned(node, "Repairs.", at_s))
        else:
            scheduler.engine.handle(ev.DrainChanged(node, "Repairs."))
        return True

    async def _undrain(self, node, scheduler):
        scheduler.engine.handle(ev.DrainChanged(node, ""))
        return True
