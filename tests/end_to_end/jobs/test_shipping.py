"""What runs is what was submitted, from the command line to the rank."""

import os

import environments
import pytest
from repositories import committed, write

from yarn_gpu.client import staging
from yarn_gpu.spec import load_spec

pytestmark = pytest.mark.slow


def test_a_job_gets_what_git_lists_and_is_told_what_it_missed(cluster, tmp_path):
    files = {".gitignore": "*.json\n", "job/config.json": "lr\n", "common/util.txt": "util\n"}
    job = committed(tmp_path, files) / "job"
    write(tmp_path, {".git/info/exclude": ".env\n", "job/.env": "", "job/vocab.json": "words\n"})
    (job / "common").symlink_to("../common")
    (job / "data").symlink_to("/shared/data")
    command = "test ! -e .env && cat config.json common/util.txt vocab.json"

    failed = cluster.run("run", "--", "sh", "-c", command, cwd=job, code=1)
    assert failed.stdout == "lr\nutil\n"
    assert "data -> /shared/data" in failed.stderr
    assert (
        f"vocab.json was left out of the snapshot, since it is ignored by {tmp_path}/.gitignore:1. "
        "If the job needs it, list it under `include`"
    ) in failed.stderr

    done = cluster.run("run", "--include", "vocab.json", "--", "sh", "-c", command, cwd=job)
    assert done.stdout == "lr\nutil\nwords\n"


def test_new_code_brings_a_links_content_and_keeps_what_the_job_wrote_there(cluster, tmp_path):
    job_file = "command: cat common/util.txt; echo ran >> common/notes; cat common/notes; exit 1\n"
    files = {"job/job.yaml": job_file + "checkpoint: {}\n", "common/util.txt": "one\n"}
    folder = committed(tmp_path, files) / "job"
    (folder / "common").symlink_to("../common")
    job = cluster.run("submit", folder / "job.yaml").stdout.strip()
    write(tmp_path, {"common/util.txt": "two\n"})
    cluster.until_state(job, "FAILED")
    assert cluster.lines(job) == ["one", "ran"]
    assert "common/notes" in cluster.run("outputs", job).stdout
    assert not (tmp_path / "common/notes").exists()

    refused = cluster.run("resume", job, "--set", "include=[job.yaml]", code=2)
    assert "no effect without --update-code" in refused.stderr
    cluster.run("resume", job, "--update-code")
    cluster.until_state(job, "FAILED")
    assert cluster.lines(job, attempt=2)[-3:] == ["two", "ran", "ran"]


def test_the_submitters_search_paths_lead_to_the_snapshot(cluster, gate, monkeypatch):
    """On the local backend, where the folder that was submitted is within the job's reach."""
    show = "import a, b, c; print(a.VALUE, b.VALUE, c.VALUE)"
    file = cluster.job_file(f"until [ -e {gate} ]; do sleep 0.1; done; python -c '{show}'; tool")
    folder = file.parent

    def edit(value):
        write(folder, dict.fromkeys(["lib/a.py", "src/b.py", "flat/c.py"], f"VALUE = {value!r}"))
        (write(folder, {"bin/tool": f"#!/bin/sh\necho {value}"}) / "bin/tool").chmod(0o755)

    edit("submitted")
    venv = environments.venv(folder / ".venv")
    finder = f"MAPPING: dict[str, str] = {{'c': '{folder}/flat/c'}}"
    write(environments.site(venv), {"b.pth": f"{folder}/src", "__editable___c_finder.py": finder})
    monkeypatch.setenv("PATH", f"{venv}/bin:{folder}/bin:{cluster.program.parent}:{os.defpath}")
    monkeypatch.setenv("PYTHONPATH", f"{folder}/lib")
    # As the client sends it to a personal scheduler.
    staged = staging.stage(cluster.client, load_spec(file))
    staged["local_env"] = staging._local_env(load_spec(file))
    job = cluster.client.submit_message(**staged).id
    edit("edited")
    gate.touch()
    cluster.succeeds(job)
    assert cluster.lines(job) == ["submitted submitted submitted", "submitted"]
