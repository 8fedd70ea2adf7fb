"""From a worker's points, through the job folder, to the curves that are served."""

import asyncio
import math
from array import array

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from yarn_gpu.storage.metrics import files, limits
from yarn_gpu.storage.metrics.curves import Cache, Curves
from yarn_gpu.storage.metrics.points import Points, thinned
from yarn_gpu.storage.store import OutageError, open_store
from yarn_gpu.training import _run
from yarn_gpu.v1.checkpoint_pb2 import Progress
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu.v1.metric_pb2 import GetMetricsRequest
from yarn_gpu.worker.logs import backlog
from yarn_gpu.worker.metrics import recorder as recorder_module
from yarn_gpu.worker.metrics.recorder import Recorder
from yarn_gpu_scheduler.api.metrics import MetricsApi
from yarn_gpu_scheduler.files.stores import Stores

RANK_0 = (0, False)


@pytest.fixture
def store(tmp_path):
    return open_store(str(tmp_path))


def points(steps, values=None):
    values = array("d", steps if values is None else values)
    return Points(array("Q", steps), values, array("d", bytes(8 * len(values))))


def put(store, series, attempt=1, worker=0, start=0):
    end = start + sum(map(len, series.values()))
    file = files.File(attempt, worker, start, end, files.digest_of(series))
    store.create(file.path, files.encode(series))
    return file


def loaded(store):
    curves = Curves(store, Cache())
    curves.load()
    return curves


def exported(store, name):
    pieces = loaded(store).export(name)
    return [row for p in pieces for row in zip(p.steps, p.values, p.attempts, strict=True)]


def test_the_library_repeats_the_limits_rightly():
    assert _run.MAX_METRICS == limits.MAX_METRICS
    assert _run.MAX_NAME_CHARACTERS == limits.MAX_NAME_CHARACTERS


def test_a_file_of_the_first_format_is_read(store):
    point = bytes.fromhex("0700000000000000 000000000000e03f 000000000000f03f")
    content = b'{"format":1,"series":[["loss",1,1]]}\n' + 2 * point
    store.create("metrics/2-0-0-1-0123456789abcdef.points", content)
    series = loaded(store).series("loss", 10)
    assert (series.steps, series.values, series.times, series.attempts) == ([7], [0.5], [1], [2])


batches = st.lists(st.lists(st.integers(0, 40), min_size=1, max_size=9), min_size=1, max_size=6)


@given(st.lists(batches, min_size=1, max_size=3))
@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_what_is_logged_later_replaces_from_its_step_on(tmp_path_factory, monkeypatch, attempts):
    monkeypatch.setattr(recorder_module, "PIECE_POINTS", 4)
    monkeypatch.setattr(recorder_module, "SEGMENT_POINTS", 16)
    monkeypatch.setattr("os.fsync", lambda _: None)
    store, wanted = open_store(str(tmp_path_factory.mktemp("job"))), []

    async def attempt(number, batches):
        recorder = Recorder(store, number, 0, Progress())
        for steps in batches:
            values = [1000 * number + index for index in range(len(steps))]
            for step, value in zip(steps, values, strict=True):
                wanted[:] = [*(row for row in wanted if row[0] < step), (step, value, number)]
            recorder.add(RANK_0, "loss", points(steps, values))
            while recorder.loss:
                recorder.store_soon()
                await asyncio.sleep(0.001)
            assert exported(store, "loss") == wanted
        await recorder.close()

    for number, each in enumerate(attempts, 1):
        asyncio.run(attempt(number, each))
    series = loaded(store).series("loss", 1000)
    assert list(zip(series.steps, series.values, series.attempts, strict=True)) == wanted
    assert series.total_points == len(wanted)
    names = store.names("metrics")
    assert len(names) == len(files.current_files(names))


@given(st.lists(st.floats(), min_size=1, max_size=200), st.integers(5, 30))
def test_thinning_keeps_the_ends_the_extremes_and_what_is_not_finite(values, most):
    thin = thinned(points(range(len(values)), values), most)
    assert len(thin) <= most
    assert (thin.steps[0], thin.steps[-1]) == (0, len(values) - 1)
    finite, kept = ([v for v in each if math.isfinite(v)] for each in (values, thin.values))
    assert not finite or (min(kept), max(kept)) == (min(finite), max(finite))
    assert (len(finite) < len(values)) == (len(kept) < len(thin))


def test_a_million_points_are_drawn_from_summaries_with_their_spikes(store, monkeypatch):
    whole = points(range(1_000_000), [1] * 1_000_000)
    odd = {1234: 50, 500_001: -3, 777_777: math.inf}
    for step, value in odd.items():
        whole.values[step] = value
    for start in range(0, len(whole), size := recorder_module.SEGMENT_POINTS):
        put(store, {"loss": whole[start : start + size]}, start=start)
    close_up = loaded(store).series("loss", 1000, 500_000, 500_099)
    assert (close_up.steps, close_up.total_points) == (list(range(500_000, 500_100)), 100)
    monkeypatch.setattr(files, "read_points", lambda _: pytest.fail("a file was read whole"))
    series = loaded(store).series("loss", 1000)
    assert 250 < len(series.steps) <= 1000
    assert series.total_points == 1_000_000
    assert {s: v for s, v in zip(series.steps, series.values, strict=True) if v != 1} == odd


def test_the_lowest_rank_and_the_lowest_worker_speak_for_a_name(store):
    progress = Progress()

    async def first_worker():
        recorder = Recorder(store, 1, 0, progress)
        for rank in (1, 0, 1):
            recorder.add((rank, False), "loss", points([1, 2], [rank, rank]))
            recorder.show((rank, False), "loss", rank)
        await recorder.close()

    asyncio.run(first_worker())
    put(store, {"loss": points([1, 2, 3]), "own": points([3])}, worker=1)
    assert exported(store, "loss") == [(1, 0, 1), (2, 0, 1)]
    assert (exported(store, "own"), progress.metrics) == ([(3, 3, 1)], {"loss": 0})


@pytest.mark.parametrize(("room", "kept"), [(1 << 20, 6), (0, 3)])
def test_points_outlast_an_outage_and_those_that_do_not_fit_are_counted(
    store, monkeypatch, tmp_path, room, kept
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(backlog, "MAX_BYTES", room)
    monkeypatch.setattr(recorder_module, "STORE_EVERY_S", 0.001)
    monkeypatch.setattr(recorder_module, "_MAX_POINTS", 3)
    create = store.create

    def lose_the_reply(path, data):
        create(path, data)
        raise OutageError("no answer")

    async def attempt():
        recorder = Recorder(store, 1, 0, Progress())
        store.create = lose_the_reply
        recorder.add(RANK_0, "loss", points([1, 2]))
        while "no answer" not in recorder.loss:
            await asyncio.sleep(0.001)
        recorder.add(RANK_0, "loss", points([3]))
        recorder.add(RANK_0, "loss", points([4, 5, 6]))
        store.create = create
        await recorder.close()
        return recorder.loss

    assert asyncio.run(attempt()).partition(" of ")[0] == ("" if room else "lost 3 points")
    assert [step for step, *_ in exported(store, "loss")] == list(range(1, kept + 1))
    assert len(store.names("metrics")) == 1 + bool(room)


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"[" * 100_000,
        b'{"format":2,"series":[]}\n',
        b'{"format":1,"series":[["a",500000,1],["b",500000,1]]}\n',
        b'{"format":1,"series":[["a",2,2]]}\n' + bytes(30),
    ],
)
def test_a_damaged_file_is_named_and_hides_no_other(store, content):
    put(store, {"loss": points([1, 2])})
    store.create(path := files.File(2, 0, 0, 1, "0" * 16).path, content)
    curves = loaded(store)
    assert curves.series("loss", 10).steps == [1, 2]
    assert [path in warning for warning in curves.warnings] == [True]


def test_a_poll_is_unchanged_until_points_come_and_an_export_outlives_a_rewrite(store):
    api, task = MetricsApi(None, Stores()), Task(folder=store.url)
    old = put(store, {"a": points(range(1000)), "b": points(range(1000))})
    pieces = api._export(task, [])
    assert next(pieces).name == "a"
    request = GetMetricsRequest(known_version=api._get(task, GetMetricsRequest()).version)
    assert api._get(task, request).unchanged
    put(store, {"a": points(range(1001)), "b": points(range(1001))})
    store.remove(old.path)
    api._cache._entries.clear()
    assert [(piece.name, len(piece.steps)) for piece in pieces] == [("a", 1), ("b", 1001)]
    assert [series.total_points for series in api._get(task, request).series] == [1001, 1001]


def test_many_short_attempts_are_not_all_held_at_once(store, monkeypatch):
    for attempt in range(50):
        steps = range(100 * attempt, 100 * attempt + 101)
        put(store, {"loss": points(steps, [step == 4321 for step in steps])}, attempt + 1)
    held = []
    monkeypatch.setattr(
        "yarn_gpu.storage.metrics.curves.thinned",
        lambda given, most: held.append(len(given)) or thinned(given, most),
    )
    series = loaded(store).series("loss", 100)
    assert max(held) < 2000
    assert (series.total_points, series.steps[list(series.values).index(1)]) == (5001, 4321)
