import subprocess
import sys

import msgspec
import pytest

from yarn_gpu import BestCheckpoint, CheckpointPolicy, JobSpec, ResourceRequest, Runtime
from yarn_gpu.errors import BadInputError
from yarn_gpu.spec import After, Elastic, Notify, Ranking, Sweep
from yarn_gpu.v1 import spec_pb2

FULL = JobSpec(
    name="résnet 50 👩\u200d💻",
    command=("python", "--lr=${params.lr}", "$HOME", ""),
    launcher="torch",
    workers=2,
    resources=ResourceRequest(
        gpus=4, min_gpus=0, cpus=8, memory_mib=1537, gpu_model="A100 PCIe", min_gpu_memory_mib=40960
    ),
    min_workers=1,
    elastic=Elastic(grow_after_s=90),
    node_label="fast",
    avoid_nodes=("n1.lan:8041",),
    ranks_per_worker=3,
    params={"lr": "a 'b' \\1 ${params.lr}"},
    templates=("conf/a.txt",),
    env={"A": "${params.lr}"},
    secrets=("KEY",),
    workdir="/no/such/folder",
    time_limit_s=5400.1234,
    retries=2,
    priority=-(2**31),
    queue="team.a",
    time_slice_s=60.5,
    stall_timeout_s=600,
    file_systems=("hdfs://archive:8020",),
    runtime=Runtime(
        requirements="/r.txt",
        python="3.10",
        image="registry:5000/team/cuda:12.4",
        files={"a b": "hdfs:///a"},
        archives={"data": "/data.zip"},
        environment_id="0" * 64,
    ),
    checkpoint=CheckpointPolicy(
        every="5 steps",
        keep=2,
        grace_s=90,
        best=BestCheckpoint(metric="val/loss", direction="max"),
        dir="hdfs:///a b",
        signal="SIGUSR1",
        pattern="*.pt",
        restore="own",
    ),
    sweep=Sweep(
        grid={"seed": ("1", "2"), "lr": ("0.10", "")},
        list=({"depth": "18"}, {"depth": "50"}),
        max_running=2,
        best=Ranking(metric="val/loss", direction="min"),
    ),
    metrics=(r"loss (?P<loss>\S+)",),
    output_dir="results",
    include=("data/train.bin", "*.so"),
    scratch=("data/", "!data/keep"),
    after=After(succeeded="prepare", failed=("1", "2"), ended=("last",)),
    notify=Notify(on="FAILED", email="me@example.com", webhook="https://example.com/a?b=c"),
)


@pytest.mark.parametrize("spec", [FULL, JobSpec(command="true")])
def test_a_spec_survives_the_wire(spec):
    message = spec_pb2.JobSpec.FromString(spec.to_proto().SerializeToString())
    assert JobSpec.from_proto(message) == spec


def test_the_full_spec_sets_every_field_of_both_forms():
    """`roles` does not go with `min_workers`, so test_roles.py has a spec of its own for it."""
    plain = JobSpec(command="true")
    assert [key for key, value in FULL.to_dict().items() if value == plain.to_dict()[key]] == [
        "roles"
    ]
    sent = {field.name for field, _ in FULL.to_proto().ListFields()}
    assert set(spec_pb2.JobSpec.DESCRIPTOR.fields_by_name) - sent == {"shell", "roles"}


def test_unset_fields_of_a_message_take_the_defaults():
    assert JobSpec.from_proto(spec_pb2.JobSpec(shell="true")) == JobSpec(command="true")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"shell": None}, "command: is empty"),
        ({"shell": None, "argv": {}}, "command: is empty"),
        ({"launcher": 99}, "launcher: number 99 is unknown"),
        ({"workers": 0}, "workers: must be from 1 to 4096, not 0"),
        ({"resources": {"memory_mib": 2**64 - 1}}, "resources.memory: must be from 1MiB"),
        ({"time_limit": {}}, "time_limit: must be from 1s to 3650d, not 0s"),
        ({"time_limit": {"seconds": -(2**63)}}, "time_limit: must be from 1s"),
        ({"templates": ["../a"]}, r"templates\[0\]: '../a' must be a file's path inside workdir"),
    ],
)
def test_a_message_is_validated(fields, message):
    with pytest.raises(BadInputError, match=f"^{message}"):
        JobSpec.from_proto(spec_pb2.JobSpec(**{"shell": "true", **fields}))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"command": " \n"}, "command: is empty"),
        ({"command": ("a", "b\0")}, "command[1]: has a NUL character"),
        ({"command": "\udc80"}, "command: is not valid UTF-8"),
        ({"workers": "2"}, "workers: Expected `int`, got `str`"),
        ({"workers": True}, "workers: Expected `int`, got `bool`"),
        ({"launcher": "jax"}, "launcher: Invalid enum value"),
        ({"params": {"lr": [0.1]}}, "params: Expected `str`, got `array`"),
        ({"params": {"a b": ""}}, "params.a b: not a param's name"),
        ({"workers": 4096, "ranks_per_worker": 17}, "workers: the job has 69632 ranks"),
        ({"elastic": {}, "checkpoint": {}}, "elastic: add min_workers"),
        ({"elastic": {}, "min_workers": 1}, "elastic: each change of size would start from"),
        ({"min_workers": 2}, "min_workers: 2 is more than workers, 1"),
        ({"node_label": "a||b"}, "node_label: 'a||b' is not a YARN node label"),
        ({"avoid_nodes": ["n1,n2"]}, "avoid_nodes[0]: 'n1,n2' is not one node's name"),
        ({"priority": 2**31}, "priority: must be from -2147483648 to 2147483647"),
        ({"time_limit_s": float("nan")}, "time_limit: must be from 1s to 3650d"),
        ({"name": "a\x1b[2J"}, "name: 'a\\x1b[2J' has a control character"),
        ({"name": "a" * 129}, "name: must have from 1 to 128 characters"),
        ({"queue": "../a"}, "queue: '../a' is not a queue's name"),
        ({"env": {"A=B": ""}}, "env.A=B: not a variable's name"),
        (
            {"env": {"CUDA_VISIBLE_DEVICES": "0"}},
            "env.CUDA_VISIBLE_DEVICES: CUDA_VISIBLE_DEVICES is",
        ),
        ({"env": {"A": "${params.b}"}}, "env.A: ${params.b} is not defined; add it under 'params'"),
        ({"secrets": ["YARN_GPU_JOB_ID"]}, "secrets[0]: YARN_GPU_JOB_ID is reserved"),
        ({"secrets": ["A"], "env": {"A": ""}}, "secrets[0]: A is also under 'env'"),
        ({"secrets": ["A", "A"]}, "secrets[1]: A is listed twice"),
        ({"templates": ["/a"]}, "templates[0]: '/a' must be a file's path inside workdir"),
        ({"templates": ["a/../b"]}, "templates[0]: 'a/../b' must be a file's path inside workdir"),
        ({"templates": ["a", "./a"]}, "templates[1]: './a' is listed twice"),
        ({"command": ["a"] * 1001}, "command: has 1001 entries, and the limit is 1000"),
        ({"env": dict.fromkeys("ABC", "x" * 100_000)}, "env.C: the spec is over the limit of 256"),
        (
            {"params": {"a": "x" * 100_000}, "env": {"A": "${params.a}" * 5000}},
            "env.A: it is over the limit of 120 KiB",
        ),
    ],
)
def test_the_constructor_validates(fields, message):
    with pytest.raises(BadInputError) as error:
        JobSpec(**{"command": "true", **fields})
    assert str(error.value).startswith(message)


def test_min_gpus_is_at_most_gpus():
    with pytest.raises(BadInputError, match="min_gpus: 3 is more than gpus, 2"):
        ResourceRequest(gpus=2, min_gpus=3)


@pytest.mark.parametrize("secret", ["KEY=hunter2", "sk-hunter2"])
def test_a_value_listed_as_a_secret_is_not_echoed(secret):
    with pytest.raises(BadInputError, match=r"secrets\[0\]") as error:
        JobSpec(command="true", secrets=[secret])
    assert "hunter2" not in str(error.value)


def test_a_spec_keeps_its_own_copies():
    command, env = ["a"], {"A": "b"}
    spec = JobSpec(command=command, env=env)
    command.append("c")
    env["RANK"] = "0"
    assert (spec.command, spec.env) == (("a",), {"A": "b"})


def test_a_list_command_is_filled_in_once_and_has_no_shell():
    assert FULL.argv() == ["python", "--lr=a 'b' \\1 ${params.lr}", "$HOME", ""]
    assert FULL.argv_env() == {}


def test_filling_in_an_undefined_param_fails():
    with pytest.raises(BadInputError, match=r"did you mean \$\{params.lr\}"):
        FULL.fill("${params.LR}")


@pytest.mark.parametrize(
    ("launcher", "asked", "granted_gpus", "ranks"),
    [("mpi", None, 2, 2), ("torch", None, 0, 1), ("none", None, 4, 1), ("mpi", 3, 0, 3)],
)
def test_ranks_follow_the_gpus_granted(launcher, asked, granted_gpus, ranks):
    spec = msgspec.structs.replace(FULL, launcher=launcher, ranks_per_worker=asked)
    assert spec.ranks_for(granted_gpus) == ranks


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import yarn_gpu", {"msgspec", "google", "yaml"}),
        (
            "from yarn_gpu import JobSpec; import yarn_gpu.bundles.snapshot\n"
            "JobSpec.from_proto(JobSpec(command='a').to_proto()).argv()",
            {"yaml", "pathspec", "grpc"},
        ),
    ],
)
def test_little_is_imported(code, unwanted):
    script = f"{code}\nimport sys; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert unwanted & set(modules) == set()


def test_numbers_from_python_become_the_text_that_a_job_file_would_have():
    spec = JobSpec(
        command="train ${params.lr} ${params.seed} ${params.depth}",
        params={"lr": 1e-3, "steps": 100, "amp": True},
        env={"OMP_NUM_THREADS": 4},
        sweep=Sweep(grid={"seed": [1, 2]}, list=[{"depth": 18}]),
        after=After(succeeded=42),
    )
    assert spec.params == {"lr": "0.001", "steps": "100", "amp": "true"}
    assert (spec.env, spec.after.succeeded) == ({"OMP_NUM_THREADS": "4"}, ("42",))
    assert next(spec.sweep.points()) == {"depth": "18", "seed": "1"}
