"""When an adapter is installed with no change to the script. A toy stands in for the framework."""

import os
import subprocess
import sys

import pytest
from harness import ROOT

from yarn_gpu.spec import CheckpointPolicy, JobSpec
from yarn_gpu.training._adapter import check_world_size

# Just enough for the adapter to be imported and installed.
TOY = {
    "transformers/__init__.py": "__version__ = '3.0.0'\nclass TrainerCallback: pass",
    "transformers/trainer.py": "class Trainer:\n    def train(self): print('trained')",
}
PROBE = """
import multiprocessing

def probe(who):
    from transformers.trainer import Trainer
    print(who, hasattr(Trainer.train, "__wrapped__"), flush=True)

if __name__ == "__main__":
    probe("script")
    child = multiprocessing.get_context("spawn").Process(target=probe, args=["child"])
    child.start()
    child.join()
"""


def submit_with_toy(cluster, command, program, **keys):
    job_file = cluster.job_file(command, {"train.py": program}, **keys)
    (job_file.parent / "transformers").mkdir()
    for name, text in TOY.items():
        (job_file.parent / name).write_text(text)
    return cluster.run("submit", job_file).stdout.strip()


@pytest.mark.parametrize(
    ("policy", "attaches"),
    [
        ({}, True),
        ({"adapter": "none"}, False),
        ({"signal": "SIGTERM"}, False),
        ({"pattern": "*.ckpt"}, False),
    ],
)
def test_auto_is_for_a_job_that_does_not_say_how_it_saves(policy, attaches):
    spec = JobSpec(command="true", checkpoint=CheckpointPolicy(**policy))
    assert JobSpec.from_proto(spec.to_proto()).checkpoint.attaches_adapter is attaches


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "keys", "installed"),
    [
        ("python train.py", {"checkpoint": {}}, True),
        ("export PYTHONPATH=.; python3 train.py", {"checkpoint": {}}, True),
        ("python train.py", {"checkpoint": {"adapter": "none"}}, False),
        ("python train.py", {}, False),
    ],
)
def test_the_hook_reaches_the_script_and_its_children(cluster, command, keys, installed):
    job = submit_with_toy(cluster, command, PROBE, **keys)
    cluster.succeeds(job)
    assert cluster.lines(job, rank=0) == [f"script {installed}", f"child {installed}"]


@pytest.mark.slow
def test_a_version_that_cannot_be_driven_runs_untouched_and_the_job_says_so(cluster):
    program = "from transformers.trainer import Trainer\nTrainer().train()"
    job = submit_with_toy(cluster, "python train.py", program, checkpoint={})
    (warning,) = cluster.succeeds(job)["attempts"][0]["warnings"]
    assert "cannot drive transformers 3.0.0: its adapter needs 4.52 or later." in warning
    lines = cluster.lines(job, rank=0)
    assert "trained" in lines
    assert any(line.startswith("yarn-gpu cannot drive") for line in lines)
    assert not any(c.HasField("step") for c in cluster.client.list_checkpoints(job).checkpoints)


def test_a_python_that_imports_no_framework_imports_only_the_hook():
    def modules(adapter):
        path = str(ROOT / "yarn_gpu/worker/setup/rank_path")
        env = {**os.environ, "PYTHONPATH": path, "YARN_GPU_ADAPTER": adapter}
        command = [sys.executable, "-c", "import sys; print(*sys.modules)"]
        return set(subprocess.check_output(command, env=env, text=True).split())

    assert modules("auto") - modules("") == {"_yarn_gpu_adapter_hook"}
    assert "_yarn_gpu_import_hook" in modules("")


@pytest.mark.parametrize("folders", [["rank_path"], ["launch_path", "rank_path"]])
def test_the_launch_hooks_load_only_from_the_path_and_then_leave_it(folders):
    paths = [str(ROOT / "yarn_gpu/worker/setup" / name) for name in folders]
    left = f"set(sys.path).intersection({paths})"
    program = f"import sys; print('_yarn_gpu_launch_hooks' in sys.modules, {left})"
    env = {**os.environ, "PYTHONPATH": ":".join(paths)}
    printed = subprocess.check_output([sys.executable, "-c", program], env=env, text=True)
    assert printed == f"{'launch_path' in folders} set()\n"


@pytest.mark.parametrize(
    ("line", "uses"),
    [
        ("pass", False),
        ("from yarn_gpu import training", True),
        ("import yarn_gpu.training", True),
        ("from yarn_gpu.training import attach as join", True),
        ("__import__('yarn_gpu.training').training.attach()", True),
    ],
)
def test_a_script_that_uses_the_library_is_recognised(line, uses):
    program = f"{line}\nfrom yarn_gpu.training._adapter import script_uses_library as f; print(f())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == f"{uses}\n"


@pytest.mark.parametrize(
    ("workers", "per_worker", "accepted", "refused"),
    [(1, 1, [1, 4], []), (2, 1, [2, 8], [1, 3]), (2, 4, [8], [1, 4])],
)
def test_a_world_size_must_span_the_job_but_a_lone_process_may_start_its_own_ranks(
    monkeypatch, workers, per_worker, accepted, refused
):
    monkeypatch.setenv("YARN_GPU_WORKER_SOCKET", "unused")
    monkeypatch.setenv("NNODES", str(workers))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(per_worker))
    for size in accepted:
        check_world_size(size, "")
    for size in refused:
        with pytest.raises(RuntimeError, match=f"world size is {size}, but the job has"):
            check_world_size(size, "")
