"""A dry run prints the spec whatever state the scheduler is in."""

import json
import socket

from yarn_gpu.rpc.endpoint import Endpoint, write_endpoint


def test_a_silent_scheduler_does_not_hold_it_up(cli, job_file, home):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        write_endpoint(home / "client.yaml", Endpoint(f"127.0.0.1:{silent.getsockname()[1]}", "t"))
        result = cli("submit", job_file, "--dry-run", "--json")
    assert (result.returncode, json.loads(result.stdout)["name"]) == (0, "digits")
    assert result.stderr.startswith("Cannot say where or when it would start. Cannot reach")


def test_a_personal_scheduler_that_has_exited_is_not_started(cli, job_file, home):
    (home / "personal").mkdir()
    write_endpoint(home / "personal/client.yaml", Endpoint(f"unix:{home}/gone", "t"))
    result = cli("submit", job_file, "--dry-run")
    assert (result.returncode, result.stderr) == (0, "")
    assert [path.name for path in (home / "personal").iterdir()] == ["client.yaml"]
