"""Small file systems, in a mount namespace that only the scheduler and its jobs see."""

import contextlib
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import GATED, LocalCluster, need, until
from trainers import counter, steps, until_stepping

pytestmark = pytest.mark.slow

MOUNT = 'for path in "$0" "$1"; do mkdir -p "$path"; mount -t tmpfs -o size=2m small "$path"; done'


@contextlib.contextmanager
def cluster_with_small_disks(home, **config):
    """Its containers share 2 MiB, and so do its job folders."""
    wrapper = ("unshare", "--map-root-user", "--mount", "sh", "-ec", f'{MOUNT}; shift; exec "$@"')
    trial = [*wrapper, home.with_name("a"), home.with_name("b"), "true"]
    works = shutil.which("unshare") and subprocess.run(trial).returncode == 0
    need(works, "unshare and the right to make a mount namespace")
    # Python runs this as a worker starts, which then gives up on its log sooner.
    impatient = "if 'yarn_gpu.worker' in sys.orig_argv: leases.CLEANUP_S = 4"
    (home.parent / "sitecustomize.py").write_text(
        f"import sys\nfrom yarn_gpu.protocol import leases\n{impatient}"
    )
    wrapper += (home / "state/containers", home / "jobs")
    env = {"PYTHONPATH": str(home.parent)}
    with LocalCluster(home, wrapper=wrapper, job_root="jobs", env=env, **config) as cluster:
        yield cluster


def inside(cluster, path):
    return Path(f"/proc/{cluster.scheduler.pid}/root{path}")


def fill_store(cluster):
    filler = inside(cluster, cluster.home / "jobs/filler")
    with contextlib.suppress(OSError), filler.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    return filler


def waits_for_storage(status):
    return re.search(r"waiting for storage: .*(is full|free)", status["message"])


@pytest.fixture(scope="module")
def _cramped(tmp_path_factory):
    with cluster_with_small_disks(tmp_path_factory.mktemp("cramped") / "home") as cluster:
        yield cluster


@pytest.fixture
def cramped(_cramped):
    yield _cramped
    inside(_cramped, _cramped.home / "jobs/filler").unlink(missing_ok=True)
    _cramped.cancel_all()
    until(lambda: not any(inside(_cramped, _cramped.state_dir / "containers").iterdir()))


def test_a_snapshot_that_does_not_fit_on_the_node_spends_no_retry(cramped):
    job = cramped.submit("true", {"data": "x" * 3_000_000})
    status = cramped.until(job, lambda status: status["reason"] == "START_FAILED")
    assert "The disk of its container is full: ask the" in status["allocations"][0]["message"]
    assert "It spends no retry" in status["message"]


def test_a_rank_that_fills_its_disk_is_told_so(cramped):
    job = cramped.submit("head -c 3000000 /dev/zero > big", scratch=["big"])
    status = cramped.until_state(job, "FAILED")
    assert "exited with code 1. A disk is full. Free space where it writes" in status["message"]


def test_jobs_keep_their_work_until_a_full_store_has_room_again(cramped, tmp_path):
    gate = tmp_path / "gate"
    writes = cramped.submit(f"{GATED}; echo weights > model.pt; echo done", env={"GATE": str(gate)})
    saves = counter(cramped, checkpoint={"grace": "3s"})
    cramped.until_printed(writes, "up")
    until_stepping(cramped, saves)
    filler = fill_store(cramped)
    gate.touch()
    assert cramped.until(writes, waits_for_storage)["reason"] == "AWAITING_STORAGE"
    cramped.until(saves, waits_for_storage)
    cramped.client.suspend(saves)
    queued = cramped.submit("true")
    cramped.until(
        queued, lambda status: status["state"] == "PENDING" and "full" in status["message"]
    )
    cramped.until(saves, lambda _: not cramped.ranks(saves))
    # This waits for longer than the grace.
    cramped.run("wait", saves, "--timeout", 5, code=4)
    assert cramped.status(saves)["state"] == "STOPPING"
    filler.unlink()

    [attempt] = cramped.succeeds(writes)["attempts"]
    assert (attempt["warnings"], cramped.lines(writes)[-1]) == ([], "done")
    folder = cramped.run("outputs", writes, "--download", tmp_path).stdout.strip()
    assert Path(folder, "model.pt").read_text() == "weights\n"
    status = cramped.until_state(saves, "SUSPENDED")
    assert status["checkpoint"]["step"] == steps(cramped, saves)[-1]
    assert not status["attempts"][0]["warnings"]
    assert len(cramped.succeeds(queued)["attempts"]) == 1


def test_past_the_timeout_no_job_succeeds_without_its_files_and_each_loss_is_told(tmp_path):
    with cluster_with_small_disks(tmp_path / "home", storage_timeout="2s") as cluster:
        env = {"GATE": str(gate := tmp_path / "gate")}
        writes = cluster.submit(f"{GATED}; echo weights > model.pt", env=env)
        prints = cluster.submit(f"{GATED}; echo done", env=env)
        saves = counter(cluster)
        cluster.until_printed(writes, "up")
        cluster.until_printed(prints, "up")
        until_stepping(cluster, saves)
        filler = fill_store(cluster)
        gate.touch()

        suspended = cluster.run("suspend", saves)
        assert "It gave up waiting for storage after 2s" in suspended.stderr
        assert re.search(r"Warning: attempt 1: The save at step \d+ failed", suspended.stderr)
        failed = cluster.run("wait", writes, code=1)
        assert "FILES_NOT_STORED" in failed.stdout
        assert "could not store its files" in cluster.run("outputs", writes).stderr
        listed = json.loads(cluster.run("outputs", writes, "--json").stdout)
        assert any("could not store its files" in warning for warning in listed["warnings"])
        assert "lost the end of its log" in cluster.run("wait", prints).stderr
        filler.unlink()


def test_a_checkpoint_dir_that_cannot_be_written_is_refused_before_any_rank_starts(
    cramped, tmp_path
):
    (tmp_path / "file").touch()
    job = counter(cramped, checkpoint={"dir": str(tmp_path / "file/saves")})
    status = cramped.until_state(job, "FAILED")
    assert (status["reason"], status["attempts"]) == ("LAUNCH_FAILED", [])
    assert f"checkpoint.dir: {tmp_path}/file/saves cannot be written" in status["message"]
