"""Checkpoints on real HDFS."""

import subprocess
from pathlib import Path

import pytest
from harness import BIN, ROOT
from trainers import counter, names, steps

pytestmark = pytest.mark.hadoop

PACE = """\
        say(f"step {step}")
        if int(os.environ["YARN_GPU_ATTEMPT"]) < 3:
            time.sleep(0.22)
"""


def test_a_job_of_three_slices_ends_with_the_weights_of_an_uninterrupted_run(yarn, tmp_path):
    example = ROOT / "examples/digits"
    # The pace keeps even a fast machine from ending the job within two slices.
    paced = (
        (example / "train.py").read_text().replace("        run.log(", f"{PACE}        run.log(")
    )
    job = yarn.submit(
        "python train.py",
        {"train.py": paced},
        launcher="mpi",
        workers=2,
        ranks_per_worker=2,
        resources={"gpus": 4},
        time_slice="20s",
        checkpoint={"every": "50 steps", "keep": 2},
    )
    status = yarn.succeeds(job)
    *stopped, last = (attempt["end_reason"] for attempt in status["attempts"])
    assert (set(stopped), len(stopped) >= 2, last) == ({"TIME_SLICE"}, True, "COMPLETED")
    assert steps(yarn, job, rank=3) == list(range(1, 241))
    stored = yarn.hdfs("-ls", "-C", f"/yarn-gpu/{job}/checkpoints").split()
    assert sorted(Path(path).name for path in stored) == sorted(names(yarn, job))

    env = {**yarn.env, "UCX_NET_DEVICES": "lo", "FI_TCP_IFACE": "lo"}
    plain = [BIN / "mpiexec", "-n", "4", "python", example / "train.py"]
    subprocess.run(plain, env=env, cwd=tmp_path, check=True, capture_output=True)
    found = Path(yarn.run("checkpoints", job, "--download", tmp_path).stdout.strip())
    expected = tmp_path / "checkpoints/step-240/state.npy"
    assert (found / "state.npy").read_bytes() == expected.read_bytes()


def test_shards_merge_on_hdfs_a_taken_name_is_kept_and_damage_is_skipped(yarn):
    yarn.hdfs("-mkdir", "-p", "/models/step-10")
    odd = "(folder / 'a #?%20 é').write_text(str(run.rank))"
    params = {"steps": 10, "step_s": 0, "in_save": odd}
    policy = {"every": "5 steps", "dir": "hdfs:///models"}
    job = counter(yarn, params, policy, workers=2, resources={"gpus": 4})
    yarn.succeeds(job)
    assert names(yarn, job) == ["step-10-v1", "step-5"]
    paths = [file.path for file in yarn.client.download_checkpoint(job, "last")[0].files]
    assert paths == ["a #?%20 é", "a #?%20 é-v1", "shard-0", "shard-1"]
    yarn.hdfs("-rm", "/models/step-10-v1/shard-1")
    yarn.run("resume", job, "--set", "workers=1", "--set", "resources.gpus=1", "--follow")
    assert yarn.lines(job, attempt=2)[:3] == [
        "yarn-gpu: Checkpoint step-10-v1 is damaged: shard-1 is missing. It was skipped.",
        "yarn-gpu: Resuming from checkpoint step-5.",
        'resumed 5 {"shard-0": "5", "shard-1": "5"}',
    ]


def test_a_checkpoint_with_a_corrupt_block_is_skipped(yarn):
    save = "(folder / 'weights').write_text(f'the weights of step {step}' * 100)"
    job = counter(yarn, {"steps": 10, "step_s": 0, "in_save": save}, {"every": "5 steps"})
    yarn.succeeds(job)
    yarn.corrupt(b"the weights of step 10" * 2)
    yarn.run("resume", job, "--set", "params.steps=11", "--follow")
    assert yarn.lines(job, attempt=2)[:2] == [
        "yarn-gpu: Checkpoint step-10 is damaged: weights fails HDFS's checksum. It was skipped.",
        "yarn-gpu: Resuming from checkpoint step-5.",
    ]
