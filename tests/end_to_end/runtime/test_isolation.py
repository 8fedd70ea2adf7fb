"""What a job does to its environment stays in its container."""

import os
import subprocess
import tarfile
from pathlib import Path

import environments
import pytest
from harness import until

from yarn_gpu import JobSpec, Runtime
from yarn_gpu.bundles.environment import copying
from yarn_gpu.storage.store import open_store
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu.worker.setup.job_runtime import activate_runtime


@pytest.mark.slow
def test_no_job_sees_what_another_did_to_the_environment(cluster, venv, tmp_path, gate):
    (tmp_path / "a.txt").write_text("words\n")
    with tarfile.open(tmp_path / "data.tar", "w") as archive:
        archive.add(tmp_path / "a.txt", "a.txt")
    file = environments.meddling_job(cluster, venv, f"{tmp_path}/a.txt", f"{tmp_path}/data.tar")
    wait = f"echo waiting; until [ -e {gate} ]; do sleep 0.1; done"
    reading = environments.READING.strip()
    running = cluster.run("submit", file, "--set", f"command={wait}; {reading}").stdout.strip()
    cluster.until_printed(running, "waiting")

    cluster.succeeds(meddler := cluster.run("submit", file).stdout.strip())
    assert cluster.lines(meddler) == ["edited", "pip", "uv"]
    gate.touch()
    later = cluster.run("submit", file, "--set", f"command={reading}").stdout.strip()
    for job in (running, later):
        cluster.succeeds(job)
        assert cluster.lines(job)[-3:] == ["first", "words", "words"]

    # A job can find the cache, and owns it.
    cached = cluster.status(later)["spec"]["runtime"]["environment_id"]
    (module,) = cluster.state_dir.glob(f"environments/*/{cached}/lib/*/*/greeter/__init__.py")
    module.unlink()
    cluster.succeeds(last := cluster.run("submit", file, "--set", "command=greet").stdout.strip())
    assert cluster.lines(last)[0].startswith("greeted")


@pytest.mark.slow
def test_uv_runs_a_shipped_project_with_no_network(cluster):
    file = environments.uv_job(cluster)
    cluster.succeeds(job := cluster.run("submit", file).stdout.strip())
    assert cluster.lines(job) == ["first first"]
    listing = "command=uv -q pip install greeter && uv -q pip freeze --exclude-editable"
    cluster.succeeds(job := cluster.run("submit", file, "--set", listing).stdout.strip())
    assert cluster.lines(job) == ["greeter==1.0"]


@pytest.mark.parametrize(
    "change",
    ["chmod u+w $large && echo other > $large", "chmod 0 $large", 'rm "$(realpath $large)"'],
)
def test_the_largest_files_are_shared_until_a_job_changes_one(tmp_path, venv, monkeypatch, change):
    monkeypatch.setattr(copying, "LARGE_TOTAL_BYTES", 3 << 20)
    for name, size_mib in (("smaller", 2), ("large", 3)):
        (venv / "share" / name).write_bytes(b"x" * (size_mib << 20))
    with tarfile.open(archive := tmp_path / "environment.tar", "w") as tar:
        tar.add(venv, ".")
    # As YARN localizes it.
    (download := tmp_path / "10_tmp/environment.tar").mkdir(parents=True)
    subprocess.run(["tar", "-xf", archive, "-C", download], check=True)
    cache = download.parent.rename(tmp_path / "10") / download.name

    def start(name):
        (work := tmp_path / name / "work").mkdir(parents=True)
        monkeypatch.chdir(work.parent)
        Path("job-environment").symlink_to(cache)
        spec = JobSpec(command="true", runtime=Runtime(venv=str(venv))).to_proto()
        task = Task(spec=spec, environment_url=str(archive))
        activate_runtime(task, {"PATH": os.defpath}, work, open_store)
        return work.parent / "environment/share"

    first = start("first")
    assert (first / "large").resolve() == cache / "share/large"
    assert not (first / "smaller").is_symlink()
    # File times are coarse, and this start was quicker than any real one.
    until(lambda: archive.touch() or archive.stat().st_ctime > cache.parent.stat().st_ctime)
    subprocess.run(change, shell=True, env={"large": first / "large"}, check=True)
    large = start("second") / "large"
    assert (large.read_bytes() == b"x" * (3 << 20), large.stat().st_mode & 0o400) == (True, 0o400)
