"""Unfit GPUs, and readings of busy ones, through a real scheduler and NVML's real binding."""

import json

import pytest
from harness import BIN, GATED, LocalCluster, need, until
from nvml_stub import BLOCK, FORBIDDEN, LOST, NOT_SUPPORTED, Driver

from yarn_gpu.protocol.plain import to_plain

pytestmark = pytest.mark.slow

# Python runs this as a worker starts. Blocked calls are given up sooner, to keep the tests short.
IMPATIENT = """
import os, sys
is_worker = "yarn_gpu.worker" in sys.orig_argv
if is_worker and os.path.exists(os.environ["NVML_STUB"] + "/all.impatient"):
    import yarn_gpu.gpu.discovery
    yarn_gpu.gpu.discovery.LIST_TIMEOUT_S = yarn_gpu.gpu.discovery.DETAILS_TIMEOUT_S = 1
"""
SHOW = 'echo "$CUDA_VISIBLE_DEVICES"'


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return Driver(tmp_path_factory.mktemp("nvml"))


@pytest.fixture(scope="module")
def _machine(driver, tmp_path_factory):
    driver.reset(4)
    folder = tmp_path_factory.mktemp("machine")
    (folder / "sitecustomize.py").write_text(IMPATIENT)
    env = {**driver.env, "PYTHONPATH": str(folder)}
    with LocalCluster(folder / "home", env=env, local=None, simulated_gpus=False) as cluster:
        yield cluster


@pytest.fixture
def machine(_machine, driver):
    """One node with four GPUs."""
    yield _machine
    _machine.cancel_all()
    driver.reset(4)
    _machine.run("undrain", node(_machine)["name"])


def node(machine):
    return to_plain(next(iter(machine.client.list_nodes())))


def submit(machine, command, gpus, **keys):
    return machine.submit(command, resources={"gpus": gpus, "memory": "64MiB"}, **keys)


def test_unfit_gpus_are_passed_over_and_used_again_once_fixed(machine, driver):
    """It comes first: memory on a GPU that one of our jobs has just left counts as that job's."""
    driver.set(1, memory="81920 12288 500")
    driver.set(2, ecc="0 0 3 3")
    driver.set(3, ecc="500 9000 0 4")
    job = submit(machine, SHOW, 2)
    machine.succeeds(job)
    assert machine.lines(job) == ["GPU-3,GPU-4"]
    nodes = machine.run("nodes").stdout
    assert "DEGRADED" in nodes
    assert "GPU-1 has 12GiB in use; GPU-2 has 3 uncorrectable memory errors" in nodes

    job = submit(machine, SHOW, 4)
    assert machine.status(job)["state"] == "PENDING"
    driver.reset(4)
    machine.run("undrain", node(machine)["name"])
    assert len(machine.succeeds(job)["allocations"]) == 1
    assert machine.lines(job) == ["GPU-1,GPU-2,GPU-3,GPU-4"]


@pytest.mark.parametrize(
    ("device", "answers", "cause"),
    [
        (4, {"handle": "error 15"}, "needs 4 GPUs, but NVML shows 3 there"),
        (2, {"rows": "0 9 0 1"}, "GPU-2 has bad memory that it could not remap"),
        ("all", {"init": BLOCK, "impatient": 1}, "NVML did not answer within 1s"),
    ],
)
def test_no_rank_starts_without_its_gpus_and_no_retry_is_spent(
    machine, driver, tmp_path, device, answers, cause
):
    driver.set(device, **answers)
    job = submit(machine, f"touch {tmp_path}/ran", 4)
    status = machine.until(job, lambda s: s["allocations"] and s["allocations"][0]["end_reason"])
    allocation = status["allocations"][0]
    assert (allocation["end_reason"], status["attempts"]) == ("START_FAILED", [])
    assert cause in allocation["message"]
    assert "nvidia-smi" in allocation["message"]
    assert status["state"] != "FAILED"
    assert not (tmp_path / "ran").exists()


def test_a_fast_restart_ignores_its_own_memory_but_leaves_a_gpu_that_broke(machine, driver, gate):
    command = f'{GATED}; [ "$YARN_GPU_ATTEMPT" = 2 ] && sleep 600'
    job = submit(machine, command, 3, env={"GATE": str(gate)}, retries=1)
    assert machine.until_printed(job, "up") == ["up GPU-1,GPU-2,GPU-3"]
    for device in (1, 2, 3):
        driver.set(device, memory="81920 70000 500")
    driver.set(2, ecc="0 0 1 1")
    gate.touch()
    assert machine.until_printed(job, "up", 2)[1] == "up GPU-1,GPU-3,GPU-4"
    assert len(machine.status(job)["allocations"]) == 1
    assert "in use" not in node(machine)["message"]


@pytest.mark.parametrize(
    ("answers", "ends"), [({"ecc": LOST}, ["NODE_LOST", "COMPLETED"]), ({}, ["RANK_FAILED"])]
)
def test_a_cuda_error_is_the_nodes_fault_if_nvml_then_finds_the_gpu_broken(
    machine, driver, gate, answers, ends
):
    error = "RuntimeError: CUDA error: unspecified launch failure"
    command = f'{GATED}; [ "$YARN_GPU_ATTEMPT" = 2 ] || {{ echo "{error}"; exit 1; }}'
    job = submit(machine, command, 1, env={"GATE": str(gate)})
    assert machine.until_printed(job, "up") == ["up GPU-1"]
    driver.set(1, **answers)
    gate.touch()
    machine.client.wait(job, timeout_s=180)
    attempts = machine.status(job)["attempts"]
    assert [attempt["end_reason"] for attempt in attempts] == ends
    assert ("GPU-1 has fallen off the bus" in attempts[0]["message"]) == bool(answers)


# It prints what CUDA would read.
PRINT_DEVICES = "import os; os.system('echo rank $LOCAL_RANK has $CUDA_VISIBLE_DEVICES')"
BOTH = ["rank 0 has GPU-3,GPU-4", "rank 1 has GPU-3,GPU-4"]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("CUDA_VISIBLE_DEVICES=0 python train.py", ["rank 0 has GPU-3"]),
        *(
            pytest.param(*case, marks=pytest.mark.extended)
            for case in [
                ("accelerate launch --config_file config.yaml train.py", BOTH),
                ("deepspeed train.py", BOTH),
                ("PYTHONPATH=. deepspeed --num_gpus 2 train.py", BOTH),
                ("deepspeed --exclude localhost:0 train.py", ["rank 0 has GPU-4"]),
                (
                    "deepspeed --num_gpus 1 --no_python --no_local_rank sh rank.sh",
                    ["rank 0 has GPU-3"],
                ),
                ("python -m deepspeed.launcher.runner train.py", BOTH),
            ]
        ),
    ],
)
def test_a_launcher_that_counts_gpus_from_0_stays_off_another_jobs(
    machine, driver, gate, line, said
):
    driver.set("all", init_for_torch=0)
    for program in ("accelerate", "deepspeed"):
        need(program not in line or (BIN / program).exists(), program)
    other = submit(machine, GATED, 2, env={"GATE": str(gate)})
    assert machine.until_printed(other, "up") == ["up GPU-1,GPU-2"]
    files = {
        "train.py": PRINT_DEVICES,
        "rank.sh": "echo rank $LOCAL_RANK has $CUDA_VISIBLE_DEVICES",
        "config.yaml": "{distributed_type: MULTI_GPU, gpu_ids: '0,1,2,3', num_processes: 4}",
    }
    resources = {"gpus": 2, "memory": "2GiB"}
    job = machine.submit(line, files, resources=resources, env={"DS_ACCELERATOR": "cuda"})
    machine.succeeds(job)
    assert sorted(line for line in machine.lines(job) if line.startswith("rank ")) == said


def test_readings_belong_to_the_uuid_that_was_assigned(machine, driver, gate):
    """CUDA calls the job's one GPU device 0, and NVML's device 0 is another, of another model."""
    driver.set(1, name="H200", busy=11, memory="143360 111 500", mode=2)
    driver.set(2, busy=22, memory="81920 222 500")
    job = submit(machine, GATED, 1, env={"GATE": str(gate)})
    assert machine.until_printed(job, "up") == ["up GPU-2"]
    wanted = [{"uuid": "GPU-2", "busy_percent": 22, "used_memory_mib": 222, "idle_for": None}]
    machine.until(job, lambda status: status["gpu_use"] == wanted)
    status = json.loads(machine.run("status", job, "--json").stdout)
    (gpu,) = status["attempts"][0]["workers"][0]["gpus"]
    assert (gpu["uuid"], gpu["model"], status["gpu_use"]) == ("GPU-2", "H100", wanted)
    shown = machine.run("status", job).stdout
    assert "22% busy, at most 222MiB in use" in shown
    assert "22%   0.2 of 80.0 GiB" in shown


def test_queries_that_fail_or_block_stop_neither_training_nor_heartbeats_nor_exit(
    machine, driver, gate
):
    driver.set("all", shutdown=BLOCK, impatient=1)
    driver.set(1, busy=FORBIDDEN, memory=NOT_SUPPORTED, ecc=FORBIDDEN)
    driver.set(2, busy=BLOCK, memory=BLOCK, name=BLOCK, ecc=BLOCK, nvlink=BLOCK)
    driver.set(3, by_uuid=BLOCK)
    driver.set(4, busy=BLOCK, memory="81920 444 500")
    train = """
        import itertools, os, time
        from yarn_gpu import training
        run = training.attach()
        for step in itertools.takewhile(lambda _: not os.path.exists(os.environ["GATE"]),
                                        itertools.count(1)):
            run.step_done(step)
            time.sleep(0.02)
    """
    job = submit(machine, "python train.py", 4, files={"train.py": train}, env={"GATE": str(gate)})
    status = machine.until(job, lambda s: any(use["used_memory_mib"] for use in s["gpu_use"]))
    assert [list(use.values())[:3] for use in status["gpu_use"]] == [
        ["GPU-1", None, None],
        ["GPU-2", None, None],
        ["GPU-3", None, None],
        ["GPU-4", None, 444],
    ]
    assert "load unavailable for 4 GPUs" in machine.run("status", job).stdout
    # Only a heartbeat carries a step.
    step = (machine.status(job)["progress"] or {"step": 0})["step"]
    machine.until(job, lambda status: status["progress"] and status["progress"]["step"] > step)
    gate.touch()
    assert len(machine.succeeds(job)["attempts"]) == 1
    until(lambda: not machine.containers("yarn_gpu.worker"), 20)


def test_a_card_in_mig_mode_runs_a_job_on_each_instance_and_none_across_them(tmp_path, gate):
    driver = Driver(tmp_path / "nvml")
    driver.plug_in(["3g.20gb", "1g.5gb"])
    config = {"env": driver.env, "local": None, "simulated_gpus": False}
    with LocalCluster(tmp_path / "home", **config) as machine:
        small = {"gpus": 1, "cpus": 1, "memory": "64MiB"}
        jobs = [machine.gated(gate, resources=small) for _ in range(2)]
        said = [machine.until_printed(job, "up")[0] for job in jobs]
        assert sorted(said) == ["up MIG-100", "up MIG-101"]
        gpus = [machine.status(job)["attempts"][0]["workers"][0]["gpus"][0] for job in jobs]
        assert {gpu["uuid"]: gpu["memory_mib"] for gpu in gpus} == {
            "MIG-100": 20096,
            "MIG-101": 4864,
        }
        refusal = machine.run("submit", machine.job_file(SHOW, workers=2, resources=small), code=1)
        assert "CUDA and NCCL cannot join instances" in refusal.stderr
        large = machine.submit(SHOW, resources=small | {"min_gpu_memory": "20GiB"})
        assert "MIG mode left it" in machine.status(large)["message"]
        gate.touch()
        machine.succeeds(large)
        assert machine.lines(large) == ["MIG-100"]
