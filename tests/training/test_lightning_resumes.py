"""A stopped Lightning script ends as it does with no adapter and no stop.

These tests stand in for the job's workers. test_lightning_jobs.py has whole jobs.
"""

import importlib.util
import itertools
import shutil
import subprocess
import sys

import pytest
from elastic_runs import Resizing
from harness import ROOT, need
from lightning_attempts import FAILED, Forks, Job
from upgrade.release import install_release

pytestmark = pytest.mark.slow
OLDEST = ROOT / ".venv/oldest/bin/python"
WORKERS = {"num_workers": 2}
LASTING = {"num_workers": 2, "persistent_workers": True}
BEST = ("ModelCheckpoint", {"monitor": "score", "save_last": True})
# An epoch has 12 batches.
STOPS = (1, 7, 12, 17, 20, 35)
# For what depends most on the version of Lightning.
oldest_in_ci = pytest.mark.parametrize("version", ["newest", "oldest"])


@pytest.fixture(scope="module")
def interpreters():
    need(importlib.util.find_spec("lightning"), "lightning")
    need(OLDEST.exists(), "the oldest frameworks, from scripts/setup all")
    forks = {
        "newest": Forks(sys.executable, "lightning.pytorch"),
        "oldest": Forks(OLDEST, "pytorch_lightning"),
    }
    yield forks
    for each in forks.values():
        each.close()


@pytest.fixture(params=["newest", pytest.param("oldest", marks=pytest.mark.extended)])
def version(request):
    return request.param


@pytest.fixture
def job(interpreters, version, tmp_path):
    numbers = itertools.count()

    def make(**settings):
        (home := tmp_path / f"job-{next(numbers)}").mkdir()
        return Job(interpreters[version], home, **settings)

    return make


def assert_exact(job, script="fit", *, stops, settings=None, **options):
    settings = settings or {}
    plain = job(adapter=False, workers=settings.get("workers", 1)).run(script, **options)
    stopped = job(**settings).run(script, stops=stops, **options)
    assert plain.said("weights")
    for rank in range(plain.workers):
        assert stopped.said(rank=rank) == plain.said(rank=rank)
    assert "yarn-gpu:" not in stopped.log()
    return stopped


def need_mounts():
    works = shutil.which("unshare") and not subprocess.call(["unshare", "--mount", "true"])
    need(works, "root, to make mount namespaces")


CASES = {
    "shuffled": ({"schedule": "cosine"}, STOPS),
    "seeded sampler": ({"data": {"kind": "seeded"}, "schedule": "epoch"}, STOPS),
    "own sampler": ({"data": {"kind": "buckets"}}, (7, 12, 29)),
    "own sampler, workers": ({"data": {"kind": "buckets", **LASTING}}, (7, 12, 29)),
    "workers": ({"data": WORKERS}, (7, 8, 12, 18)),
    "lasting workers": ({"data": LASTING}, (7, 12, 13, 19, 22)),
    "stream": ({"data": {"kind": "stream"}}, (1, 7, 11, 12, 17, 20)),
    "stream, lasting workers": ({"data": {"kind": "stream", **LASTING}}, (7, 12, 17)),
    "stateful": ({"data": {"kind": "stateful"}}, (7, 11, 12, 17)),
    "sized stateful": ({"data": {"kind": "sized stateful"}}, (7, 12, 17)),
    "two loaders": ({"data": {"kind": "two"}}, (3, 5, 7, 12, 23)),
    "accumulation, plateau": (
        {"schedule": "plateau", "trainer": {"accumulate_grad_batches": 5}},
        (1, 3, 5, 6),
    ),
    "validation in mid-epoch": (
        {"schedule": "cycle", "trainer": {"val_check_interval": 5, "enable_progress_bar": True}},
        (4, 5, 6, 12, 22),
    ),
    "by steps": (
        {
            "schedule": "epoch",
            "trainer": {
                "max_epochs": None,
                "max_steps": 30,
                "val_check_interval": 7,
                "check_val_every_n_epoch": None,
            },
        },
        (7, 12, 14, 29),
    ),
    "new loaders, few batches": (
        {
            "data": {"kind": "seeded"},
            "trainer": {"reload_dataloaders_every_n_epochs": 2, "limit_train_batches": 5},
        },
        (3, 5, 7, 10, 12),
    ),
    "hooks": ({"model": "Hooked"}, (7, 12, 17, 29)),
    "torchmetrics": ({"model": "Measured"}, (7, 17)),
    "callbacks": (
        {
            "trainer": {
                "callbacks": [
                    ("GradientAccumulationScheduler", {"scheduling": [(1, 2)]}),
                    ("StochasticWeightAveraging", {"swa_lrs": 0.1, "swa_epoch_start": 2}),
                ]
            }
        },
        (7, 12, 15, 18, 21),
    ),
    "writes in the background": ({"trainer": {"slow_writes": True}}, (7,)),
    "manual optimization": ({"model": "Manual"}, (7, 12)),
}


@pytest.mark.parametrize("case", CASES)
@oldest_in_ci
def test_a_script_that_is_stopped_again_and_again_trains_as_if_never_stopped(job, case):
    options, stops = CASES[case]
    assert_exact(job, stops=stops, **options)


@pytest.mark.parametrize("workers", [2, 3])
def test_every_rank_goes_on_with_its_own_samples_and_random_states(job, workers):
    stopped = assert_exact(job, stops=(1, 4, 7), settings={"workers": workers}, schedule="plateau")
    lines = [line.split() for rank in range(workers) for line in stopped.said("samples", rank)]
    for epoch in "012":
        samples = [int(n) for line in lines if line[0] == epoch for n in line[2:]]
        assert sorted(samples) == list(range(24))


@pytest.mark.parametrize("kind", ["counting", "stateful"])
def test_each_rank_keeps_the_state_of_its_own_sampler_or_loader(job, kind):
    assert_exact(job, stops=(8, 15), settings={"workers": 2}, data={"kind": kind})


def test_a_script_that_calls_attach_resumes_exactly_too(job):
    assert_exact(job, stops=(7, 17), settings={"adapter": ROOT})


@pytest.mark.parametrize("version", ["newest"])
def test_checkpoints_of_the_release_resume_with_each_step_once(job, tmp_path):
    site = next(install_release(tmp_path / "release").parent.glob("lib/python*/site-packages"))
    options = {"schedule": "epoch", "trainer": {"val_check_interval": 5}}
    plain = job(adapter=False).run(**options)
    # After a batch, after a validation, at the end of an epoch, and at the end.
    for stop in (7, 17, 24, None):
        old = job(adapter=site).attempt(stop=stop, **options)
        assert [file.name for file in old.checkpoint.iterdir()] == ["lightning.ckpt"]
        old.adapter = ROOT
        assert old.attempt(**options).said("rate") == plain.said("rate")
        for word, count in (("samples", 2), ("validated", 1), ("ended", 1)):
            seen, wanted = ([line.split()[:count] for line in j.said(word)] for j in (old, plain))
            assert seen == wanted
        assert ("An older yarn-gpu saved" in old.log()) == bool(stop)


def test_a_trainer_that_is_given_lightnings_defaults_spans_the_job(job):
    """LightningCLI passes them all."""
    spanning = job(workers=2).run(trainer={"num_nodes": 1, "devices": "auto", "max_epochs": 1})
    assert [len(spanning.said("samples", rank)) for rank in range(2)] == [6, 6]


def test_with_another_batch_size_the_epoch_goes_on_with_the_samples_that_are_left(job):
    changed = job().attempt(stop=16).attempt(data={"batch_size": 4})
    assert "batch size has changed. Training goes on after batch 2 of epoch 1" in changed.log()
    samples = [int(n) for line in changed.said("samples") for n in line.split()[2:]]
    assert sorted(samples) == sorted([*range(24)] * 3)


@pytest.mark.parametrize(("data", "most"), [({}, 2), (WORKERS, 4)])
def test_batches_that_were_seen_are_not_loaded_again(job, data, most):
    options = {"data": data, "trainer": {"max_epochs": 1}}
    stopped = job().attempt(stop=10, **options)
    (stopped.home / "0.log").unlink()
    assert stopped.attempt(**options).log().count("\nloaded ") == 4 + most


def test_reading_a_stream_again_is_no_stall(job):
    options = {"data": {"kind": "stream"}}
    stopped = job().attempt(stop=10, **options)
    (stopped.home / "0.log").unlink()
    before_training = stopped.attempt(**options).log().partition("= samples")[0]
    assert before_training.count("sign of life") >= 10


@pytest.mark.parametrize("workers", [1, 2])
def test_an_unseeded_script_trains_each_sample_once(job, workers):
    stopped = job(workers=workers).run(stops=(4, 17), seeded_with=None)
    lines = [line.split() for rank in range(workers) for line in stopped.said("samples", rank)]
    assert sorted(int(n) for line in lines for n in line[2:]) == sorted([*range(24)] * 3)


def test_a_new_job_keeps_its_own_seed(job):
    checkpoint = job().attempt(stop=12).checkpoint
    same, other = (
        job(checkpoint=checkpoint, origin="another job").run(seeded_with=seed) for seed in (0, 1)
    )
    assert same.said("weights") == job(adapter=False).run().said("weights") != other.said("weights")
    assert "This job has another seed" in other.log()


def test_a_shuffle_that_cannot_be_repeated_is_reported(job):
    assert "did not repeat the order" in job().run(stops=[7], data={"kind": "unseeded"}).log()


def test_at_another_world_size_the_epoch_goes_on_with_the_samples_that_are_left(job):
    resized = job(workers=2).attempt(stop=3)
    resized.workers = 3
    resized.attempt()
    assert "The world size was 2, and is now 3. Training goes on after batch 2" in resized.log()
    lines = [line.split() for rank in range(3) for line in resized.said("samples", rank)]
    assert sorted(int(n) for line in lines for n in line[2:]) == sorted([*range(24)] * 3)


@pytest.mark.parametrize("keeps_folder", [True, False])
@oldest_in_ci
def test_the_best_model_survives_although_its_folder_changes(job, keeps_folder):
    settings = {"keeps_folder": keeps_folder}
    options = {"trainer": {"callbacks": [BEST]}, "test": "best"}
    stopped = assert_exact(job, stops=(17, 24, 30), settings=settings, **options)
    assert stopped.said("best") == ["epoch=1-step=24.ckpt tensor(0.)"]
    # Resumed from its last checkpoint, it trains nothing and ends in the same way.
    before = stopped.said()
    assert stopped.attempt(**options).said() == before + before[-4:]


def test_early_stopping_keeps_its_count_and_stays_stopped(job):
    callbacks = [("EarlyStopping", {"monitor": "score", "patience": 2})]
    trainer = {"callbacks": callbacks, "max_epochs": 9}
    stopped = assert_exact(job, stops=(30, 36, 40), trainer=trainer)
    first, second = stopped.attempt(trainer=trainer).said("weights")
    assert first == second
    assert first.startswith("48 4 ")


def test_the_jobs_checkpoint_wins_over_the_one_that_the_script_resumes_from(job):
    callback = ("ModelCheckpoint", {"dirpath": "out", "save_last": True})
    assert_exact(job, stops=(17, 29), trainer={"callbacks": [callback]}, ckpt_path="last")


@oldest_in_ci
def test_each_of_several_fits_is_trained_once(job):
    assert_exact(job, "fit_in_stages", stops=(7, 17, 30, 40), settings={"keeps_folder": False})


def test_the_tuners_trials_are_not_taken_for_training(job):
    assert_exact(job, "tune_and_fit", stops=(7, 17))


def test_a_finder_among_the_callbacks_does_not_discard_the_checkpoint(job):
    callbacks = [("LearningRateFinder", {"num_training_steps": 15})]
    plain = job(adapter=False).run(trainer={"callbacks": callbacks})
    stopped = job().run(stops=(7, 17), trainer={"callbacks": callbacks})
    assert stopped.said("weights") == plain.said("weights")


def test_lasting_workers_may_have_started_before_training(job):
    assert_exact(job, "fit_with_one_loader", stops=(7, 12, 17))


def test_hyperparameters_may_be_any_objects(job):
    assert_exact(job, "fit_with_any_hyperparameter", stops=[7])


@pytest.mark.parametrize("schedule", ["none", "epoch", "cosine", "cycle", "plateau"])
def test_a_changed_rate_applies_at_the_schedules_place(job, schedule):
    wanted = job(adapter=False).run(lr=0.03, schedule=schedule).said("rate")
    changed = job().attempt(stop=17, lr=0.01, schedule=schedule)
    changed.run(stops=[26], lr=0.03, schedule=schedule)
    rates = [[float(line.split()[1]) for line in each] for each in (changed.said("rate"), wanted)]
    assert rates[0][17:] == pytest.approx(rates[1][17:], rel=1e-12)
    assert changed.log().count("learning rate was 0.01, and is now 0.03") == 1


@pytest.mark.parametrize(
    ("first", "then"),
    [({"max_steps": 17}, {"max_steps": 30}), ({"max_epochs": 1}, {"max_epochs": 2})],
)
@pytest.mark.parametrize("kind", ["shuffled", "stream"])
def test_a_finished_job_that_is_given_more_goes_on_where_it_ended(job, kind, first, then):
    wanted = job(adapter=False).run(data={"kind": kind}, trainer=then)
    longer = job().run(data={"kind": kind}, trainer=first).run(data={"kind": kind}, trainer=then)
    assert longer.said("samples") == wanted.said("samples")
    assert longer.said("weights")[-1] == wanted.said("weights")[-1]


def test_a_new_job_from_a_checkpoint_trains_on_or_says_that_it_would_train_nothing(job):
    checkpoint = job().attempt(stop=30, trainer={"callbacks": [BEST]}).checkpoint
    for trainer in ({"max_epochs": 1}, {"max_epochs": 2}, {"max_steps": 30}):
        new = job(checkpoint=checkpoint, origin="another job")
        new.attempt(expect=FAILED, trainer=trainer)
        assert "would train nothing" in new.log()
        assert "To take only the weights" in new.log()
    new = job(checkpoint=checkpoint, origin="another job")
    new.attempt(lr=0.5, trainer={"callbacks": [BEST]}, test="best")
    assert new.said("rate") == [f"{step} 0.5" for step in range(30, 36)]
    assert new.said("best") == ["epoch=2-step=36.ckpt tensor(1.)"]


@pytest.mark.parametrize("strategy", ["ddp", "file for each rank", "model parallel"])
@oldest_in_ci
def test_workers_that_share_no_folders_save_resume_and_test_the_best_model(job, version, strategy):
    need_mounts()
    options = {"trainer": {"strategy": strategy, "callbacks": [BEST]}, "test": "best"}
    if strategy == "model parallel":
        if version == "oldest":
            pytest.skip("Lightning has had this strategy since 2.3.")
        options["model"] = "Sharded"
    plain = job(adapter=False, workers=2).run(**options)
    for stops in ((), (8, 14)):
        apart = job(workers=2, separate=True).run(stops=stops, **options)
        for rank, word in itertools.product(range(2), ("samples", "weights", "best", "tested")):
            assert apart.said(word, rank) == plain.said(word, rank)


def test_the_checkpoint_is_one_that_lightning_loads_by_itself(job):
    trained = job().run()
    loaded = job(adapter=False).run("load_file", path=trained.checkpoint / "lightning.ckpt")
    assert loaded.said("weights") == [trained.said("weights")[0].split()[2]]


@pytest.mark.parametrize(
    ("trainer", "problem"),
    [
        ({"num_nodes": 1, "devices": 1}, "world size is 1, but the job has 2 ranks"),
        ({"devices": 2}, "`devices=2`, but the launcher started 1 of its ranks on each worker"),
    ],
)
def test_a_trainer_that_does_not_match_the_jobs_ranks_fails_at_once(job, trainer, problem):
    # It fails before it would connect to the worker.
    rank = {
        "YARN_GPU_WORKER_SOCKET": "unused",
        "NNODES": "2",
        "LOCAL_WORLD_SIZE": "1",
        "TORCHELASTIC_RUN_ID": "job",
        "WORLD_SIZE": "2",
        "RANK": "0",
        "LOCAL_RANK": "0",
        "GROUP_RANK": "0",
        "PL_TRAINER_NUM_NODES": "2",
    }
    assert problem in job(env=rank).attempt(expect=FAILED, trainer=trainer).log()


def test_a_version_that_it_cannot_drive_is_left_alone(job):
    untouched = job().run("fit_as_version", version="3.0.0")
    assert "cannot drive Lightning 3.0.0" in untouched.log()
    assert (untouched.checkpoint, untouched.said()) == (None, job(adapter=False).run().said())


@pytest.fixture
def resizing(job, tmp_path):
    def make(script="lightning_train.py", full=2, /, **options):
        own = job()

        def attempt(workers, stop, adapter, env):
            own.workers, own.adapter, own.env = workers, adapter, env
            for log in own.home.glob("*.log"):
                log.unlink()
            own.attempt("script_file", stop=stop)
            return [own.log(rank).splitlines() for rank in range(workers)]

        return Resizing(attempt, tmp_path, script, full, **options)

    return make


ELASTIC_CASES = {
    "accumulating": {"accumulate_grad_batches": 2, "val_check_interval": 2, "max_epochs": 4},
    "limited": {"limit_train_batches": 0.8, "val_check_interval": 0.5, "gradient_clip_val": 0.3},
    "drops last": {"batch_size": 4, "max_epochs": 4, "loading": {"drop_last": True}},
    "weighted": {"data": "weighted"},
    "two loaders": {"data": "two"},
    "workers": {"loading": LASTING},
    "reloading": {"reload_dataloaders_every_n_epochs": 1, "strategy": "ddp"},
}


@oldest_in_ci
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(name, marks=[] if name == "accumulating" else pytest.mark.extended)
        for name in ELASTIC_CASES
    ],
)
def test_an_elastic_job_that_shrinks_and_grows_trains_as_at_its_full_size(resizing, case):
    options = ELASTIC_CASES[case]
    job = resizing(**options).run(2, stop=2).run(1, stop=7).run(2)
    job.assert_same_as(resizing(**options).run_fixed())


@pytest.mark.extended
def test_an_elastic_job_starts_small_and_uses_the_sizes_that_divide_its_own(resizing):
    job = resizing("lightning_train.py", 4).run(1, stop=2).run(2, stop=3).run(4, stop=7).run(2)
    job.assert_same_as(resizing("lightning_train.py", 4).run_fixed())
    assert job.reports[-1].workers == [1, 2, 4]


@pytest.mark.extended
def test_an_elastic_job_keeps_the_settings_that_its_script_derives_from_the_full_size(resizing):
    options = {
        "script": "lightning_train",
        "times_ranks": {"rate": 0.02},
        "over_ranks": {"accumulate_grad_batches": 4, "batch_size": 4},
    }
    job = resizing("scaling_train.py", **options)
    assert "computes with the world size (scaling_train.py, line" in job.refuses(1)
    job.run(2, stop=2).run(1, stop=5).run(1, stop=7).run(2)
    job.assert_same_as(resizing("scaling_train.py", **options).run_fixed())
    job = resizing("scaling_train.py", script="lightning_train", over_ranks={"warmup": 8})
    assert "schedule depends on the world size" in job.run(2, stop=2).refuses(1)


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"model": "Manual"}, "manual optimization"),
        ({"model": "Mixing"}, "Mixing.on_train_batch_start may change the batch"),
        ({"data": "batch sampler"}, "forms its batches by itself"),
        ({"use_distributed_sampler": False}, "use_distributed_sampler=False"),
    ],
)
def test_an_elastic_job_takes_no_step_at_a_size_that_would_change_it(resizing, options, why):
    assert why in resizing(**options).refuses(1)
