import collections
import itertools
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from yarn_gpu.training import Run
from yarn_gpu.training._placement import Placement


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
