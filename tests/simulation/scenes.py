"""A simulated world in which a test sets the events: two nodes of one GPU, and no faults."""

import contextlib
from pathlib import Path
from types import SimpleNamespace

import msgspec

from simulation.host import NOTHING, logging_into
from simulation.scripts import Script
from simulation.users import UserJob, Users
from simulation.world import World, scratch_folder
from simulation.yarn import Node, Yarn
from yarn_gpu.spec import CheckpointPolicy, JobSpec, ResourceRequest
from yarn_gpu_scheduler.config.file import Queue
from yarn_gpu_scheduler.config.file import Yarn as YarnConfig
from yarn_gpu_scheduler.core.model.resources import Resources


class _ScriptedUsers(Users):
    def __init__(self, world):
        self.world, self.user_jobs, self.scripts, self.pending = world, [], {}, 0


class Scene(World):
    def __init__(self, folder, early_masters=4, token_lifetime_s=None, standby_after_s=None):
        super().__init__(0, folder)
        nodes = [Node(name, Resources(1, 16, 16384), [f"{name}/0"]) for name in ("n1", "n2")]
        self.yarn = Yarn(self, nodes, "counts", expiry_s=600)
        self._config = msgspec.structs.replace(
            self._config,
            policy="gpu-fifo",
            start_timeout_s=60,
            max_grace_s=120,
            silence_timeout_s=8,
            storage_timeout_s=1800,
            queues={"default": Queue(max_priority=2)},
            yarn=YarnConfig(early_masters=early_masters),
        )
        self.users, self.share_cleared = _ScriptedUsers(self), 1
        self.faults = SimpleNamespace(moment=NOTHING, active=0, outcomes_to_tear=0)
        self._token_lifetime_s, self._standby_after_s = token_lifetime_s, standby_after_s
        self.has_standby = standby_after_s is not None

    def submit(self, at_s, name, steps, *, step_s=1, gpus=1, cpus=1, saves=False, owner="", **keys):
        """By default each job has an owner of its own, so that it shares no master."""
        self.users.scripts[name] = Script(steps, step_s, saves, None, True, False, False)
        spec = JobSpec(
            name=name,
            command="train",
            resources=ResourceRequest(gpus=gpus, cpus=cpus, memory_mib=512),
            checkpoint=CheckpointPolicy() if saves else None,
            **{"workers": 2, **keys},
        )
        self.users.user_jobs.append(
            user_job := UserJob(spec, owner or f"user{len(self.users.user_jobs) + 1}")
        )
        self.users._later(at_s, self.users._submit, user_job)
        return user_job

    def submit_unchanged(self, script, **keys):
        """Submit a script that saves by itself."""
        user_job = self.submit(0, "unchanged", script.steps, saves=True, **{"workers": 1, **keys})
        self.users.scripts["unchanged"] = script
        policy = CheckpointPolicy(every="4s", signal=script.handles or None)
        user_job.spec = msgspec.structs.replace(user_job.spec, checkpoint=policy)
        return user_job

    def at(self, at_s, action):
        """`action` runs in the scheduler's process, and may be a coroutine function."""

        async def act(*_):
            if hasattr(result := action(), "__await__"):
                await result
            return True

        self.users._later(at_s, act, None)

    def play(self):
        """Run until every job has ended and YARN is empty, and check the promises throughout."""
        self.start_schedulers(self._token_lifetime_s, self._standby_after_s)
        self._check_for_end()
        self.clock.run()
        assert not self.failure, "\n".join([*self.story, str(self.failure)])

    def job(self, user_job):
        return self.scheduler.journal.job(user_job.id)

    def applications(self, user_job):
        """List the job's applications, each as "early" or "usual" and whether it served."""
        return [
            ("usual" if each.launch.gang else "early", bool(each.workers))
            for each in self.yarn.applications.values()
            if each.launch.allocation.job_id == user_job.id
        ]

    def application_ids(self, user_job):
        return [allocation.application_id for allocation in self.job(user_job).allocations]

    def paid_nothing(self, *user_jobs):
        """Asserts that they succeeded, and that no start of theirs failed."""
        for user_job in user_jobs:
            job = self.job(user_job)
            costs = (
                job.retry.infra_failures,
                job.retry.ungranted_placements,
                job.retry.retries_spent,
            )
            assert (job.state, *costs) == ("SUCCEEDED", 0, 0, 0)
            assert len(job.allocations) == len(job.attempts)

    def waiting_masters(self):
        masters = (each.master for each in self.yarn.applications.values() if not each.workers)
        return [master for master in masters if master.running]


@contextlib.contextmanager
def staged(**settings):
    with scratch_folder() as folder:
        scene = Scene(Path(folder).resolve(), **settings)
        with logging_into(scene):
            try:
                yield scene
            finally:
                scene.close()
