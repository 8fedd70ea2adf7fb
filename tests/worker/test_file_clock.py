from types import SimpleNamespace

import pytest

from yarn_gpu.worker.files import file_clock
from yarn_gpu.worker.files.file_clock import FileClock
from yarn_gpu.worker.files.folders import Found

START_S = 1_000_000


@pytest.fixture
def host(monkeypatch):
    host = SimpleNamespace(up_s=0, step_s=0)
    host.monotonic_s = lambda: host.up_s
    host.wall_s = lambda: START_S + host.up_s + host.step_s
    # These tests let time pass without ticks, and mean no pause by it.
    monkeypatch.setattr(file_clock.clocks.AwakeClock, "now_s", lambda _: host.up_s)
    return host


def written(at_s):
    return Found(0o100644, 1, at_s * 10**9, at_s * 10**9)


def test_without_a_step_files_keep_their_times(host):
    clock = FileClock({}, host)
    host.up_s = 5
    state = {"work/model.pt": written(host.wall_s())}
    assert clock.steady_state(state) == state
    assert clock.now_s() == host.wall_s()


@pytest.mark.parametrize("step_s", [7200, -7200, 30, -30])
def test_files_from_both_sides_of_a_step_get_their_true_times(host, step_s):
    clock, state = FileClock({}, host), {}
    for host.up_s, host.step_s in [(1, 0), (2, step_s)]:
        state[f"work/{host.up_s}.pt"] = written(host.wall_s())
    right = {f"work/{up_s}.pt": written(START_S + up_s) for up_s in (1, 2)}
    for host.up_s in (3, 40, 8000):
        assert clock.steady_state(dict(state)) == right
        assert clock.now_s() == START_S + host.up_s


def test_restored_files_from_the_future_are_old_and_stay_in_order(host):
    restored = {"work/a.pt": written(START_S + 500), "work/b.pt": written(START_S + 600)}
    steady = FileClock(restored, host).steady_state(restored)
    assert steady["work/a.pt"].modified_ns < steady["work/b.pt"].modified_ns < START_S * 10**9
