"""The Trainer's adapter, stopped at chosen steps, against the same script with no adapter.

It runs outside a job, where a stop can be placed exactly. test_trainer_jobs.py has real jobs.
"""

import contextlib
import itertools
import json
import math
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from elastic_runs import Resizing
from harness import ROOT, need

from yarn_gpu.worker.setup.network import reserve_port

pytestmark = pytest.mark.slow
OLDEST = ROOT / ".venv/oldest/bin/python"


@pytest.fixture(scope="module", params=[sys.executable, OLDEST], ids=["newest", "oldest"])
def runner(request):
    need(OLDEST.exists(), "the frameworks, from scripts/setup all")
    program = Path(__file__).with_name("programs") / "trainer_attempts.py"
    with subprocess.Popen(
        [request.param, "-B", program],
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        yield process
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


class Job:
    """Attempts of one script. Each rank of each attempt has a working folder of its own."""

    _numbers = itertools.count()

    def __init__(self, runner, tmp_path, script, ranks=1, keeps_folders=True):
        self._runner, self._script, self.ranks = runner, script, ranks
        self._root = tmp_path / f"job-{next(self._numbers)}"
        self._keeps_folders = keeps_folders
        self._folders = []
        self.checkpoint = ""

    def attempt(self, stop=None, adapter=True, **env):
        """Returns each rank's lines."""
        number, kept = next(self._numbers), self._folders
        self._folders = [self._root / f"work-{number}-{rank}" for rank in range(self.ranks)]
        for folder in self._folders:
            folder.mkdir(parents=True)
            for earlier in kept if self._keeps_folders else ():
                shutil.copytree(earlier, folder, symlinks=True, dirs_exist_ok=True)
        saves = self._root / f"saves-{number}"
        env |= {"YARN_GPU_CHECKPOINT_DIR": saves, "YARN_GPU_RESUME_FROM": self.checkpoint}
        port, holder = reserve_port()
        if self.ranks > 1:
            env |= {"WORLD_SIZE": self.ranks, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
            env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
        request = {
            "script": self._script,
            "stop": stop,
            "adapter": adapter,
            "env": {name: str(value) for name, value in env.items()},
            "folders": list(map(str, self._folders)),
        }
        with holder:
            print(json.dumps(request), file=self._runner.stdin, flush=True)
            logs = json.loads(self._runner.stdout.readline())
        for log in logs:
            assert ("Traceback" in log, log.endswith("stopped\n")) == (False, bool(stop)), log
        if steps := [int(path.name.split("-")[1]) for path in saves.glob("step-*")]:
            self.checkpoint = saves / f"step-{max(steps)}"
        return [log.splitlines() for log in logs]

    def run(self, stops):
        """Returns, for each rank, the batches of all attempts and the results of the last."""
        attempts = [self.attempt(stop) for stop in (*stops, None)]
        return [
            ([line for each in attempts for line in said(each[rank], "batch")], results(last))
            for rank, last in enumerate(attempts[-1])
        ]


def said(lines, word):
    return [line.removeprefix(f"{word} ") for line in lines if line.startswith(f"{word} ")]


def results(lines):
    return said(lines, "result") + said(lines, "best")


def without_adapter(runner, tmp_path, script, ranks=1):
    logs = Job(runner, tmp_path, script, ranks).attempt(adapter=False)
    assert all(map(results, logs))
    return [(said(lines, "batch"), results(lines)) for lines in logs]


@pytest.mark.parametrize(
    ("script", "stops"),
    [
        ("accumulating", [1, 3, 5, 11]),
        ("random_data", [1, 4, 7, 11]),
        ("random_data_in_workers", [4, 7, 11]),
        ("grouped_by_length", [4, 7, 11]),
        pytest.param("persistent_workers", [4, 7, 11], marks=pytest.mark.extended),
        ("stream", [2, 3, 7]),
        pytest.param("own_loader", [4, 7, 11], marks=pytest.mark.extended),
        ("resumes_by_itself", [2, 7]),
        ("several_calls", [5, 13, 17, 20]),
        pytest.param("seq2seq", [4], marks=pytest.mark.extended),
        ("renamed_weights", [4]),
    ],
)
def test_a_stopped_script_takes_the_same_batches_and_ends_with_the_same_weights(
    runner, tmp_path, script, stops
):
    whole = without_adapter(runner, tmp_path, script)
    job = Job(runner, tmp_path, script)
    assert job.run(stops) == whole
    # Resumed from its last step, it trains nothing and ends the same again.
    assert job.run([]) == [([], whole[0][1])]


@pytest.mark.parametrize(
    "script",
    [
        "random_data",
        *(pytest.param(name, marks=pytest.mark.extended) for name in ("accumulating", "stream")),
    ],
)
def test_each_rank_gets_its_own_data_and_random_state_back(runner, tmp_path, script):
    whole = without_adapter(runner, tmp_path, script, ranks=2)
    assert whole[0][0] != whole[1][0]
    assert Job(runner, tmp_path, script, ranks=2).run([4, 11]) == whole


@pytest.mark.parametrize("keeps_folders", [pytest.param(True, marks=pytest.mark.extended), False])
def test_every_rank_ends_with_the_best_model_although_they_share_no_folder(
    runner, tmp_path, keeps_folders
):
    job = Job(runner, tmp_path, "best_model", ranks=2, keeps_folders=keeps_folders)
    for stop in (3, 7):
        job.attempt(stop)
    assert [said(lines, "best") for lines in job.attempt()] == [["1.0 0.0 12"]] * 2


@pytest.mark.extended
def test_an_uninterrupted_run_gives_the_best_model_to_every_rank(runner, tmp_path):
    logs = Job(runner, tmp_path, "best_model", ranks=2).attempt()
    assert [said(lines, "best") for lines in logs] == [["1.0 0.0 12"]] * 2


def test_fsdp_resumes_and_loads_its_best_shards_although_the_ranks_share_no_folder(
    runner, tmp_path
):
    if runner.args[0] == OLDEST:
        pytest.skip("the script sets up FSDP2 as the newest accelerate does")
    whole = Job(runner, tmp_path, "sharded", ranks=2).run([])
    assert whole[0][1] == whole[1][1] != []
    assert Job(runner, tmp_path, "sharded", ranks=2, keeps_folders=False).run([7]) == whole


def test_a_stop_at_the_last_step_of_a_call_happens_at_the_next_calls_first(runner, tmp_path):
    job = Job(runner, tmp_path, "several_calls")
    job.attempt(12)
    first = job.checkpoint / "finished-calls/0/checkpoint-12/model.safetensors"
    assert job.checkpoint.name == "step-13"
    assert first.samefile(job.checkpoint.with_name("step-12") / "checkpoint-12/model.safetensors")


def test_a_new_job_chooses_the_best_model_among_its_own(runner, tmp_path):
    job = Job(runner, tmp_path, "best_model", keeps_folders=False)
    job.attempt(7)
    lines = job.attempt(YARN_GPU_RESUME_ORIGIN="another job")[0]
    assert said(lines, "best") == ["2.0 1.0 16"]


def test_a_call_that_the_script_gave_up_does_not_take_the_next_ones_checkpoint(runner, tmp_path):
    whole = without_adapter(runner, tmp_path, "gives_up_once")[0]
    job = Job(runner, tmp_path, "gives_up_once")
    job.attempt(5)
    lines = job.attempt()[0]
    # The first call had counted two steps, and took three batches.
    assert said(lines, "batch") == whole[0][:3] + whole[0][6:]
    assert results(lines) == whole[1]


def rates_in(lines):
    weights = list(map(float, said(lines, "batch")))
    return [after - before for before, after in itertools.pairwise(weights)]


def cosine(step, total):
    return (1 + math.cos(math.pi * (step - 2) / (total - 2))) / 2


@pytest.mark.parametrize(
    ("script", "factors"),
    [
        ("scheduled", [cosine(step, 8) for step in range(3, 7)]),
        ("own_scheduler", [0.5, 0.25, 0.25, 0.125]),
    ],
)
@pytest.mark.parametrize("rate", [1, 3])
def test_the_configured_rate_applies_at_its_place_in_the_schedule(
    runner, tmp_path, script, factors, rate
):
    job = Job(runner, tmp_path, script)
    job.attempt(3)
    expected = [rate * factor for factor in factors]
    assert rates_in(job.attempt(RATE=rate)[0]) == pytest.approx(expected, abs=1e-3)


def test_a_finished_run_that_is_given_more_steps_goes_on_in_the_longer_schedule(runner, tmp_path):
    job = Job(runner, tmp_path, "scheduled")
    job.attempt()
    expected = [cosine(step, 12) for step in range(8, 11)]
    assert rates_in(job.attempt(STEPS=12)[0]) == pytest.approx(expected, abs=1e-3)


def test_a_checkpoint_with_only_the_trainers_own_folder_resumes(runner, tmp_path):
    """The first release saved no more than that."""
    whole = without_adapter(runner, tmp_path, "accumulating")[0]
    job = Job(runner, tmp_path, "accumulating", keeps_folders=False)
    before = said(job.attempt(4)[0], "batch")
    for path in job.checkpoint.iterdir():
        if path.name != "checkpoint-4":
            path.unlink()
    after = job.attempt()[0]
    assert before + said(after, "batch") == whole[0]
    assert results(after)[0] == whole[1][0]


@pytest.fixture
def resizing(runner, tmp_path):
    def make(script="trainer_train.py", full=2, /, **options):
        job = Job(runner, tmp_path, "script_file", keeps_folders=False)

        def attempt(workers, stop, adapter, env):
            job.ranks = workers
            return job.attempt(stop, adapter, **env)

        return Resizing(attempt, tmp_path, script, full, **options)

    return make


ACCUMULATING = {"gradient_accumulation_steps": 3, "num_train_epochs": 4}
OFTEN = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 4}
ELASTIC_CASES = {
    "mean": {**ACCUMULATING, **OFTEN},
    "own tokens": {**ACCUMULATING, "model": "PerToken", "average_tokens_across_devices": False},
    "all tokens": {**ACCUMULATING, "model": "PerToken", "average_tokens_across_devices": True},
    "ignores tokens": {**ACCUMULATING, "model": "IgnoresTokens"},
    "drops last": {"dataloader_drop_last": True, "max_grad_norm": 0.5, "optim": "adamw_torch"},
    "by length": {"group_by_length": True, "eval_strategy": "epoch"},
    "workers": {"dataloader_num_workers": 1, "dataloader_persistent_workers": True},
}


@pytest.mark.parametrize(
    "case",
    [pytest.param(n, marks=[] if n == "mean" else pytest.mark.extended) for n in ELASTIC_CASES],
)
def test_an_elastic_job_that_shrinks_and_grows_trains_as_at_its_full_size(resizing, case):
    options = ELASTIC_CASES[case]
    job = resizing(**options).run(2, stop=2).run(1, stop=10).run(2)
    job.assert_same_as(resizing(**options).run_fixed())


@pytest.mark.extended
def test_an_elastic_job_starts_small_and_uses_the_sizes_that_divide_its_own(resizing):
    job = resizing("trainer_train.py", 4).run(1, stop=3).run(2, stop=4).run(4, stop=7).run(2)
    job.assert_same_as(resizing("trainer_train.py", 4).run_fixed())
    assert job.reports[-1].workers == [1, 2, 4]
    assert resizing("trainer_train.py", 4).run(3, stop=1).reports[-1].workers == [1, 2, 4]


@pytest.mark.extended
def test_an_elastic_job_keeps_the_settings_that_its_script_derives_from_the_full_size(resizing):
    options = {
        "script": "trainer_train",
        "times_ranks": {"learning_rate": 0.02},
        "over_ranks": {
            "gradient_accumulation_steps": 4,
            "per_device_train_batch_size": 4,
            "warmup_steps": 6,
        },
    }
    job = resizing("scaling_train.py", **options)
    assert "computes with the world size (scaling_train.py, line" in job.refuses(1)
    job.run(2, stop=2).run(1, stop=5)
    assert "once it has saved at that size" in job.refuses(1, version="changed")
    job.run(1, stop=7).run(2).assert_same_as(resizing("scaling_train.py", **options).run_fixed())


def test_an_elastic_job_takes_no_step_on_a_stream_below_its_full_size(resizing):
    assert "is a stream" in resizing(stream=True, max_steps=4).refuses(1)
