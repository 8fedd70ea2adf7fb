"""A param's value stays text where a second shell reads it, or the job is refused."""

import json
import os
import subprocess

import pytest

from yarn_gpu import JobSpec
from yarn_gpu.errors import BadInputError
from yarn_gpu.spec import load_spec
from yarn_gpu.spec.command.evaluation import check_params
from yarn_gpu.worker.setup.preparation import _fill_template

CODE = "a'\" $(touch ran); touch ran"
# @ stands for the reference.
EVALUATED = [
    "sh -c 'echo @'",
    'bash -lc "echo @"',
    "timeout 5 /bin/bash -euo pipefail -c 'echo \"@\"'",
    "true && uv run sh -ec 'echo '@",
    "ls | xargs -n1 sh -c 'echo @'",
    "echo $(sh -c 'echo @')",
    "echo `sh -c 'echo @'`",
    'sh -c "$(echo echo @)"',
    "flock lock -c 'echo @'",
    "eval echo @",
    "if true; then A=1 eval 'echo @'; fi",
    'v=@; eval "echo $v"',
    'for v in @; do sh -c "echo ${v}"; done',
    'sh -c "echo $FROM_ENV"',
    "sh -c 'eval echo $FROM_ENV'",
    "trap 'echo @' EXIT",
    "ssh node echo @",
    "echo echo @ | cat | sh",
    "{ echo echo @; echo; } | bash -s",
    "bash <<EOF\necho @\nEOF",
    "cat <<'EOF' | sh\necho @\nEOF",
    "bash <<< 'echo @'",
    "source <(echo echo @)",
    "cat > run <<EOF\necho @\nEOF\nsh run",
    "let n=@",
    "[[ @ -eq 1 ]]",
    "python -c \"print('@')\"",
    "python - <<EOF\nprint('@')\nEOF",
    ["sh", "-c", "echo @"],
    ["env", "A=1", "bash", "-c", "echo '@'"],
    ["python3", "-c", "print('@')"],
]
PASSED_ON = [
    "printf %s @",
    "sh -c 'printf %s \"$1\"' sh @",
    "sh -c 'printf %s \"$FROM_ENV\"'",
    'sh -c "printf %s \\"\\$FROM_ENV\\""',
    "sh -c true && printf %s @",
    "eval true; printf %s @ 2>&1 | cat",
    "printf %s @ || sh",
    "printf %.0s%.0s%s eval watch @",
    "printf %s @ | python3 -c 'print(end=input())'",
    "python3 -c 'import sys; print(end=sys.argv[2])' -c @",
    ["sh", "-c", 'printf %s "$1"', "sh", "@"],
    ["sh", "-c", 'printf %s "$FROM_ENV"'],
]


def spec_of(command, value, **keys):
    command = json.loads(json.dumps(command).replace("@", "${params.x}"))
    return JobSpec(command=command, params={"x": value}, env={"FROM_ENV": "${params.x}"}, **keys)


def output_of(spec, folder):
    env = {"PATH": os.environ["PATH"], "FROM_ENV": spec.params["x"], **spec.argv_env()}
    return subprocess.check_output(spec.argv(), env=env, cwd=folder, text=True, timeout=60)


@pytest.mark.parametrize("command", EVALUATED, ids=str)
def test_a_value_that_would_be_run_is_refused_and_a_plain_one_is_not(command):
    check_params(spec_of(command, "runs/3e-4"))
    with pytest.raises(BadInputError, match=r"^command: .* \$\{params.x\} as code.*env"):
        check_params(spec_of(command, CODE))


@pytest.mark.parametrize("command", PASSED_ON, ids=str)
def test_a_value_that_is_only_passed_on_may_be_anything(command, tmp_path):
    check_params(spec := spec_of(command, CODE))
    assert output_of(spec, tmp_path) == CODE


@pytest.mark.parametrize(
    "inner", ["printf %s @", 'printf %s "@"', "printf %s '@'", "eval printf %s '@'"]
)
@pytest.mark.parametrize(
    "value", ["3e-4", "a b", "a;b", "*", "it's", '"', "$HOME", "`b`", "a\\b", "a\nb"]
)
def test_whatever_is_accepted_in_a_script_arrives_whole(tmp_path, inner, value):
    (tmp_path / "run").write_text(inner.replace("@", "${params.x}"))
    for spec in spec_of(["sh", "-c", inner], value), spec_of("sh run", value, templates=("run",)):
        try:
            check_params(spec)
            for name in spec.templates:
                _fill_template(tmp_path, name, spec)
        except BadInputError:
            assert value != "3e-4"
            assert value != "a b" or inner in ("printf %s @", "eval printf %s '@'")
        else:
            assert output_of(spec, tmp_path) == value


@pytest.mark.parametrize(
    ("name", "text", "command", "is_refused"),
    [
        ("run.sh", "echo @", "make", True),
        ("bin/run", "#!/usr/bin/env bash\necho @", "bin/run", True),
        ("settings", "A=@", ". ./settings; train", True),
        ("run.sh", "# For @.\ntrue", "make", True),
        ("config.yaml", "note: @", "train config.yaml", False),
    ],
)
def test_a_job_file_is_checked_with_its_templates_and_its_whole_sweep(
    tmp_path, name, text, command, is_refused
):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(text.replace("@", "${params.x}"))
    job = {"command": command, "templates": [name], "sweep": {"grid": {"x": ["1", "2\ntouch ran"]}}}
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    if is_refused:
        with pytest.raises(BadInputError, match=r"job.yaml:1.*templates\[0\]: .* as code"):
            load_spec(tmp_path / "job.yaml")
    else:
        assert load_spec(tmp_path / "job.yaml").sweep.size == 2


@pytest.mark.slow
def test_the_scheduler_checks_a_resume_too(cluster):
    job = cluster.submit("sh -c 'exit ${params.code}'", params={"code": "1"})
    cluster.until_state(job, "FAILED")
    assert "as code" in cluster.run("resume", job, "--set", "params.code=0; id", code=2).stderr
