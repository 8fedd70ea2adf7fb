"""`--device` and CUDA_VISIBLE_DEVICES."""

import json
import subprocess

import pytest
from core_harness import Rig
from harness import Cluster, until
from nvml_stub import Driver

from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu.gpu.device_lists import named_devices, visible_devices
from yarn_gpu_scheduler.core.model.jobs import State
from yarn_gpu_scheduler.core.model.queries import SizeRequest
from yarn_gpu_scheduler.submit.sizes import within_devices

UUIDS = ("GPU-aa1", "GPU-aa2", "", "GPU-b")


@pytest.mark.parametrize(
    ("text", "indexes"),
    [
        ("3, 0,3", [3, 0]),
        ("GPU-b,GPU-aa2", [3, 1]),
        ("", []),
        ("-1", []),
        ("1,9,0", [1]),
        ("2,0", [0]),
    ],
)
def test_the_variable_is_read_as_cuda_reads_it(text, indexes):
    assert visible_devices(text, UUIDS) == tuple(UUIDS[index] for index in indexes)


@pytest.mark.parametrize("text", ["2", "4", "0,", "GPU-aa", "-1", "0-1", "²", "9" * 5000])
def test_the_flag_names_only_gpus_that_are_there(text):
    with pytest.raises(BadInputError, match="Name some of 0, 1, 3"):
        named_devices(text, UUIDS)


def test_a_job_shrinks_to_its_devices_only_if_it_may():
    assert within_devices([SizeRequest(2, 4, min_gpus=0)], (), ()).asked[0].gpus == 0
    assert within_devices([SizeRequest(4, 1, min_workers=1)], ("a", "b"), ()).asked[0].workers == 2
    with pytest.raises(YarnGpuError, match=r"needs 2 GPUs, but .* left it 1 GPU"):
        within_devices([SizeRequest(2, 1)], ("a",), ())


def test_all_roles_together_keep_to_the_devices():
    roles = [SizeRequest(1, 2, role="fixed"), SizeRequest(2, 3, min_gpus=1, role="flexible")]
    fitted = within_devices(roles, tuple("abcde"), ())
    assert [each.gpus for each in fitted.asked] == [2, 1]
    assert fitted.warnings[0].startswith("Each worker of role flexible gets 1 GPU, not the 3")
    with pytest.raises(YarnGpuError, match=r"needs 8 GPUs, but .* left it 3 GPUs"):
        within_devices(roles, tuple("abc"), ())


def given(job):
    return [gpu.uuid for gpus in job.attempt.gpus for gpu in gpus]


def test_jobs_wait_in_order_for_their_own_devices_while_others_run():
    rig = Rig(nodes=1)
    first, second, third = (rig.submit(1, devices=("n1/0",)) for _ in range(3))
    assert [job.reason for job in (second, third)] == ["DEVICES", "DEVICES"]
    assert rig.why(second).no_estimate
    # It reaches the barrier first, and yet leaves the claimed GPU alone.
    assert given(rig.run(2)) == ["n1/1", "n1/2"]
    assert given(rig.start(first)) == ["n1/0"]
    rig.restart()
    first, second, third, _ = rig.jobs
    rig.end(first)
    assert (given(rig.start(second)), third.state) == (["n1/0"], State.PENDING)
    assert [len(job.allocations) for job in (first, second, third)] == [1, 1, 0]


def test_a_job_that_waits_for_two_devices_is_not_passed_for_ever():
    rig = Rig(nodes=1)
    holder = rig.run(1, devices=("n1/1",))
    both, small = rig.submit(2, devices=("n1/0", "n1/1")), rig.submit(1, devices=("n1/0",))
    assert (given(rig.run(1)), small.state) == (["n1/2"], State.PENDING)
    rig.end(holder)
    assert given(rig.start(both)) == ["n1/0", "n1/1"]


@pytest.mark.slow
def test_each_shell_limits_its_own_jobs_on_a_running_scheduler(tmp_path):
    driver = Driver(tmp_path / "nvml")
    driver.reset(4)
    # Started by hand in its place, since the personal scheduler would drop the stub's variable.
    me = Cluster(tmp_path / "home")
    me.env |= driver.env
    config = {"state_dir": str(me.home / "personal"), "backend": "local"}
    (tmp_path / "scheduler.yaml").write_text(json.dumps(config))
    (folder := tmp_path / "job").mkdir()
    me.home.mkdir()

    def run(*flags, code=0, **env):
        show = ("--memory", "64MiB", "--local", "printenv", "CUDA_VISIBLE_DEVICES")
        done = me.run("run", *flags, *show, cwd=folder, env=env, code=code)
        return done.stderr if code else done.stdout.strip().split(",")

    command = [me.program, "serve", "--config", tmp_path / "scheduler.yaml"]
    with subprocess.Popen(command, env=me.env | {"CUDA_VISIBLE_DEVICES": "1,2,3"}) as scheduler:
        try:
            until((me.home / "personal/client.yaml").exists)
            one, three = run("--gpus", 2, "--device", "1,3", CUDA_VISIBLE_DEVICES="2")
            assert (one[-1], three[-1]) == ("2", "4")
            assert run("--gpus", 1, CUDA_VISIBLE_DEVICES=three) == [three]
            assert "left it 0 GPUs" in run("--gpus", 1, code=1, CUDA_VISIBLE_DEVICES="")
            assert "Name some of 1, 2, 3" in run("--gpus", 1, "--device", 0, code=2)
        finally:
            scheduler.terminate()
