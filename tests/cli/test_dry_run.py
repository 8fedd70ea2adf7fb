"""A dry run prints the spec whatever state the scheduler is in."""

import json
import socket

from yarn_gpu.protocol.rpc.endpoint import Endpoint, write_endpoint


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
    assert (result.returncode, result.stderr.splitlines()[-1]) == (0, "  nothing")
    assert [path.name for path in (home / "personal").iterdir()] == ["client.yaml"]


def test_it_shows_what_is_shipped_and_what_is_left_out(cli, tmp_path):
    (folder := tmp_path / "project").mkdir()
    (file := folder / "job.yaml").write_text("command: env\ninclude: [b.bin]\n")
    for name, text in ((".gitignore", "*.bin"), ("a.bin", ""), ("b.bin", "12345")):
        (folder / name).write_text(text)
    (folder / "data").symlink_to("/shared/data")
    cause = f"is ignored by {folder}/.gitignore:1"

    links, shipped, *rest = cli("submit", file, "--dry-run").stderr.splitlines()
    assert links.endswith("nodes have there: data -> /shared/data")
    assert shipped.startswith("Shipped (4 files, 40")
    names = ["  .gitignore", "  b.bin", "  data -> /shared/data", "  job.yaml"]
    assert rest == [*names, "Left out:", f"  a.bin {cause}"]

    printed = cli("submit", file, "--dry-run", "--json").stdout
    assert json.loads(printed)["snapshot"] == {
        "size_bytes": 40,
        "shipped": [".gitignore", "b.bin", "data", "job.yaml"],
        "left_out": {"a.bin": cause},
        "outside_links": {"data": "/shared/data"},
    }
    (saved := tmp_path / "saved.json").write_text(printed)
    assert cli("submit", saved, "--dry-run", "--json").stdout == printed
