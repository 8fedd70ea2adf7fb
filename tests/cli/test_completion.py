import os
import re
import shutil
import socket
import subprocess

import click
import pytest
from fake_scheduler import make_job
from harness import BIN, need

from yarn_gpu.cli import completion
from yarn_gpu.cli.main import root
from yarn_gpu.client import transport
from yarn_gpu.protocol.rpc.endpoint import Endpoint, write_endpoint

# What bash does at a Tab, for each line that it is given.
BASH = """
eval "$(yarn-gpu completion bash)"
for line; do
  read -ra COMP_WORDS <<< "$line"
  [[ $line == *" " ]] && COMP_WORDS+=("")
  COMP_CWORD=$((${#COMP_WORDS[@]} - 1)) COMPREPLY=()
  $(complete -p yarn-gpu | sed 's/.*-F //; s/ .*//') yarn-gpu
  echo "${COMPREPLY[*]}"
done
"""


def shell(program, script, *args):
    need(shutil.which(program), program)
    env = {**os.environ, "PATH": f"{BIN}:{os.environ['PATH']}"}
    done = subprocess.run([program, "-c", script, *args], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def offered(*words):
    *args, start = words
    completer = click.shell_completion.BashComplete(root, {}, "yarn-gpu", completion.VARIABLE)
    return [item.value for item in completer.get_completions(args, start)]


@pytest.fixture
def jobs(scheduler, monkeypatch):
    monkeypatch.setattr(completion, "_TIMEOUT_S", 60)
    for number, name in enumerate(["resnet", "$(touch x)", "a b", "*", "--local", "resnet"], 1):
        scheduler.put(make_job(f"{number}-abcd", spec={"name": name, "shell": "true"}))


def test_bash_completes_commands_flags_and_jobs(jobs):
    lines = ("yarn-gpu sus", "yarn-gpu submit --dr", "yarn-gpu status res", "yarn-gpu logs 2")
    assert shell("bash", BASH, "bash", *lines) == ["suspend", "--dry-run", "resnet", "2-abcd"]


@pytest.mark.extended
def test_fish_completes_and_zsh_loads_its_script(jobs):
    script = "yarn-gpu completion fish | source; complete -C 'yarn-gpu status res'"
    assert shell("fish", script) == ["resnet\t6-abcd RUNNING"]
    script = 'autoload compinit; compinit -uD; eval "$(yarn-gpu completion zsh)"'
    assert shell("zsh", script + "; echo $_comps[yarn-gpu]") == ["_yarn_gpu_completion"]


def test_names_that_a_shell_would_act_on_are_not_offered(jobs):
    assert offered("cancel", "") == [*(f"{n}-abcd" for n in range(6, 0, -1)), "resnet", "last"]


@pytest.mark.parametrize("command", ["logs", "exec", "stacks", "port-forward", "outputs"])
def test_the_named_jobs_roles_are_offered(jobs, scheduler, command):
    scheduler.put(make_job("7-abcd", groups=[{"role": "chief"}, {"role": "ps"}]))
    assert offered(command, "7", "--role", "") == ["chief", "ps"]
    assert offered(command, "7", "--worker", "1", "--role", "p") == ["ps"]
    assert offered(command, "6", "--role", "") == offered(command, "99", "--role", "") == []


def test_every_place_for_a_job_offers_jobs(jobs):
    context, places = click.Context(root), []
    for name in root.list_commands(context):
        for parameter in root.get_command(context, name).params:
            if re.search(r"\bJOB\b", parameter.metavar or ""):
                words = [item.value for item in parameter.shell_complete(context, "res")]
                places.append((name, words))
    assert len(places) > 8
    assert [name for name, words in places if words != ["resnet"]] == []


def test_no_scheduler_is_started_and_no_error_shown(home, capsys):
    assert offered("status", "") == []
    assert not list(home.iterdir())
    (home / "personal").mkdir()
    write_endpoint(home / "personal/client.yaml", Endpoint(f"unix:{home}/gone", "token"))
    assert offered("status", "--local", "") == []
    assert os.listdir(home / "personal") == ["client.yaml"]
    (home / "client.yaml").write_text("[")
    assert offered("status", "") == []
    assert capsys.readouterr() == ("", "")


def test_a_silent_scheduler_is_not_waited_for(home, monkeypatch):
    monkeypatch.setattr(completion, "_TIMEOUT_S", 0.1)
    monkeypatch.setattr(transport, "_HEALTH_CHECK_TIMEOUT_S", 3600)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        write_endpoint(home / "client.yaml", Endpoint(address, "token"))
        assert offered("status", "") == []
