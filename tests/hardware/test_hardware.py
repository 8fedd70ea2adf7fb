"""yarn-gpu on this machine's real GPUs. `scripts/test --gpu` runs it, and sets GPU_PYTHON.

Without that variable, the same tests run on the stand-in for NVML, with PyTorch on the CPU.
"""

import contextlib
import importlib.util
import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest
from harness import LocalCluster, need, until
from nvml_stub import Driver
from trainers import steps, suspend

from yarn_gpu.gpu.device_lists import is_mig_instance
from yarn_gpu.protocol.plain import to_plain

pytestmark = [pytest.mark.slow, pytest.mark.extended]

IS_REAL = "GPU_PYTHON" in os.environ
PYTHON = os.environ.get("GPU_PYTHON", sys.executable)
PROGRAMS = Path(__file__).with_name("programs")
DISCOVER = """
import json, os, pynvml
from yarn_gpu.gpu import device_lists, discovery
from yarn_gpu.protocol.plain import to_plain
found = discovery.indexed_gpus()
uuids = discovery.uuids_by_index(found)
given = os.environ.get("CUDA_VISIBLE_DEVICES")
ours = uuids if given is None else device_lists.visible_devices(given, uuids)
gpus = [each.pop("gpu") | each for each in map(to_plain, found.values())]
pynvml.nvmlInit()
print(json.dumps([pynvml.nvmlSystemGetDriverVersion(), [g for g in gpus if g["uuid"] in ours]]))
"""


class Machine:
    """The GPUs under test, and ways to use them inside and outside a job."""

    def __init__(self, folder):
        self.stand_in, self.env = None, {}
        if not IS_REAL:
            need(importlib.util.find_spec("torch"), "torch")
            self.stand_in = Driver(folder)
            self.stand_in.plug_in("H100", "H100")
            self.env = {**self.stand_in.env, "STAND_IN": "1"}
        command, env = [sys.executable, "-c", DISCOVER], os.environ | self.env
        self.driver, self.gpus = json.loads(subprocess.check_output(command, env=env))
        self.idle = [gpu["uuid"] for gpu in self.gpus if not (gpu["defect"] or gpu["occupied"])]
        assert self.idle, f"No GPU here is fit and idle: {self.gpus}"

    def start(self, *arguments, uuid):
        """Runs a command of device.py outside yarn-gpu."""
        env = os.environ | self.env | {"CUDA_VISIBLE_DEVICES": uuid}
        command = [PYTHON, PROGRAMS / "device.py", *arguments]
        return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)

    def output(self, *arguments, uuid):
        with self.start(*arguments, uuid=uuid) as process:
            return process.stdout.read().splitlines()[-1]

    def pretend(self, used_mib, busy_percent):
        """The stand-in cannot see what runs on its first GPU, so it is told."""
        if self.stand_in:
            self.stand_in.set(1, memory=f"81559 {used_mib} 0", busy=busy_percent)


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    return Machine(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def scheduler(machine, tmp_path):
    """Starts a scheduler that has so many of the machine's GPUs."""

    def start(count):
        whole = [uuid for uuid in machine.idle if not is_mig_instance(uuid)]
        if count > 1 and len(whole) < count:
            pytest.skip(f"needs {count} whole GPUs")
        uuids = (whole or machine.idle)[:count]
        env = machine.env | {"CUDA_VISIBLE_DEVICES": ",".join(uuids)}
        cluster = LocalCluster(tmp_path / "home", env=env, local=None, simulated_gpus=False)
        cluster.uuids = uuids
        return stack.enter_context(cluster)

    with contextlib.ExitStack() as stack:
        yield start
    machine.pretend(0, 0)


def submit(cluster, line, gpus=1, env=None, **keys):
    files = {path.name: path.read_text() for path in PROGRAMS.glob("*.py")}
    env = {"JOB_PYTHON": PYTHON, "STAND_IN": "" if IS_REAL else "1", **(env or {})}
    command = line.replace("python ", '"$JOB_PYTHON" ')
    resources = {"gpus": gpus, "cpus": 1, "memory": "2GiB"}
    return cluster.submit(command, files, resources=resources, env=env, **keys)


def said(cluster, job, start):
    return [line.partition(" ")[2] for line in cluster.lines(job) if line.startswith(f"{start} ")]


def cudas_devices(cluster, job):
    cluster.succeeds(job)
    return list(json.loads(*said(cluster, job, "devices")))


def test_nvml_and_cuda_describe_the_same_devices(machine, capsys):
    versions = json.loads(machine.output("versions", uuid=machine.idle[0]))
    with capsys.disabled():
        print(f"\nMachine: {platform.platform()}\nDriver: {machine.driver}")
        print(*(f"{name}: {version}" for name, version in versions.items()), sep="\n")
        for gpu in machine.gpus:
            state = gpu["defect"] or gpu["occupied"]
            print(f"GPU {gpu['index']}: {gpu['model']}, {gpu['memory_mib']} MiB", state)
    last = next(gpu for gpu in machine.gpus if gpu["uuid"] == machine.idle[-1])
    shown = machine.output("show", uuid=last["uuid"])
    [(uuid, mib)] = json.loads(shown.removeprefix("devices ")).items()
    assert uuid == last["uuid"][4:]
    assert last["model"]
    if IS_REAL:
        # CUDA leaves out what the driver reserves.
        assert 0.9 * last["memory_mib"] <= mib <= last["memory_mib"]


def test_a_job_sees_its_own_gpu_and_one_without_cannot_take_any(scheduler):
    cluster = scheduler(1)
    job, greedy = (submit(cluster, "python device.py show 0", gpus) for gpus in (1, 0))
    assert cudas_devices(cluster, job) == [cluster.uuids[0][4:]]
    assert cudas_devices(cluster, greedy) == []


def test_a_job_that_asks_for_device_0_does_not_get_another_jobs(scheduler, gate):
    cluster = scheduler(2)
    other = cluster.gated(gate, resources={"gpus": 1, "cpus": 1, "memory": "64MiB"})
    [free] = set(cluster.uuids) - {cluster.until_printed(other, "up")[0].split()[1]}
    assert cudas_devices(cluster, submit(cluster, "python device.py show 0")) == [free[4:]]


def test_status_shows_the_load_and_the_memory_of_a_busy_gpu(machine, scheduler):
    cluster = scheduler(1)
    job = submit(cluster, "python device.py hold")
    cluster.until_printed(job, "holding")
    machine.pretend(2500, 97)

    def is_busy(status):
        return any(
            (use["used_memory_mib"] or 0) >= 2048
            and (is_mig_instance(use["uuid"]) or (use["busy_percent"] or 0) > 10)
            for use in status["gpu_use"]
        )

    assert [use["uuid"] for use in cluster.until(job, is_busy, 40)["gpu_use"]] == cluster.uuids


@pytest.mark.parametrize(("script", "gpus"), [("ddp", 1), ("lightning", 1), ("ddp", 2)])
def test_suspended_training_resumes_to_the_same_weights(scheduler, script, gpus):
    if script == "lightning":
        find = "import importlib.util as u; exit(not u.find_spec('lightning'))"
        need(subprocess.call([PYTHON, "-c", find]) == 0, f"Lightning in {PYTHON}")
    cluster = scheduler(gpus)
    line, keys = f"python train_{script}.py", {"launcher": "torch", "checkpoint": {}}
    straight = submit(cluster, line, gpus, {"STEP_S": "0"}, **keys)
    cluster.succeeds(straight)
    stopped = submit(cluster, line, gpus, {"STEP_S": "0.2"}, **keys)
    cluster.until_printed(stopped, "step 3")
    suspend(cluster, stopped)
    cluster.run("resume", stopped)
    assert len(cluster.succeeds(stopped)["attempts"]) == 2
    assert steps(cluster, stopped, attempt=2, rank=0)[0] > 3
    assert steps(cluster, stopped, rank=0) == list(range(1, 301))
    weights = said(cluster, straight, "weights")
    assert said(cluster, stopped, "weights") == weights == weights[:1] * gpus
    assert weights


def test_running_out_of_gpu_memory_is_named_as_the_jobs_own_fault(scheduler):
    cluster = scheduler(1)
    status = cluster.until_state(submit(cluster, "python device.py overflow"), "FAILED")
    assert (status["reason"], len(status["attempts"])) == ("RANK_FAILED", 1)
    assert "Its GPU ran out of memory." in status["message"]


def test_a_job_waits_for_a_gpu_that_a_foreign_process_holds(machine, scheduler):
    cluster = scheduler(1)
    with machine.start("hold", uuid=cluster.uuids[0]) as foreign:
        try:
            assert foreign.stdout.readline().startswith("holding")
            machine.pretend(2500, 97)
            job = submit(cluster, "python device.py show")
            node = until(lambda: next((n for n in cluster.client.list_nodes() if n.message), None))
            assert to_plain(node)["state"] == "DEGRADED"
            assert re.search(rf"{cluster.uuids[0]} has \S+ in use", node.message)
            assert not cluster.status(job)["attempts"]
        finally:
            foreign.kill()
    machine.pretend(0, 0)

    def has_started():
        # The driver may take a moment to free a dead process's memory.
        cluster.run("undrain", node.name)
        return cluster.status(job)["attempts"]

    until(has_started)
    assert cudas_devices(cluster, job) == [cluster.uuids[0][4:]]


@pytest.mark.parametrize("host_id", ["", "NCCL_HOSTID=worker-$NODE_RANK"])
def test_nccl_joins_two_workers_on_one_node(scheduler, host_id):
    """Workers get such a host id where YARN's plugin hides their GPUs from each other."""
    cluster = scheduler(2)
    job = submit(cluster, f"{host_id} python device.py add_up", workers=2, launcher="torch")
    cluster.succeeds(job)
    assert said(cluster, job, "sum") == ["2.0", "2.0"]


def test_nccls_watchdog_counts_as_a_stall_of_the_rank_that_hangs(scheduler):
    cluster = scheduler(2)
    # PyTorch would wait a minute for its own dumps before it aborts.
    env = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000"}
    job = submit(cluster, "python device.py add_up 1", 2, env, launcher="torch")
    stalled, _ = cluster.succeeds(job)["attempts"]
    assert (stalled["end_reason"], stalled["failure"]["rank"]) == ("STALLED", 1)
    assert stalled["failure"]["last_lines"][-1].endswith("time.sleep(600)")
