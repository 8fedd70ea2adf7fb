"""Whether a user may queue a job: their account, the job's queue and command, and their count."""

import getpass
from collections import defaultdict
from collections.abc import Mapping

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.spec import JobSpec
from yarn_gpu.spec.command.checks import check_command
from yarn_gpu.spec.command.evaluation import check_params
from yarn_gpu_scheduler.access.authentication import Caller
from yarn_gpu_scheduler.access.isolation import Isolation
from yarn_gpu_scheduler.config.accounts import Groups, SystemAccounts
from yarn_gpu_scheduler.config.file import Config, Queue
from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.hadoop.login import short_name


class Eligibility:
    """Applies the operator's rules to a submit. It reads the reloadable queues each time."""

    def __init__(self, config: Config, engine: Engine) -> None:
        self._config = config
        self._groups = Groups()
        self._isolation = Isolation(config)
        self._own_account = getpass.getuser()
        own = (config.yarn.principal, config.access.principal)
        self._system_accounts = SystemAccounts(
            [*config.yarn.system_users, *(short_name(name) for name in own if name)]
        )
        self._unfinished: dict[str, set[str]] = defaultdict(set)
        for job in engine.jobs.values():
            self._unfinished[job.owner].add(job.id)
        engine.indexers.append(self._count)

    def unfinished(self, owner: str) -> set[str]:
        return self._unfinished.get(owner, set())

    async def check(self, caller: Caller, owner: str, spec: JobSpec) -> None:
        if self._config.backend == "yarn":
            await self._check_account(caller, owner)
        if not (caller.is_operator and owner in (caller.name, self._own_account)):
            await self._isolation.check(owner)
        if not spec.sweep:  # A sweep's jobs are checked when they are made.
            check_command(spec)
            check_params(spec)
        await self._check_queue(caller, owner, spec)

    async def check_change(self, caller: Caller, owner: str, old: JobSpec, new: JobSpec) -> None:
        """Check only a new queue or a higher priority, so a job keeps what an operator gave it."""
        if new.queue != old.queue:
            await self._check_queue(caller, owner, new)
        elif new.priority > old.priority:
            _check_priority(caller, self.queue(new.queue), new)

    async def _check_queue(self, caller: Caller, owner: str, spec: JobSpec) -> None:
        queue = self.queue(spec.queue)
        if not (caller.is_operator or await self._is_open(queue, owner)):
            queues = list(self._config.queues.items())
            others = [name for name, other in queues if await self._is_open(other, owner)]
            advice = f"Use one of: {', '.join(others)}." if others else "Ask an operator."
            raise YarnGpuError(
                f"Queue {spec.queue} is not open to {owner}. {advice}", reason="QUEUE_NOT_ALLOWED"
            )
        _check_priority(caller, queue, spec)

    def check_room(self, owner: str, job_id: str, count: int = 1) -> None:
        """Refuse a user who has too many jobs. Do not await between this and queueing the job."""
        jobs, limit = self.unfinished(owner), self._config.access.max_jobs_per_user
        if len(jobs) + count > limit and job_id not in jobs:
            sweep = f", the sweep has {count}" if count > 1 else ""
            raise YarnGpuError(
                f"{owner} has {len(jobs)} unfinished jobs{sweep}, and the limit is {limit} "
                "(access.max_jobs_per_user). Wait for some to end, or cancel some.",
                reason="TOO_MANY_JOBS",
            )

    @property
    def queues(self) -> Mapping[str, Queue]:
        return self._config.queues

    def queue(self, name: str) -> Queue:
        return find_queue(self.queues, name)

    async def _is_open(self, queue: Queue, user: str) -> bool:
        if not (queue.users or queue.groups) or user in queue.users:
            return True
        return await self._groups.includes(queue.groups, user)

    async def _check_account(self, caller: Caller, owner: str) -> None:
        yarn = self._config.yarn
        if caller.proof == "operator-token" and not (yarn.principal or yarn.impersonate):
            # Nobody is impersonated: every job runs as the account that this token stands for.
            return
        if await self._system_accounts.includes(owner):
            raise YarnGpuError(
                f"{owner} is a system account, and no job runs as one. Submit as an ordinary "
                "user, with Kerberos or with an operator's `yarn-gpu token create USER`.",
                reason="SYSTEM_ACCOUNT",
            )

    def _count(self, job: Job) -> None:
        if job.state.ended:
            self._unfinished[job.owner].discard(job.id)
        else:
            self._unfinished[job.owner].add(job.id)


def find_queue(queues: Mapping[str, Queue], name: str) -> Queue:
    if name not in queues:
        raise YarnGpuError(
            f"There is no queue {name!r}. Use one of: {', '.join(queues)}.",
            reason="QUEUE_NOT_FOUND",
        )
    return queues[name]


def _check_priority(caller: Caller, queue: Queue, spec: JobSpec) -> None:
    """Refuse a priority that no operator has allowed, since it preempts other users' jobs."""
    if queue.max_priority is None and spec.priority > 0 and not caller.is_operator:
        raise YarnGpuError(
            f"In queue {spec.queue} only operators may give a priority above 0, such as "
            f"{spec.priority}. Use `--set priority=0`, or ask an operator to set the queue's "
            "max_priority.",
            reason="PRIORITY_NOT_ALLOWED",
        )
    if queue.max_priority is not None and spec.priority > queue.max_priority:
        raise YarnGpuError(
            f"Queue {spec.queue} allows a priority of at most {queue.max_priority}, not "
            f"{spec.priority}. Lower it, as with `--set priority={queue.max_priority}`.",
            reason="PRIORITY_NOT_ALLOWED",
        )
