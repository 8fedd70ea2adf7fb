"""Turns a request to submit or resume into a queued job."""

import asyncio
import functools
import random
from collections.abc import AsyncIterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from yarn_gpu.base.threads import in_thread
from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu.spec import JobSpec
from yarn_gpu.storage.checkpoints.content import CheckpointContent
from yarn_gpu.v1 import spec_pb2
from yarn_gpu.v1.api_pb2 import ResumeJobRequest, SubmitJobRequest
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu_scheduler.access.authentication import Caller
from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.jobs import Job, JobRequest
from yarn_gpu_scheduler.core.model.messages import token_warnings
from yarn_gpu_scheduler.engine import sweeps
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.engine.group_commit import GroupCommit
from yarn_gpu_scheduler.engine.job_folders import JobFolders
from yarn_gpu_scheduler.files.checkpoints import Checkpoints
from yarn_gpu_scheduler.files.environments import Environments
from yarn_gpu_scheduler.files.runtimes import check_runtime
from yarn_gpu_scheduler.files.stores import Stores
from yarn_gpu_scheduler.notify.receivers import admit_receivers
from yarn_gpu_scheduler.state.spool import KEEP_SNAPSHOTS_S, Spool
from yarn_gpu_scheduler.submit import job_sources, repeats, resuming, sizes
from yarn_gpu_scheduler.submit.checkpoint_copy import CheckpointCopier, copied
from yarn_gpu_scheduler.submit.eligibility import Eligibility
from yarn_gpu_scheduler.submit.pipelines import Pipelines
from yarn_gpu_scheduler.submit.queue_times import impose_times
from yarn_gpu_scheduler.submit.setting_changes import record_changes
from yarn_gpu_scheduler.submit.updates import Updates

# Ids have no vowels, so they spell no words, and no "l", which looks like a digit.
_ID_LETTERS = "bcdfghjkmnpqrstvwxz"
_MAX_REQUEST_ID_CHARACTERS = 256
_MAX_VARIABLES_BYTES = 1 << 20
_PRUNE_EVERY_S = 3600


class _NewJobs(NamedTuple):
    """A submit's jobs, not yet queued, and the spec of the first."""

    jobs: tuple[Job, ...]
    tasks: tuple[Task, ...]
    spec: JobSpec


class Submissions:
    """Checks submits and resumes, builds their jobs and tasks, and hands them to the engine."""

    def __init__(
        self,
        config: Config,
        engine: Engine,
        spool: Spool,
        folders: JobFolders,
        stores: Stores,
        environments: Environments,
        rng: random.Random,
    ) -> None:
        self._config = config
        self._engine = engine
        self._spool = spool
        self._folders = folders
        self._stores, self._environments, self._rng = stores, environments, rng
        self._checkpoints = Checkpoints(config, stores)
        self._eligibility = Eligibility(config, engine)
        self.sources = job_sources.JobSources(engine, self._checkpoints)
        self._pipelines = Pipelines(engine, self.sources)
        self.copier = CheckpointCopier(engine, self._checkpoints)
        self.updates = Updates(engine, self._eligibility)
        self._group = GroupCommit(engine)
        self._job_root = config.job_folders
        self._last_number = engine.last_number()
        engine.listeners.append(self._forget_ended)

    async def upload(self, pieces: AsyncIterable[bytes], user: str) -> str:
        def needed() -> set[str]:
            jobs = self._eligibility.unfinished(user)
            return {self._engine.task(job_id).snapshot_id for job_id in jobs}

        quota_mib = self._config.access.max_uploads_per_user_mib
        return await self._spool.add_snapshot(pieces, user, quota_mib, needed)

    def repeated(self, request: SubmitJobRequest, owner: str) -> Job | None:
        """Return the job that an earlier submit with the same request id created, if any."""
        first = request.request_id and self._engine.requested(owner, request.request_id)
        return self._engine.current(first) if first else None

    async def find_origin(
        self, request: SubmitJobRequest, caller: Caller
    ) -> CheckpointContent | None:
        """Return the checkpoint to copy now. A job whose `after` is unmet gets its copy later."""
        if not request.from_job_id or self.repeated(request, caller.name):
            return None
        if self._pipelines.is_unmet(JobSpec.from_proto(request.spec), caller):
            self.copier.check_can_exist(request.from_job_id, request.from_checkpoint)
            return None
        return await self.copier.find(request.from_job_id, request.from_checkpoint)

    async def submit(
        self, request: SubmitJobRequest, caller: Caller, origin: CheckpointContent | None
    ) -> Job:
        """Queue the request's job and return it. For a sweep, queue all and return the first."""
        owner = caller.name
        try:
            whole, spec = await self._checked_specs(request, caller)
        except YarnGpuError:
            # A repeat gets its job, even if the rules have changed since.
            if first := self.repeated(request, owner):
                return first
            raise

        def queue(made: _NewJobs | None = None) -> Job:
            if first := self.repeated(request, owner):
                return first
            made = made or self._make(request, caller, whole, spec)
            return self._queue(request, made, copy_from="" if origin else request.from_job_id)

        if not origin or self.repeated(request, owner):
            return await self._group.join(queue)
        made = self._make(request, caller, whole, spec)
        is_queued = functools.partial(self._engine.find, made.jobs[0].id)
        with self._engine.copying(f"{request.from_job_id} {made.tasks[0].spec}"):
            async with copied(self._checkpoints, origin, made.tasks, is_queued):
                for job in made.jobs:
                    job.submit_s = self._engine.clock.now_s()
                return queue(made)

    def _make(
        self, request: SubmitJobRequest, caller: Caller, whole: JobSpec, spec: JobSpec
    ) -> _NewJobs:
        owner = caller.name
        self._check_snapshot(request.snapshot_id, caller)
        _check_variables(request.local_env)
        number, spec = self._last_number + 1, self._pipelines.pinned(spec, caller)
        count = whole.sweep.size if whole.sweep else 1
        ids = [_new_id(number + index, self._rng) for index in range(count)]
        self._eligibility.check_room(owner, ids[0], len(ids))
        task = Task(
            job_id=ids[0],
            owner=owner,
            folder=f"{self._job_root}/{ids[0]}",
            from_checkpoint=request.from_checkpoint,
            node_env=sizes.without_devices(request.local_env)
            if self._config.backend == "local"
            else {},
        )
        repeats.note_request(task, request)
        devices = sizes.allowed_devices(request.local_env, self._engine.node_reports.values())
        unsized = JobRequest((), devices=devices)
        blank = Job(ids[0], number, owner, self._engine.clock.now_s(), unsized)
        job = self._apply(blank, task, spec, request, request.secrets)
        made = sweeps.expand(whole, job, task, ids)
        jobs = tuple(job for job, _ in made)
        self._last_number = jobs[-1].number
        return _NewJobs(jobs, tuple(task for _, task in made), spec)

    def _queue(self, request: SubmitJobRequest, made: _NewJobs, copy_from: str) -> Job:
        jobs, tasks, spec = made
        ids = [job.id for job in jobs]
        self._eligibility.check_room(jobs[0].owner, ids[0], len(ids))
        self._pipelines.gate_new(jobs, spec, copy_from)
        event = ev.SweepSubmitted(jobs) if jobs[0].sweep else ev.JobSubmitted(jobs[0])
        self._enqueue(event, tasks, request.secrets, request.request_id)
        return jobs[0]

    async def _checked_specs(
        self, request: SubmitJobRequest, caller: Caller
    ) -> tuple[JobSpec, JobSpec]:
        """Check the request, and return the spec as it was given and that of its first job."""
        whole = JobSpec.from_proto(request.spec)
        await self._eligibility.check(caller, caller.name, whole)
        await self.sources.check_checkpoints(whole, caller)
        return whole, await in_thread(sweeps.first_of, whole, request) if whole.sweep else whole

    async def dry_run(self, message: spec_pb2.JobSpec, caller: Caller) -> Job:
        """Return the first job that a submit would queue now, or raise its refusal."""
        owner = caller.name
        whole, spec = await self._checked_specs(SubmitJobRequest(spec=message), caller)
        spec = self._pipelines.pinned(spec, caller)
        blank = Job("new", self._last_number + 1, owner, self._engine.clock.now_s(), JobRequest(()))
        self._eligibility.check_room(owner, blank.id, whole.sweep.size if whole.sweep else 1)
        task = Task(job_id=blank.id, owner=owner, folder=f"{self._job_root}/{blank.id}")
        job = self._apply(blank, task, spec, SubmitJobRequest(), dict.fromkeys(spec.secrets, ""))
        self._pipelines.gate_new([job], spec)
        return job

    async def resume(self, request: ResumeJobRequest, caller: Caller) -> Job:
        checked, chosen = None, None
        # The job can change while it is being checked, and then it is checked again.
        while True:
            old = self._engine.job(request.job_id)
            if request.request_id and request.request_id == old.status.resume_request_id:
                return old
            task = self._engine.task(old.id)
            spec = JobSpec.from_proto(request.spec if request.HasField("spec") else task.spec)
            if checked == (spec, len(old.attempts), old.state):
                break
            checked = (spec, len(old.attempts), old.state)
            await self._eligibility.check(caller, old.owner, spec)
            resuming.check_request(old, request)
            if request.checkpoint:
                chosen = await in_thread(self._checkpoints.find, task, request.checkpoint)
            if request.snapshot_id != task.snapshot_id:
                self._check_snapshot(request.snapshot_id, caller)
            if (start := chosen or old.status.checkpoint) and not request.from_start:
                code = request.snapshot_id or task.snapshot_id
                # Only an older checkpoint or new code can differ from what the job last ran with.
                if chosen or code != task.snapshot_id:
                    uploaded = await in_thread(self._spool.snapshot, code)
                    await in_thread(
                        resuming.check_new_code, self._stores, task, start.name, code, uploaded
                    )
        before, snapshot_id = JobSpec.from_proto(task.spec), task.snapshot_id
        if spec.sweep:
            raise BadInputError("sweep: a resume goes on with one job. To start a sweep, submit.")
        spec = self._pipelines.pinned_again(spec, before, caller, old.owner)
        secrets = self._secrets_for_resume(old, before, spec, request, caller)
        job = old.copy()
        job.status.resume_request_id = request.request_id
        resuming.set_choice(job, chosen, from_start=request.from_start)
        job = self._apply(job, task, spec, request, secrets, sizes.kept_workers(old, before, spec))
        if (before, snapshot_id) != (spec, task.snapshot_id):
            task.revision += 1
            record_changes(task, before, snapshot_id, len(job.attempts))
        job_sources.release(task, before, spec, is_new_run=old.state.ended or request.from_start)
        if job.time_left_s == 0:
            raise YarnGpuError(
                f"Job {job.id} has used all of its time limit, which counts every attempt. "
                "Raise it with `--set time_limit=...`.",
                reason="TIME_LIMIT",
            )
        self._pipelines.gate_resumed(job, before, spec, from_start=request.from_start)
        self._enqueue(ev.JobResumed(job), [task], secrets)
        return job

    def _secrets_for_resume(
        self, job: Job, before: JobSpec, spec: JobSpec, request: ResumeJobRequest, caller: Caller
    ) -> dict[str, str]:
        """Return a suspended job's stored secrets, with any new values that its owner gives."""
        stored = self._spool.secrets(job.id) if before.secrets and not job.state.ended else {}
        secrets = {name: stored[name] for name in spec.secrets if name in stored}
        # An operator's values are ignored, since they come from the operator's own shell.
        if caller.name == job.owner:
            secrets.update(request.secrets)
        elif missing := sorted(set(spec.secrets) - set(secrets)):
            raise YarnGpuError(
                f"secrets: job {job.id} needs {', '.join(missing)} again, which only its owner "
                f"can give. Ask {job.owner} to resume it.",
                reason="NOT_OWNER",
            )
        return secrets

    def _enqueue(
        self,
        event: ev.JobSubmitted | ev.SweepSubmitted | ev.JobResumed,
        tasks: Sequence[Task],
        secrets: Mapping[str, str],
        request_id: str = "",
    ) -> None:
        ids = [task.job_id for task in tasks]
        if secrets:
            self._spool.add_secrets(ids[0], secrets, also=ids[1:])
        self._engine.handle(event, *tasks, request_id=request_id)
        for job_id in ids:
            self._folders.write_soon(job_id)

    def _apply(
        self,
        job: Job,
        task: Task,
        spec: JobSpec,
        request: SubmitJobRequest | ResumeJobRequest,
        secrets: Mapping[str, str],
        fixed_workers: int | None = None,
    ) -> Job:
        """Return the job as `spec` describes it, or refuse it. Also fill in the task."""
        task.spec.CopyFrom(spec.to_proto())
        admit_receivers(self._config.notify, task)
        queue = self._eligibility.queue(spec.queue)
        self._eligibility.check_room(job.owner, job.id)
        self._check(request, spec, task, secrets)
        allowed = job.request.narrowed_from or job.request.devices
        groups, warnings, devices, narrowed_from = sizes.size_job(
            self._engine, spec, fixed_workers, allowed
        )
        task.snapshot_id = request.snapshot_id or task.snapshot_id
        job.request = replace(
            job.request,
            groups=groups,
            grow_after_s=spec.elastic.grow_after_s if spec.elastic else None,
            devices=devices,
            narrowed_from=narrowed_from,
            queue=spec.queue,
            priority=spec.priority,
            time_limit_s=spec.time_limit_s,
            time_slice_s=spec.time_slice_s,
            can_save=spec.checkpoint is not None,
            grace_s=spec.checkpoint.grace_s if spec.checkpoint else None,
            retries=spec.retries,
        )
        job.status.warnings, job.status.usable_workers = warnings, ()
        impose_times(job, queue, job.time_used_s)
        job.status.warnings += token_warnings(job, self._engine.settings)
        check_runtime(self._config, self._stores, self._environments, task)
        return job

    def _check(
        self,
        request: SubmitJobRequest | ResumeJobRequest,
        spec: JobSpec,
        task: Task,
        secrets: Mapping[str, str],
    ) -> None:
        if len(request.request_id) > _MAX_REQUEST_ID_CHARACTERS:
            raise BadInputError(f"Keep the request id to {_MAX_REQUEST_ID_CHARACTERS} characters.")
        if missing := sorted(set(spec.secrets) - set(secrets)):
            message = (
                f"secrets: there is no value for {', '.join(missing)}. Export it, and try again."
            )
            raise BadInputError(message, reason="SECRET_MISSING")
        if unnamed := set(secrets) - set(spec.secrets):
            raise BadInputError(f"The secret {min(unnamed)[:128]} is not named in the spec.")
        _check_variables(secrets)
        self._stores.check_task(task)
        if spec.checkpoint and spec.checkpoint.dir:
            self._checkpoints.check_place(spec.checkpoint.dir, task)

    def _check_snapshot(self, snapshot_id: str, caller: Caller) -> None:
        """Refuse a snapshot that the caller has not uploaded, and hide whether it exists."""
        if snapshot_id and not self._spool.has_uploaded(caller.name, snapshot_id):
            raise YarnGpuError(
                "The scheduler has no such snapshot. Upload it again.", reason="SNAPSHOT_NOT_FOUND"
            )

    def task(self, job_id: str) -> Task:
        """Return the job's task with its secrets. Only the job's master may be given this."""
        task = self._engine.task(job_id)
        if task.spec.secrets:
            task.secrets.update(self._spool.secrets(job_id))
        task.ClearField("webhook_url")
        task.simulated_gpus = self._config.simulated_gpus
        task.max_kept_bytes = self._config.max_kept_size_mib << 20
        task.max_kept_files = self._config.max_kept_files
        task.data_cache_bytes = self._config.data_cache_size_mib << 20
        task.storage_timeout_s = self._config.storage_timeout_s
        return task

    async def keep_pruning(self) -> None:
        while True:
            needed = {task.snapshot_id for task in self._engine.unfinished_tasks()}
            keep_s = self._engine.clock.wall_age_s(KEEP_SNAPSHOTS_S)
            self._spool.prune(self._engine.jobs, needed, keep_s)
            await asyncio.sleep(_PRUNE_EVERY_S)

    def _forget_ended(self, instruction: ev.Instruction) -> None:
        if isinstance(instruction, ev.SaveJob) and instruction.job.state.ended:
            self._spool.forget_secrets(instruction.job.id)


def _new_id(number: int, rng: random.Random) -> str:
    """Return a job's id. The random part keeps an id from being reused after a restore."""
    return f"{number}-{''.join(rng.choices(_ID_LETTERS, k=5))}"


def _check_variables(variables: Mapping[str, str]) -> None:
    text = "".join(name + value for name, value in variables.items())
    if "\0" in text or any(not name or "=" in name for name in variables):
        raise BadInputError(
            "A secret or local variable has a NUL, or a name that is empty or has `=`."
        )
    if len(text.encode()) > _MAX_VARIABLES_BYTES:
        raise BadInputError("The secrets or local variables are over the limit of 1MiB.")
