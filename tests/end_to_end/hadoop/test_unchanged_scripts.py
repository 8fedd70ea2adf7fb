"""Scripts that know nothing of yarn-gpu, preempted on real YARN."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import ROOT

pytestmark = pytest.mark.hadoop

PROGRAMS = ROOT / "tests/training/programs"
SAME_WEIGHTS = """
import sys, torch, safetensors.torch
load = safetensors.torch.load_file if sys.argv[1].endswith("safetensors") else torch.load
one, other = map(load, sys.argv[1:])
assert one and one.keys() == other.keys() and all(one[key].equal(other[key]) for key in one)
"""


@pytest.mark.parametrize(
    ("script", "launcher", "command", "weights"),
    [
        pytest.param(
            "ddp_plain.py",
            "none",
            "torchrun --nproc-per-node 1 train.py 16 {}",
            "weights.pt",
            marks=pytest.mark.extended,
        ),
        ("lightning_plain.py", "torch", "python train.py 3 {}", "weights.pt"),
        pytest.param(
            "trainer_pretrained.py",
            "torch",
            "python train.py --pause {}",
            "model/model.safetensors",
            marks=pytest.mark.extended,
        ),
    ],
    ids=["ddp", "lightning", "trainer"],
)
def test_a_script_that_is_preempted_twice_ends_with_the_weights_of_an_uninterrupted_run(
    yarn, tmp_path, gate, script, launcher, command, weights
):
    text = (PROGRAMS / script).read_text()
    assert "yarn" not in text.lower()
    # The Trainer's script downloads its model from the Hugging Face hub.
    env = {name: value for name, value in os.environ.items() if name.startswith(("HF_", "SSL_"))}
    keys = {
        "launcher": launcher,
        "workers": 2,
        "ranks_per_worker": 1,
        "resources": {"gpus": 4},
        "env": {**env, "HF_HOME": str(tmp_path / "hub")},
    }
    # Its steps are slow until both stops are over, so that it cannot end before them.
    paced = "import os\n" + text.replace("time.sleep(", f"os.path.exists('{gate}') or time.sleep(")
    job = yarn.submit(command.format(1.5), {"train.py": paced}, checkpoint={}, **keys)
    for attempt in (1, 2):

        def has_stepped(status, attempt=attempt):
            if len(status["attempts"]) < attempt:
                return False
            return sum(x.startswith("step ") for x in yarn.lines(job, attempt=attempt, rank=0)) >= 2

        yarn.until(job, has_stepped, 300)
        yarn.succeeds(yarn.submit("true", priority=1, workers=2, resources={"gpus": 4}))
    gate.touch()
    attempts = yarn.succeeds(job)["attempts"]
    assert [each["end_reason"] for each in attempts] == ["PREEMPTED", "PREEMPTED", "COMPLETED"]
    assert [each["warnings"] for each in attempts] == [[]] * 3
    steps = [int(line.split()[1]) for line in yarn.lines(job, rank=0) if line.startswith("step ")]
    assert steps == list(range(1, len(steps) + 1))

    uninterrupted = yarn.submit(command.format(0), {"train.py": text}, **keys)
    yarn.succeeds(uninterrupted)
    files = [
        Path(yarn.run("outputs", each, weights, "--download", tmp_path).stdout.strip(), weights)
        for each in (job, uninterrupted)
    ]
    subprocess.run([sys.executable, "-c", SAME_WEIGHTS, *files], check=True)


def test_any_name_and_thousands_of_small_files_come_back_from_hdfs(yarn, tmp_path):
    command = r"""
        for top in "$YARN_GPU_CHECKPOINT_DIR" "$YARN_GPU_OUTPUT_DIR" .; do
          [ $YARN_GPU_ATTEMPT = 2 ] || (
            cd "$top"; mkdir -p 'run 10:30:00' .snapshot many; seq 1500 | (cd many; split -l1 -a4)
            head -c 5000000 /dev/zero | tee 'run 10:30:00/model.pt' .snapshot/x > $'\xff:'
          )
          echo sum $(cd "$top"; tar c --sort=name --mtime=@0 run* .snapshot many $'\xff:' | cksum)
        done
    """
    job = yarn.submit(command, checkpoint={}, scratch=["*.tmp"])
    yarn.succeeds(job)
    yarn.run("resume", job, "--follow")
    sums = [line for line in yarn.lines(job) if line.startswith("sum ")]
    assert sums == sums[:1] * 6
    for verb in ("outputs", "checkpoints"):
        folder = Path(yarn.run(verb, job, "--download", tmp_path).stdout.strip())
        assert (folder / os.fsdecode(b"\xff:")).stat().st_size == 5_000_000
        assert len(list(folder.glob("many/*"))) == 1500


def test_files_under_checkpoint_dir_stay_plain_files(yarn):
    command = 'cd "$YARN_GPU_CHECKPOINT_DIR"; seq 20 | split -l1 -d; echo odd > a:b'
    job = yarn.submit(command, checkpoint={"dir": "hdfs:///plain"})
    place = yarn.succeeds(job)["checkpoint"]["place"]
    assert yarn.hdfs("-cat", f"{place}/x19", f"{place}/a%3Ab").split() == ["20", "odd"]
