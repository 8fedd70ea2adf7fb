"""Which commands are refused because their ranks would not form one gang."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from yarn_gpu import JobSpec, ResourceRequest
from yarn_gpu.errors import BadInputError
from yarn_gpu.spec import Sweep, load_spec
from yarn_gpu.spec.command.checks import check_command

ALONE = "torchrun --standalone train.py"


def spec(command, gpus=2, **keys):
    keys = {"workers": 2, "params": {"run": "torchrun", "n": "1", "text": f"a; {ALONE}"}, **keys}
    return JobSpec(command=command, resources=ResourceRequest(gpus=gpus), **keys)


def refusal(job, workdir=None):
    with pytest.raises(BadInputError, match=r"^command: ") as raised:
        check_command(job, workdir)
    return str(raised.value)


@pytest.mark.parametrize(
    "command",
    [
        ALONE,
        ALONE.split(),
        ["/opt/env/bin/${params.run}", "--standalone", "train.py"],
        ["env", "A=1", "uv", "run", *ALONE.split()],
        ["bash", "-euo", "pipefail", "-c", f"cd x; {ALONE}"],
        "torchrun --nproc_per_node 2 -m --standalone train",
        "${params.run} --standalone train.py",
        "'torchrun' \\\n  --nproc-per-node=$(nvidia-smi -L | wc -l) \\\n  --standalone train.py",
        f"cd x && {ALONE} 2>&1 | tee log",
        f"cd x || exit 1\n{ALONE} > log.$RANK",
        f"cd x || {{ echo no; exit 1; }}; ({ALONE})",
        f"A='b c' env -u B C=1 nohup timeout -k 5 1h {ALONE}",
        f"exec /usr/bin/time -v .venv/bin/{ALONE}",
        f"uv run --frozen --with numpy {ALONE}",
        f"conda run -n x --no-capture-output {ALONE}",
        f"source env/bin/activate && $HOME/bin/{ALONE}",
        f"echo rank $RANK; {ALONE}  # it's fine",
        f"if [ ! -d data ]; then fetch; fi; {ALONE}",
        f"[ -d data ] && echo found; {ALONE}",
        f"for rate in 1 2; do {ALONE} $rate; done",
        f"cat <<END\nit's text\nEND\n{ALONE}",
        f'bash -lc "{ALONE}"',
        'RUN="torchrun --standalone"; $RUN train.py',
        "PET_STANDALONE=1 torchrun train.py",
        "python -m torch.distributed.run --standalone train.py",
        "python3.11 -u -W ignore -m torch.distributed.launch --use_env --standalone train.py",
        "uv run -m torch.distributed.run --standalone train.py",
    ],
)
def test_standalone_is_refused_on_several_workers_and_not_on_one(command):
    assert "Remove `--standalone`" in refusal(spec(command))
    check_command(spec(command, workers=1))


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("torchrun --nnodes=1 train.py", "--nnodes=1"),
        ("torchrun --nnodes 1:1 train.py", "--nnodes=1:1"),
        ("torchrun --nnodes 3 train.py", "--nnodes=3"),
        ("torchrun --nnodes ${params.n} --node_rank $NODE_RANK train.py", "--nnodes=1"),
        ('N=1\ntorchrun --nnodes "$N" train.py', "--nnodes=1"),
        ("export PET_NNODES=1; torchrun train.py", "--nnodes=1"),
        ("torchrun --nnodes 2 --node_rank 0 train.py", "--node-rank=0"),
        ("torchrun --rdzv-backend c10d --rdzv-endpoint localhost:0 train.py", "localhost:0"),
        ("accelerate launch --multi_gpu --num_machines 1 train.py", "--num_machines=1"),
        ("python -m accelerate.commands.launch --num-machines=1 train.py", "--num_machines=1"),
        ("/opt/bin/accelerate launch train.py", "with no path"),
        ("deepspeed --num_gpus 2 train.py", "set `launcher: torch`"),
        ("mpirun -np 4 python train.py", "set `launcher: mpi`"),
    ],
)
def test_a_launcher_that_would_not_span_the_workers_is_refused(command, said):
    assert said in refusal(spec(command))


@pytest.mark.parametrize("shape", [{"workers": 1}, {"gpus": 1}, {}])
@pytest.mark.parametrize(
    ("launcher", "command"),
    [
        ("torch", "torchrun train.py"),
        ("torch", "accelerate launch train.py"),
        ("torch", "deepspeed train.py"),
        ("torch", "mpiexec -n 2 python train.py"),
        ("mpi", "mpirun -np 4 python train.py"),
        ("mpi", "/usr/bin/mpiexec -n 4 ./solver"),
        ("mpi", "horovodrun -np 4 python train.py"),
        ("mpi", "torchrun train.py"),
    ],
)
def test_a_launcher_inside_a_launcher_is_refused_unless_there_is_one_rank(launcher, command, shape):
    assert f"`launcher: {launcher}` already starts" in refusal(
        spec(command, launcher=launcher, **shape)
    )
    check_command(spec(command, launcher=launcher, workers=1, gpus=1))


@pytest.mark.parametrize("launcher", ["none", "torch", "mpi", "tensorflow"])
def test_srun_is_refused_even_for_one_rank(launcher):
    job = spec("cd x; srun -n 1 python train.py $RANK", launcher=launcher, workers=1, gpus=0)
    assert "Remove `srun`" in refusal(job)


@pytest.mark.parametrize("launcher", ["none", "torch", "mpi"])
@pytest.mark.parametrize(
    "command",
    [
        f"echo {ALONE}",
        f'echo \'a; {ALONE}\' "b && srun $(echo "c; srun")" d\\; srun',
        f"python train.py # ; {ALONE}",
        f"cat <<-'END' > notes\n{ALONE}\n\tsrun x\n\tEND",
        "python train.py --launcher torchrun --standalone -m torch.distributed.run",
        "python -c 'import os' -m torch.distributed.run --standalone",
        "python train.py ${params.text} > srun",
        ["python", "train.py", ";", "srun"],
        "pip install deepspeed && uv run --with deepspeed python train.py",
        "TOOLS=(srun mpirun); python srun.py",
        "mpirun --version; accelerate env; which srun; command -v srun; python train.py",
        f"if [ $NNODES = 1 ]; then {ALONE}; else python train.py; fi",
        f"python train.py; [ -e model ] && cd x && {ALONE}",
        f"python train.py; (( NODE_RANK == 0 )) && (cd x; {ALONE})",
        f"python train.py; [ $RANK = 0 ] || exit 0; {ALONE}",
        "command -v srun >/dev/null &&\n  srun python train.py",
        "case $WHERE in\n slurm) srun a;;\n srun) b;;\nesac",
        'srun() { "$@"; }; srun python train.py',
        "on_slurm() {\n  cd x\n  srun a\n}\npython train.py",
        "function on_slurm\n{\n  srun a\n}\npython train.py",
        "torchrun --standalone --nnodes=1 predict.py --shard $NODE_RANK",
        "echo 'never closed; srun a",
    ],
)
def test_a_launchers_name_alone_refuses_nothing(command, launcher):
    check_command(spec(command, launcher=launcher))


@pytest.mark.parametrize(
    ("command", "keys"),
    [
        ("torchrun train.py --standalone --nnodes 1", {}),
        ("torchrun --nnodes 2 --node_rank $NODE_RANK --nproc_per_node 2 train.py", {}),
        ("torchrun --nnodes=1:4 --rdzv_backend c10d --node_rank 0 train.py", {}),
        ("torchrun --nnodes 1 --nnodes $NNODES train.py", {}),
        ("N=1; [ -e big ] && N=2; torchrun --nnodes $N train.py", {}),
        ("torchrun --standalone --nnodes=1 download.py && torchrun train.py", {}),
        ("accelerate launch --config_file a.yaml train.py --num_machines 1", {}),
        ("/opt/bin/accelerate launch --num_machines $NNODES train.py", {}),
        ("deepspeed --no_ssh --node_rank $NODE_RANK --hostfile hosts train.py", {}),
        ("mpirun -np 2 python train.py", {"workers": 1}),
        ("torchrun --nnodes 2 --node_rank $NODE_RANK train.py", {"launcher": "torch", "gpus": 1}),
        ("torchrun --nnodes $WORLD_SIZE --node_rank $RANK train.py", {"launcher": "torch"}),
    ],
)
def test_launchers_that_form_one_gang_are_accepted(command, keys):
    check_command(spec(command, **keys))


@pytest.mark.parametrize("command", ["cd bin && ./run.sh", "bash -e bin/run.sh", ["bin/run.sh"]])
def test_a_shell_script_is_read_where_the_working_folder_is_at_hand(tmp_path, command):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/run.sh").write_text(f'#!/usr/bin/env bash\nset -e\n{ALONE} "$@"\n')
    check_command(spec(command))
    assert "Remove `--standalone`" in refusal(spec(command), tmp_path)


def test_a_job_file_is_refused_with_its_line(tmp_path):
    (tmp_path / "job.yaml").write_text(f"workers: 2\ncommand: {ALONE}\n")
    with pytest.raises(BadInputError, match=r"job.yaml:2: command: `torchrun --standalone`"):
        load_spec(tmp_path / "job.yaml")
    assert load_spec(tmp_path / "job.yaml", ["workers=1"]).command == ALONE


def test_a_stored_spec_with_such_a_command_still_loads():
    assert JobSpec.from_proto(spec(ALONE).to_proto()).command == ALONE


PIECES = [*" \n;&|()<>'\"`\\$={}#", "<<", "if", "for", "function", "bash -c", "env", "uv run", "-m"]


@given(st.lists(st.sampled_from([*PIECES, "python", "A", "torchrun", "cd", "export"])))
def test_no_text_crashes_the_check_or_hides_an_earlier_mistake(pieces):
    assert "Remove `srun`" in refusal(spec("srun a\n" + "".join(pieces)))
    check_command(spec("a " + " ".join(pieces), workers=1))


@pytest.mark.slow
def test_the_scheduler_refuses_a_submit_a_sweep_and_a_resume(cluster):
    sweep = Sweep(grid={"run": ("python", "torchrun")})
    for job in (spec(ALONE), spec("${params.run} --standalone a.py", sweep=sweep)):
        with pytest.raises(BadInputError, match="Remove `--standalone`"):
            cluster.client.submit(replace(job, workdir=str(cluster.job_file("true").parent)))
    job = cluster.submit(f"/nowhere/{ALONE}")
    cluster.until_state(job, "FAILED")
    assert (
        "Remove `--standalone`" in cluster.run("resume", job, "--set", "workers=2", code=2).stderr
    )
    assert cluster.status(job)["state"] == "FAILED"


@pytest.mark.slow
def test_the_client_reads_the_scripts_of_a_python_spec_and_of_updated_code(cluster, tmp_path):
    script = tmp_path / "run.sh"
    job = replace(spec("bash run.sh"), workdir=str(tmp_path))
    script.write_text("true")
    job_id = cluster.client.submit(replace(job, command="bash run.sh; false")).id
    cluster.until_state(job_id, "FAILED")
    script.write_text(ALONE)
    with pytest.raises(BadInputError, match="Remove `--standalone`"):
        cluster.client.submit(job)
    assert "Remove `--standalone`" in cluster.run("resume", job_id, "--update-code", code=2).stderr
