"""Commands that start ranks of their own, rightly or by mistake."""

import importlib.util
import os
from pathlib import Path

import pytest
from harness import need
from trainers import suspend, until_step_is_reported

from yarn_gpu import JobSpec, ResourceRequest
from yarn_gpu.worker.launchers.own_ranks import variables_to_leave_out

PROGRAMS = Path(__file__).with_name("programs")
CPUS = min(2, os.cpu_count())
# A wrapper whose text the check at submit cannot read.
HIDE = {"hide.py": "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])"}
slow, extended = pytest.mark.slow, pytest.mark.extended


def submit(cluster, command, program, module="torch", **keys):
    need(importlib.util.find_spec(module), module)
    text = (PROGRAMS / program).read_text() if program.endswith(".py") else program
    keys = {"resources": {"gpus": 2, "cpus": 2}, **keys}
    return cluster.submit(command, {"train.py": text, **HIDE}, **keys)


def said(cluster, job, start):
    return sorted(line for line in cluster.lines(job) if line.startswith(start))


@slow
@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=extended)])
def test_lightning_starts_its_own_ranks_and_the_script_keeps_local_rank(cluster, workers):
    job = submit(cluster, "python train.py", "lightning_alone.py", "lightning", workers=workers)
    cluster.succeeds(job)
    size = 2 * workers
    assert said(cluster, job, "rank ") == [f"rank {rank} of {size} 1" for rank in range(size)]
    assert said(cluster, job, "first") == ["first 0"]


@slow
@extended
def test_lightning_starts_its_own_ranks_where_the_command_replaces_the_path(cluster):
    job = submit(cluster, "PYTHONPATH=. python train.py", "lightning_alone.py", "lightning")
    cluster.succeeds(job)
    assert said(cluster, job, "rank ") == [f"rank {rank} of 2 {CPUS}" for rank in range(2)]


@pytest.mark.parametrize(
    ("command", "keys", "left_out"),
    [
        ("PYTHONPATH=. python a.py", {}, True),
        ("python -I a.py", {}, True),
        ("bash run.sh", {}, True),
        ("python a.py -I", {"env": {"PYTHONPATH": "src"}}, False),
        ("PYTHONPATH=.:$PYTHONPATH python a.py", {}, False),
        ("PYTHONPATH=. python a.py $LOCAL_RANK", {}, False),
        ("PYTHONPATH=. python a.py", {"ranks_per_worker": 1}, False),
        ("PYTHONPATH=. python a.py", {"workers": 2}, False),
    ],
)
def test_local_rank_goes_only_where_it_cannot_be_hidden(tmp_path, command, keys, left_out):
    (tmp_path / "run.sh").write_text("export PYTHONPATH=$PWD\npython a.py\n")
    spec = JobSpec(command=command, resources=ResourceRequest(gpus=2), **keys)
    assert variables_to_leave_out(spec, spec.workers, tmp_path) == ("LOCAL_RANK",) * left_out


def stops_with_a_shard_of_each(cluster, job, ranks, tmp_path):
    until_step_is_reported(cluster, job)
    status = suspend(cluster, job)
    assert status["attempts"][0]["warnings"] == []
    found = cluster.run("checkpoints", job, "--download", tmp_path).stdout.strip()
    shards = {path.name: path.read_text() for path in (tmp_path / found).glob("shard-*")}
    assert shards == {f"shard-{rank}": str(status["checkpoint"]["step"]) for rank in range(ranks)}
    assert not said(cluster, job, "finished")


@slow
@pytest.mark.parametrize("strategy", ["ddp", pytest.param("ddp_spawn", marks=extended)])
def test_the_library_saves_and_stops_in_lightnings_own_ranks(cluster, strategy, tmp_path):
    command = ["python", "train.py", strategy]
    job = submit(cluster, command, "lightning_library.py", "lightning", checkpoint={})
    stops_with_a_shard_of_each(cluster, job, 2, tmp_path)
    assert said(cluster, job, "rank ") == ["rank 0 is 0 of 2", "rank 1 is 1 of 2"]


@slow
def test_the_library_saves_and_stops_in_ranks_spawned_on_two_workers(cluster, tmp_path):
    job = submit(cluster, "python train.py", "spawning.py", workers=2, checkpoint={})
    stops_with_a_shard_of_each(cluster, job, 4, tmp_path)
    assert said(cluster, job, "rank ") == [f"rank {n} of 4 is child {n % 2}" for n in range(4)]


@slow
def test_the_trainer_forms_no_group_of_one_rank_beside_several_gpus(cluster):
    """With no group, it wraps its model in DataParallel for all the GPUs that it sees."""
    program = """
        import os, transformers
        arguments = transformers.TrainingArguments(use_cpu=True)
        print("mode", arguments.distributed_state.distributed_type.value, os.environ["LOCAL_RANK"])
    """
    job = submit(cluster, "python train.py", program, "transformers")
    cluster.succeeds(job)
    assert said(cluster, job, "mode") == ["mode NO 0"]


@slow
@pytest.mark.parametrize(("env", "threads"), [({}, 1), ({"OMP_NUM_THREADS": str(CPUS)}, CPUS)])
def test_torchrun_divides_the_default_threads_but_not_the_users(cluster, env, threads):
    job = submit(cluster, "torchrun --no-python printenv OMP_NUM_THREADS", "", env=env)
    cluster.succeeds(job)
    assert [line for line in cluster.lines(job) if line.isdecimal()] == [str(threads)] * 2


@slow
@pytest.mark.parametrize(
    ("line", "keys", "fix"),
    [
        ("torchrun --standalone --nnodes=1", {"workers": 2}, "Remove flags such as --standalone"),
        ("torchrun", {"launcher": "torch"}, "run the script without torchrun"),
        ("mpiexec -n 2 python", {"workers": 2}, "run the script directly"),
    ],
)
def test_attach_fails_in_a_separate_copy(cluster, line, keys, fix):
    program = "from yarn_gpu import training; training.attach()"
    job = submit(cluster, f"python hide.py {line} train.py", program, **keys)
    message = cluster.until_state(job, "FAILED")["message"]
    assert "would train separate copies" in message
    assert fix in message


@slow
@pytest.mark.parametrize("flag", ["--standalone", "--nnodes=1"])
def test_torchrun_that_could_only_hang_fails_even_if_the_script_never_attaches(cluster, flag):
    job = submit(cluster, f"python hide.py torchrun {flag} train.py", "", workers=2)
    assert "Remove flags such as --standalone" in cluster.until_state(job, "FAILED")["message"]


@slow
@extended
def test_spawn_divides_the_default_threads_among_its_children_only(cluster):
    program = """
        import os, torch.multiprocessing
        def say(who):
            os.write(1, f"threads {who} {os.environ['OMP_NUM_THREADS']}\\n".encode())
        if __name__ == "__main__":
            torch.multiprocessing.spawn(say, nprocs=2)
            say("parent")
    """
    job = submit(cluster, "python train.py", program)
    cluster.succeeds(job)
    assert said(cluster, job, "threads") == ["threads 0 1", "threads 1 1", f"threads parent {CPUS}"]
