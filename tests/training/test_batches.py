import collections
import itertools
import json
import operator
import tracemalloc
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from yarn_gpu.training import Run, _batches
from yarn_gpu.training._elastic import ELASTIC_VARIABLE, ElasticJob
from yarn_gpu.training._placement import Placement
from yarn_gpu.training._world_size_uses import Uses


def attach(rank=0, world_size=1, step=0, total_steps=None):
    """A rank that keeps its place, as one does that has begun to train."""
    run = Run()
    run.step, run.total_steps = step, total_steps
    run._current_placement = lambda: Placement(rank, world_size, 0, 1)
    return run


def whole(size, **keys):
    return [indices for _, indices in attach().batches(size, **keys)]


def test_the_order_is_fixed_for_good():
    """Stored jobs resume into it. These values were the same on Python 3.8 and 3.13."""
    assert whole(10, global_batch=4, epochs=1, seed=7) == [[0, 7, 6, 9], [2, 1, 4, 8], [3, 5, 0, 7]]
    _, indices = next(attach(step=10**7).batches(10**9, global_batch=256))
    assert indices[:3] == [815642170, 402283112, 473692683]


@given(st.integers(1, 150), st.integers(1, 40), st.integers(-5, 5))
def test_an_epoch_has_every_item_and_only_full_batches(size, batch, seed):
    batches, steps = whole(size, global_batch=batch, epochs=2, seed=seed), -(-size // batch)
    assert [len(each) for each in batches] == [batch] * 2 * steps
    for epoch in (batches[:steps], batches[steps:]):
        assert sorted(list(itertools.chain(*epoch))[:size]) == list(range(size))
    assert {len(set(each)) for each in batches} == {min(size, batch)}


@given(st.integers(2, 9), st.integers(0, 15))
def test_a_resume_at_any_step_and_world_size_gets_the_same_batches(world_size, step):
    keys = {"global_batch": 9, "epochs": 3}
    ranks = [dict(attach(r, world_size, step).batches(40, **keys)) for r in range(world_size)]
    assert all(list(rank) == list(range(step + 1, 16)) for rank in ranks)
    for number, expected in list(enumerate(whole(40, **keys), 1))[step:]:
        shares = [rank[number] for rank in ranks]
        assert list(itertools.chain(*shares)) == expected
        assert {len(share) for share in shares} <= {9 // world_size, -(-9 // world_size)}


def test_all_orders_are_about_equally_likely():
    orders = collections.Counter(map(tuple, whole(4, global_batch=4, epochs=1200)))
    # With 23 degrees of freedom, chance exceeds 50 once in a thousand times.
    assert (len(orders), sum((n - 50) ** 2 / 50 for n in orders.values()) < 50) == (24, True)
    assert whole(99, global_batch=9, epochs=1) != whole(99, global_batch=9, epochs=1, seed=1)


def test_a_batch_of_a_billion_items_is_spread_over_them_and_needs_no_memory():
    tracemalloc.start()
    _, indices = next(attach(step=5 * 10**6).batches(10**9, global_batch=1000, epochs=10))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20
    for tenths in ([i // 10**8 for i in indices], [i % 10 for i in indices]):
        assert all(60 < tenths.count(tenth) < 140 for tenth in range(10))


def test_the_steps_end_with_the_epochs_or_the_total_and_the_last_is_saved():
    run = attach()
    due = [run.step_done(step) for step, _ in run.batches(10, global_batch=4, epochs=2)]
    assert (due, run.total_steps) == ([False] * 5 + [True], 6)
    for epochs, steps in ((None, 4), (1, 3), (2, 4)):
        assert len(list(attach(total_steps=4).batches(10, global_batch=4, epochs=epochs))) == steps
    assert len(list(itertools.islice(attach().batches(10, global_batch=4), 50))) == 50


def test_uneven_shares_are_announced_once_and_an_empty_share_fails_on_every_rank(capsys):
    for rank in range(3):
        list(attach(rank, 3).batches(99, global_batch=9, epochs=1))
        list(attach(rank, 3).batches(99, global_batch=8, epochs=1))
        with pytest.raises(ValueError, match="some of the 3 ranks would get no item"):
            next(attach(rank, 3).batches(99, global_batch=2))
    [warning] = capsys.readouterr().err.splitlines()
    assert "len(indices) * run.world_size / 8" in warning


def test_batches_that_would_train_nothing_by_mistake_are_refused(monkeypatch):
    run = attach()
    for step, _ in run.batches(10, global_batch=4, epochs=1):
        run.step_done(step)
    with pytest.raises(ValueError, match="once for all epochs"):
        run.batches(10, global_batch=4, epochs=1, seed=1)
    # The retry resumes after the first epoch, and must not succeed with the others undone.
    run = attach(step=3)
    assert list(run.batches(10, global_batch=4, epochs=1)) == []
    with pytest.raises(ValueError, match="once for all epochs"):
        run.batches(10, global_batch=4, epochs=1, seed=1)
    run = attach(step=7, total_steps=9)
    stages = [list(run.batches(10, global_batch=4, epochs=end)) for end in (1, 2, 3)]
    assert list(map(len, stages)) == [0, 0, 2]
    monkeypatch.setenv("YARN_GPU_RESUME_ORIGIN", "another job")
    with pytest.raises(RuntimeError, match="is at step 9, and this job ends at step 3"):
        attach(step=9).batches(10, global_batch=4, epochs=1)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"size": 0}, "number of items must be at least 1, not 0"),
        ({"size": [1, 2]}, "number of items must be an int, not a list"),
        ({"global_batch": "256"}, "global_batch must be an int, not a str"),
        ({"global_batch": -1}, "global_batch must be at least 1"),
        ({"epochs": 1.5}, "epochs must be an int, not a float"),
        ({"seed": None}, "seed must be an int"),
    ],
)
def test_bad_arguments_are_named_at_the_call(keys, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attach().batches(**{"size": 10, "global_batch": 2, **keys})


@given(st.lists(st.integers(-99, 99), min_size=1, max_size=30), st.integers(1, 12), st.data())
def test_weighted_mean_losses_give_the_same_gradient_at_any_world_size(gradients, batch, data):
    """DDP averages over the ranks. `gradients` has that of each item."""

    def averaged(world_size):
        ranks = (attach(rank, world_size) for rank in range(world_size))
        shares = [next(run.batches(len(gradients), global_batch=batch))[1] for run in ranks]
        means = [Fraction(sum(gradients[i] for i in share), len(share)) for share in shares]
        weights = [Fraction(len(share) * world_size, batch) for share in shares]
        return sum(map(operator.mul, means, weights)) / world_size

    assert averaged(data.draw(st.integers(1, batch))) == averaged(1)


@pytest.mark.parametrize(
    ("batch", "weights_loss", "usable", "why"),
    [
        (24, False, [1, 2, 3, 4], ""),
        (16, True, [1, 2, 3, 4], ""),
        (16, False, [1, 2, 4], "only on 1, 2 or 4 workers, because other numbers of ranks would"),
        (18, False, [4], "len(indices) * run.world_size / 18"),
        (5, True, [1, 2], "each rank needs at least one of the 5 items"),
    ],
)
def test_an_elastic_job_uses_only_the_sizes_with_the_same_gradient(
    monkeypatch, tmp_path, batch, weights_loss, usable, why
):
    """It has two ranks on each of up to four workers."""
    workers, reports = usable[0], tmp_path / "reports"
    job = ElasticJob(workers, 1, 4, "", False, str(reports))
    monkeypatch.setenv(ELASTIC_VARIABLE, json.dumps(job))
    monkeypatch.setattr(_batches, "world_size_uses", lambda: Uses("here" if weights_loss else ""))
    next(attach(0, 2 * workers).batches(99, global_batch=batch))
    reported, warning = json.loads(reports.read_text())
    assert (reported, why in warning, bool(warning)) == (usable, True, bool(why))


def test_a_resume_notices_other_arguments(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("YARN_GPU_CHECKPOINT_DIR", str(tmp_path))
    run = Run()
    run.batches(10, global_batch=4, epochs=1)
    run.batches(20, global_batch=4)
    run.step_done(5)
    with run.checkpoint() as folder:
        monkeypatch.setenv("YARN_GPU_RESUME_FROM", str(folder))

    def resume(size=20, **keys):
        run = Run()
        # This call has no steps left, so it may change.
        run.batches(11, global_batch=4, epochs=1)
        run.total_steps = None
        return next(run.batches(size, **{"global_batch": 4, **keys}))[0]

    assert (resume(), capsys.readouterr().err) == (6, "")
    with pytest.raises(ValueError, match="size was 20 and is now 21, so step 5 means another"):
        resume(21)
    with pytest.raises(ValueError, match="global_batch was 4 and is now 2"):
        resume(global_batch=2)
    assert resume(seed=1) == 6
    assert "seed was 0 and is now 1" in capsys.readouterr().err
