"""What a restart fetches from the store, and what it takes from its node."""

import getpass
import json
import shutil
from pathlib import Path

import pytest
from trainers import suspend, until_step_is_reported

pytestmark = pytest.mark.slow

# Each rank saves a shard with the library and writes one into its working folder. Then it waits.
SHARDED = """
    import json, os, time
    from pathlib import Path
    from yarn_gpu import training

    run = training.attach()
    if run.resume_from:
        folders = (run.resume_from, Path())
        found = [{p.name: p.read_text() for p in folder.glob("*.pt")} for folder in folders]
        print("found", json.dumps(found))
    else:
        Path(f"kept-{run.rank}.pt").write_text(f"kept {run.rank}")
        print("found nothing")
    for step in range(run.step + 1, 10**6):
        time.sleep(0.02)
        if run.step_done(step):
            with run.checkpoint() as folder:
                (folder / f"shard-{run.rank}.pt").write_text(f"shard {run.rank}")
                (folder / "state.pt").write_text(f"state {run.rank}")
                if run.rank == 0:
                    (folder / "index.pt").write_text("index")
        if os.path.exists(os.environ["GATE"]):
            break
"""


def spoil_stored_content(cluster, job):
    """The files are still there, so only a restart that reads one would notice."""
    folder = Path(cluster.status(job)["folder"])
    for file in (*folder.glob("checkpoints/*/[!.]*"), *folder.glob("files/attempt-*/*/*")):
        file.write_bytes(bytes(file.stat().st_size))


def copies(cluster, job):
    return list(cluster.state_dir.glob(f"data-cache/*/checkpoints/{job}"))


def test_a_worker_gets_its_own_shards_until_the_size_changes(cluster, tmp_path):
    def found(attempt, ranks):
        lines = cluster.until_printed(job, "found", ranks + 2 * (attempt - 1))
        assert "found nothing" not in lines[2:]
        own = (cluster.lines(job, attempt=attempt, rank=rank) for rank in range(ranks))
        return [json.loads(x[6:]) for lines in own for x in lines if x.startswith("found")]

    gate = tmp_path / "gate"
    keys = {"workers": 2, "checkpoint": {"restore": "own"}, "env": {"GATE": str(gate)}}
    job = cluster.submit("python train.py", {"train.py": SHARDED}, **keys)
    until_step_is_reported(cluster, job)
    suspend(cluster, job)
    for folder in copies(cluster, job):
        shutil.rmtree(folder)
    cluster.client.resume(job)
    assert found(2, ranks=2) == [
        [
            {"index.pt": "index", f"shard-{rank}.pt": f"shard {rank}", "state.pt": f"state {rank}"},
            {f"kept-{rank}.pt": f"kept {rank}"},
        ]
        for rank in (0, 1)
    ]
    suspend(cluster, job)
    spoil_stored_content(cluster, job)
    cluster.client.resume(job, overrides={"workers": 1})
    [[saved, kept]] = found(3, ranks=1)
    assert sorted(saved.values()) == ["index", "shard 0", "shard 1", "state 0", "state 1"]
    assert kept == {"kept-0.pt": "kept 0", "kept-1.pt": "kept 1"}
    gate.touch()
    cluster.succeeds(job)
    assert copies(cluster, job) == []


def test_an_adapters_checkpoint_comes_back_whole_and_a_cancel_drops_the_copies(cluster, tmp_path):
    script = SHARDED.replace('"index.pt"', '"call.json"')
    keys = {"workers": 2, "checkpoint": {"restore": "own"}, "env": {"GATE": str(tmp_path / "no")}}
    job = cluster.submit("python train.py", {"train.py": script}, **keys)
    until_step_is_reported(cluster, job)
    suspend(cluster, job)
    cluster.client.resume(job)
    for line in cluster.until_printed(job, "found [", 2):
        assert "shard-0.pt" in line
        assert "shard-1.pt" in line
    assert copies(cluster, job)
    cluster.client.cancel(job)
    cluster.until_state(job, "CANCELLED")
    assert copies(cluster, job) == []


def test_the_next_job_finds_no_copies_of_another_owner_or_of_a_deleted_job(cluster):
    caches = cluster.state_dir / "data-cache"
    own = caches / f"user-{getpass.getuser()}"
    for cache in (own, caches / "user-another"):
        (saved := cache / "checkpoints/9-gone/saved-1-0-1-0").mkdir(parents=True)
        (saved / "weights").touch()
    command = (
        f"test ! -e {caches}/user-another/checkpoints && "
        f"while test -e {own}/checkpoints/9-gone; do sleep 0.05; done"
    )
    cluster.succeeds(cluster.submit(command))


def test_a_script_that_saves_by_itself_restarts_from_its_nodes_copies(cluster):
    command = """
        if [ -e model ]; then cat model "$YARN_GPU_CHECKPOINT_DIR/state"; exit; fi
        trap 'echo weights > model; echo state > "$YARN_GPU_CHECKPOINT_DIR/state"; exit' USR1
        echo up
        while true; do sleep 0.05; done
    """
    job = cluster.submit("bash run.sh", {"run.sh": command}, checkpoint={"signal": "SIGUSR1"})
    cluster.until_printed(job, "up")
    suspend(cluster, job)
    spoil_stored_content(cluster, job)
    cluster.client.resume(job)
    cluster.succeeds(job)
    assert cluster.lines(job, attempt=2)[-2:] == ["weights", "state"]
