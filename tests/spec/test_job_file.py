import json
import os
from pathlib import Path

import pytest

from yarn_gpu.errors import BadInputError
from yarn_gpu.spec import JobSpec, ResourceRequest, load_spec

JOB = """\
command: python train.py --lr ${params.lr}
launcher: mpi
workers: 2
resources:
  gpus: 4
  memory: 32 gb
params: {lr: 1e-3, batch_size: 064}
env: {NCCL_DEBUG: no, PYTHON: 3.10}
secrets: [WANDB_API_KEY]
time_limit: 2:00:00
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "resnet/src").mkdir(parents=True)
    return tmp_path.resolve() / "resnet"


@pytest.fixture
def load(folder):
    def load(text, *overrides, name="job.yaml"):
        (folder / name).write_text(text)
        return load_spec(Path("resnet", name), overrides)

    return load


def test_a_job_file(load, folder):
    spec = load(JOB)
    assert spec == JobSpec(
        name="resnet",
        command="python train.py --lr ${params.lr}",
        launcher="mpi",
        workers=2,
        resources=ResourceRequest(gpus=4, memory_mib=32768),
        params={"lr": "1e-3", "batch_size": "064"},
        env={"NCCL_DEBUG": "no", "PYTHON": "3.10"},
        secrets=("WANDB_API_KEY",),
        workdir=str(folder),
        time_limit_s=7200,
    )
    assert load(json.dumps(spec.to_dict()), name="again.json") == spec


def test_the_name_defaults_to_the_file_or_its_folder(load):
    assert load("command: a", name="sweep.v2.yaml").name == "sweep.v2"
    assert load("command: a", name="job.yml").name == "resnet"


def test_workdir_is_relative_to_where_it_was_written(load, folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    assert load("command: a\nworkdir: src").workdir == str(folder / "src")
    assert load("command: a\nworkdir: ~/src").workdir == str(folder / "src")
    assert load("command: a\nworkdir: gone", "workdir=.").workdir == str(folder.parent)


def test_a_piped_job_file_works_in_the_current_folder(folder):
    read_end, write_end = os.pipe()
    os.write(write_end, b"command: a")
    os.close(write_end)
    with open(read_end):
        assert load_spec(f"/dev/fd/{read_end}").workdir == str(folder.parent)


def test_set_overrides_any_key(load):
    spec = load(JOB, "params.lr=3.10", "resources.gpus=1", "time_limit=null", "secrets=[]")
    assert spec.params == {"lr": "3.10", "batch_size": "064"}
    assert spec.resources == ResourceRequest(gpus=1, memory_mib=32768)
    assert (spec.time_limit_s, spec.secrets) == (None, ())
    spec = load(JOB, "node_label=a100", "node_label=null", "name=null", "params.lr=null")
    assert (spec.node_label, spec.name, spec.params["lr"]) == (None, "null", "null")


@pytest.mark.parametrize(
    ("text", "command"),
    [
        ("[python, a b, 1e-3]", ("python", "a b", "1e-3")),
        ('[ "python", "a.py" ]', ("python", "a.py")),
        ("echo 'a: b' # c", "echo 'a: b' # c"),
        ("[ -f a ]", "[ -f a ]"),
        ("[[ -f a ]] && b", "[[ -f a ]] && b"),
    ],
)
def test_set_takes_either_form_of_command(load, text, command):
    assert load("", f"command={text}").command == command


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "1: command: is empty or missing"),
        ("- command: a", "1: expected a mapping"),
        (JOB + "gpus: 1", "11: gpus: unknown key; did you mean 'resources.gpus'?"),
        (JOB + "gpu: 1", "11: gpu: unknown key; did you mean 'resources.gpus'?"),
        (JOB.replace("memory", "mem"), "6: resources.mem: unknown key; did you mean 'resources.me"),
        (JOB.replace("command", "comand"), "1: comand: unknown key; did you mean 'command'?"),
        (JOB.replace("gpus: 4", "gpus: -1"), "5: resources.gpus: must be from 0 to 1024, not -1"),
        (JOB.replace(".lr}", ".rl}"), "1: command: ${params.rl} is not defined; did you mean ${pa"),
        ("command: a\nenv:\n  A: b\n  RANK: 0", "4: env.RANK: RANK is reserved"),
        ("command:\n- a\n- ${params.b}", "3: command[1]: ${params.b} is not defined"),
        ("command: a\nworkdir: gone", "2: workdir: '/"),
        ('command: a\nworkdir: "~\\0"', "2: workdir: "),
        ("command: a\ntemplates:\n- gone", "3: templates[0]: cannot use /"),
    ],
)
def test_an_error_names_file_line_and_key(load, text, message):
    with pytest.raises(BadInputError) as error:
        load(text)
    assert str(error.value).startswith(f"resnet/job.yaml:{message}")


@pytest.mark.parametrize(
    ("override", "meant"),
    [
        ("lr=0.1", "params.lr"),
        ("param.lr=0.1", "params"),
        ("params.LR=0.1", "params.lr"),
        ("params.batch-size=8", "params.batch_size"),
        ("params.batch=8", "params.batch_size"),
    ],
)
def test_a_misspelt_override_is_refused(load, override, meant):
    with pytest.raises(BadInputError, match=f"^--set {override}: .*did you mean '{meant}'"):
        load(JOB, override)


def test_a_new_param_is_welcome_if_used_or_unlike_the_others(load, folder):
    (folder / "solver.txt").write_text("rate: ${params.lr2}")
    spec = load(JOB, "params.lr2=5", "templates=[solver.txt]", "params.seed=7")
    assert (spec.params["lr2"], spec.params["seed"]) == ("5", "7")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"a\nrate: ${params.lrr}", r"solver.txt:2: \$\{params.lrr\} is not defined; did you mean"),
        ("rate".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_templates_are_checked_on_loading(load, folder, content, cause):
    (folder / "solver.txt").write_bytes(content)
    with pytest.raises(BadInputError, match=cause):
        load(JOB + "templates: [solver.txt]")


def test_the_reference_has_every_key_and_a_valid_example(load):
    page = (Path(__file__).parents[2] / "docs/job-file.md").read_text()
    keys = load(page.split("```yaml\n")[1].split("```")[0]).to_dict()
    resources = [f"resources.{key}" for key in keys.pop("resources")]
    assert [key for key in [*keys, *resources] if f"| `{key}` |" not in page] == []


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (
            "checkpoint: {every: 500}",
            "checkpoint.every: 500 has no unit; write '500 steps' or 500m",
        ),
        ("checkpoint: {every: 0 steps}", "checkpoint.every: must be at least"),
        ("checkpoint: {signal: SIGKILL}", "checkpoint.signal: 'SIGKILL' is not one of"),
        ("checkpoint: {best: {metric: loss}}", "checkpoint.best.direction: this key is required"),
        ("checkpoint: {dir: 's3://a'}", "checkpoint.dir: must be an hdfs:// URL"),
        ("checkpoint: {dir: 'hdfs://a:PORT/b'}", "checkpoint.dir: must be an hdfs:// URL"),
        ("checkpoint: {pattern: '**.ckpt'}", "must stand alone between slashes"),
        ("time_slice: 1h", "time_slice: each slice would start from nothing"),
    ],
)
def test_a_wrong_checkpoint_section_is_explained(load, text, said):
    with pytest.raises(BadInputError, match=said):
        load(f"command: x\n{text}")


def test_a_checkpoint_section_with_no_keys_still_counts(load, folder):
    assert load("command: x\ncheckpoint:\n  # every: 5m").checkpoint.every_s == 600
    assert load("command: x\ncheckpoint: null").checkpoint is None
    assert load("command: x\ncheckpoint: {dir: out}").checkpoint.dir == str(folder / "out")


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("body", ["", "srun python train.py", "echo done: yes", "x=[1\n: }"])
def test_a_script_for_sbatch_is_pointed_to_the_slurm_page(tmp_path, body, line_end):
    file = tmp_path / "train.sh"
    file.write_text(f"#!/bin/bash\n#SBATCH --gpus=2\n{body}\n", newline=line_end)
    with pytest.raises(BadInputError, match=r"train.sh: this is a script .* \"Coming from Slurm\""):
        load_spec(file)
    file.write_text("#SBATCH --gpus=2\ncommand: train\nwokers: 2\n", newline=line_end)
    with pytest.raises(BadInputError, match="wokers"):
        load_spec(file)
