"""How a comparison runs a job: as a plain skein application, or through yarn-gpu."""

import contextlib
import shlex
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from common import HERE, local_cluster, plain_mpi
from harness import until

from yarn_gpu.client import Client, has_ended
from yarn_gpu.containers.skein_library import skein
from yarn_gpu.spec import CheckpointPolicy, JobSpec, ResourceRequest
from yarn_gpu.v1.job_pb2 import JOB_STATE_SUCCEEDED
from yarn_gpu.v1.token_pb2 import CreateTokenRequest
from yarn_gpu.v1.token_pb2_grpc import TokenServiceStub

# For each GPU, in every arm. Only GPUs ever run short.
CPUS, MEMORY_MIB = 1, 2048
_CLASS = "-Dyarn.resourcemanager.scheduler.class=org.apache.hadoop.yarn.server.resourcemanager"
# The ResourceManager's options for each of its schedulers, by the name that its REST API gives.
_SCHEDULERS = {
    "capacityScheduler": [],
    "fifoScheduler": [f"{_CLASS}.scheduler.fifo.FifoScheduler"],
    "fairScheduler": [
        f"{_CLASS}.scheduler.fair.FairScheduler",
        f"-Dyarn.scheduler.fair.allocation.file={HERE / 'versus_fair.xml'}",
        # Otherwise it would grant a node only one container each second.
        "-Dyarn.scheduler.fair.assignmultiple=true",
    ],
}


def rank_command(job, folder):
    words = (sys.executable, HERE / "versus_rank.py", folder, job.name, job.gpus, job.steps)
    return tuple(map(str, words))


class Ours:
    def __init__(self, client, *, saves):
        self._client, self._saves, self._ids = client, saves, {}
        self._clients = {}

    def submit(self, job, folder):
        gpus = job.worker_gpus
        spec = JobSpec(
            name=job.name,
            command=rank_command(job, folder) + ("saves",) * self._saves,
            launcher="mpi" if job.gpus > 1 else "none",
            workers=job.workers,
            resources=ResourceRequest(gpus=gpus, cpus=CPUS * gpus, memory_mib=MEMORY_MIB * gpus),
            checkpoint=CheckpointPolicy() if self._saves else None,
        )
        self._ids[job] = self._client_of(job.user).submit_message(spec.to_proto()).id

    def _client_of(self, user):
        """Owners matter, since only one user's jobs can share a master."""
        if user not in self._clients:
            request = CreateTokenRequest(user=user, lifetime={"seconds": 86400})
            token = self._client.unary(self._client.stub(TokenServiceStub).CreateToken, request)
            self._clients[user] = Client(
                replace(self._client.location.endpoint, token=token.secret)
            )
        return self._clients[user]

    def close(self):
        for client in self._clients.values():
            client.close()

    def has_ended(self, job):
        status = self._client.get_job(self._ids[job])
        if has_ended(status) and status.state != JOB_STATE_SUCCEEDED:
            raise RuntimeError(f"{job.name} did not succeed: {status.message}")
        return has_ended(status)

    def application_id(self, job):
        allocations = self._client.get_job(self._ids[job]).allocations
        is_placed = allocations and not allocations[-1].HasField("end_time")
        return allocations[-1].application_id if is_placed else ""

    def break_deadlock(self, job, folder):
        """Left to the scheduler's own start_timeout."""


class Plain:
    """It gets the warm driver, quick JVM and fast heartbeat that ours has, and may use any node."""

    def __init__(self, yarn, client, *, has_user_queues):
        from yarn_gpu.storage.store import open_store
        from yarn_gpu_scheduler.backends.yarn.job_root import publish_master_jar
        from yarn_gpu_scheduler.hadoop.java import MASTER_JAR, MASTER_VARIABLES

        folder = f"{yarn.conf.get('fs.defaultFS')}/benchmark"
        jar = f"{folder}/{publish_master_jar(open_store(folder), 0.2)}"
        self._master = skein.Master(
            files={MASTER_JAR: skein.File(jar, visibility="private")},
            env=dict(MASTER_VARIABLES),
        )
        self._yarn, self._client, self._ids = yarn, client, {}
        self._has_user_queues = has_user_queues

    def submit(self, job, folder):
        script, gpus = shlex.join(rank_command(job, folder)), job.worker_gpus
        if job.gpus > 1:
            launch = shlex.join(plain_mpi(folder, job.workers))
            script = f'{launch} "${{SKEIN_CONTAINER_ID##*_}}" {job.workers} {gpus} {script}'
        resources = skein.Resources(MEMORY_MIB * gpus, CPUS * gpus, gpus=gpus)
        services = {"worker": skein.Service(resources, script, instances=job.workers)}
        queue = job.user if self._has_user_queues else "default"
        spec = skein.ApplicationSpec(services, master=self._master, name=job.name, queue=queue)
        with self._client() as client:
            self._ids[job] = client.submit(spec)

    def has_ended(self, job):
        application = self._yarn.rest(f"apps/{self._ids[job]}")["app"]
        if application["finalStatus"] not in ("UNDEFINED", "SUCCEEDED"):
            raise RuntimeError(f"{job.name} did not succeed: {application['diagnostics']}")
        return application["finalStatus"] == "SUCCEEDED"

    def application_id(self, job):
        return self._ids[job]

    def break_deadlock(self, job, folder):
        """As its owner would: kill it, and submit it again."""
        with self._client() as client:
            client.kill_application(self._ids[job])
        self.submit(job, folder)

    def kill_all(self):
        with self._client() as client:
            for application in self._ids.values():
                if self._yarn.rest(f"apps/{application}")["app"]["finalStatus"] == "UNDEFINED":
                    client.kill_application(application)


def partial_gangs(yarn, arm, jobs):
    """Those that hold some of their containers and not all, as the ResourceManager shows it."""
    applications = (yarn.rest("apps?states=RUNNING")["apps"] or {}).get("app", [])
    # One container is the master's.
    held = {app["id"]: app["runningContainers"] - 1 for app in applications}
    return [job for job in jobs if 0 < held.get(arm.application_id(job), 0) < job.workers]


def use_scheduler(yarn, name):
    """Restart the ResourceManager, if it has another scheduler. Nothing else in YARN changes."""
    command, env = yarn.daemons.launch("resourcemanager")
    changed = [word for word in command if not any(word in each for each in _SCHEDULERS.values())]
    changed += _SCHEDULERS[name]
    # The last arm's masters may still be leaving.
    until(lambda: not any(node.used.memory_mib for node in yarn.resource_manager.nodes()))
    if changed != command:
        yarn.kill("resourcemanager")
        yarn.daemons.start("resourcemanager", changed, env)
        yarn.until_serving("resourcemanager")
    assert yarn.rest("scheduler")["scheduler"]["schedulerInfo"]["type"] == name


@contextlib.contextmanager
def plain(yarn, *, scheduler):
    from yarn_gpu_scheduler.backends.yarn.driver import Driver

    # So that it takes none of the baseline's CPU.
    yarn.kill("scheduler", containers=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Driver(Path(folder))) as driver,
    ):
        use_scheduler(yarn, scheduler)
        arm = Plain(yarn, driver.client, has_user_queues=scheduler == "fairScheduler")
        with driver.client():
            pass
        try:
            yield arm
        finally:
            arm.kill_all()


@contextlib.contextmanager
def ours(yarn, *, policy, saves):
    """With no `yarn`, on the local backend."""
    with contextlib.ExitStack() as stack:
        if yarn:
            yarn.kill("scheduler", containers=True)
            use_scheduler(yarn, "capacityScheduler")
            # With its old state, the scheduler would know these very jobs' run times.
            yarn.reconfigure(policy=policy, new_state=True)
            stack.callback(yarn.cancel_all)
        cluster = yarn or stack.enter_context(local_cluster(policy=policy))
        yield stack.enter_context(contextlib.closing(Ours(cluster.client, saves=saves)))
