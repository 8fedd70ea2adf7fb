import json
import os
import re
import subprocess
import sys

import jsonschema
import pytest
import yaml
from harness import ROOT

from yarn_gpu.errors import BadInputError
from yarn_gpu.spec import JobSpec, load_spec
from yarn_gpu.spec.schema import job_schema

VALIDATOR = jsonschema.Draft7Validator(job_schema())


def verdicts(text, folder):
    """Whether the schema, and whether the real reader, accepts it."""
    (file := folder / "job.yaml").write_text(text)
    try:
        read = bool(load_spec(file))
    except BadInputError:
        read = False
    return VALIDATOR.is_valid(yaml.safe_load(text)), read


def test_init_writes_a_job_whose_comments_are_valid_keys(cli, tmp_path):
    folder = tmp_path / "new folder" / "mine"
    done = cli("init", folder, "--json")
    assert json.loads(done.stdout)["files"] == [f"{folder}/job.yaml", f"{folder}/job.schema.json"]
    text = (folder / "job.yaml").read_text()
    schema = re.match(r"# yaml-language-server: \$schema=(.*)", text)[1]
    assert (folder / schema).read_text() == cli("schema").stdout
    assert verdicts(text, folder) == (True, True)
    assert verdicts(re.sub(r"(?m)^# ( *[a-zA-Z_]+:)", r"\1", text), folder) == (True, True)
    assert load_spec(folder / "job.yaml").resources.gpus == 4


@pytest.mark.parametrize("name", ["job.yaml", "train.py"])
def test_init_replaces_nothing(cli, tmp_path, name):
    (tmp_path / name).write_text("mine")
    done = cli("init", "--example", tmp_path)
    assert (done.returncode, name in done.stderr) == (2, True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    (tmp_path / name).unlink()
    (tmp_path / name).symlink_to(tmp_path / "elsewhere")
    assert cli("init", "--example", tmp_path).returncode == 2
    assert os.listdir(tmp_path) == [name]


def test_the_example_learns_with_the_standard_library_and_resumes_exactly(cli, tmp_path):
    def train(*args, **env):
        command = [sys.executable, "-S", "train.py", *args]
        env["PYTHONPATH"] = str(ROOT)
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True).splitlines()

    (tmp_path / "job.schema.json").write_text("mine")
    assert cli("init", "--example", tmp_path).returncode == 0
    assert (tmp_path / "job.schema.json").read_text() == "mine"
    whole = train()
    assert float(whole[-1].split()[3]) < 0.6 * float(whole[0].split()[3])
    assert whole[-1] in (ROOT / "docs/quick-start.md").read_text()
    train("--steps", "100")
    assert train(YARN_GPU_RESUME_FROM="checkpoints/step-100")[1:] == whole[5:]


def test_the_schema_accepts_every_example_and_a_resolved_spec():
    jsonschema.Draft7Validator.check_schema(job_schema())
    files = [*ROOT.glob("examples/*/*.yaml"), *ROOT.glob("yarn_gpu/cli/starters/*/job.yaml")]
    files = [file for file in files if not file.name.startswith("buf.")]
    assert len(files) >= 5
    for file in files:
        VALIDATOR.validate(yaml.safe_load(file.read_text()))
        VALIDATOR.validate(load_spec(file).to_dict())


@pytest.mark.parametrize(
    ("keys", "good"),
    [
        ("params: {a: 1e-3, b: no, c: null, d: 3.10}", True),
        ("env:\ncheckpoint:", True),
        ("workers: '2'\ntime_limit: null", True),
        ("resources: {memory: 32 gb, min_gpu_memory: 1.5G}", True),
        ("time_limit: 1-12:00:00\nstall_timeout: 1h 30m", True),
        ("time_limit: '02:00:00'", True),
        ("after: {succeeded: 12, ended: [a, b]}", True),
        ("env: {A: '${params.a}${params.b}'}\nsweep: {grid: {a: [1, 2]}, list: [{b: 1}]}", True),
        ("wokers: 2", False),
        ("workers: two", False),
        ("workers: 2.5", False),
        ("launcher: slurm", False),
        ("resources: {gpu: 1}", False),
        ("resources: {memory: 32}", False),
        ("resources: {memory: 32 cats}", False),
        ("resources: 4", False),
        ("time_limit: '90'", False),
        ("time_limit: '30:00'", False),
        ("secrets: KEY", False),
        ("env: {A: [1]}", False),
        ("name:", False),
        ("checkpoint: {best: {metric: loss}}", False),
        ("sweep: {grid: {a: 1}}", False),
    ],
)
def test_the_schema_and_the_reader_agree(tmp_path, keys, good):
    assert verdicts(f"command: train\n{keys}\n", tmp_path) == (good, good)


def test_the_schema_has_the_models_keys_and_ranges(tmp_path):
    def keys(schema, parent=""):
        for name, each in schema.get("properties", {}).items():
            yield parent + name, each
            yield from keys(each, f"{parent}{name}.")

    schemas = dict(keys(job_schema()))
    assert all(each["description"] for each in schemas.values())
    ranges = {key: (s["minimum"], s["maximum"]) for key, s in schemas.items() if "minimum" in s}
    assert ranges["workers"] == (1, 4096)
    assert ranges["checkpoint.keep"] == (1, 1000)
    assert list(job_schema()["properties"]) == list(JobSpec(command="a").to_dict())
    assert verdicts("name: a", tmp_path) == (False, False)
    for key, (low, high) in ranges.items():
        for value, good in ((low - 1, False), (low, True), (high, True), (high + 1, False)):
            job = {"command": "a", "resources": {"gpus": 1024}, "sweep": {"grid": {"a": [1]}}}
            job["env"] = {"A": "${params.a}"}
            job["workers"] = 4096 if key == "min_workers" else 1
            section, _, name = key.rpartition(".")
            (job.setdefault(section, {}) if section else job)[name] = value
            assert verdicts(json.dumps(job), tmp_path) == (good, good), (key, value)
