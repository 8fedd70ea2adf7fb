"""A step of the wall clock, or a pause of the node, is no rest between two saves."""

import stat
from types import SimpleNamespace

import pytest

from yarn_gpu.worker.files import file_clock
from yarn_gpu.worker.files.folders import Found
from yarn_gpu.worker.files.save_detector import QUIET_S, SaveDetector


class Node:
    def __init__(self):
        self.wall_s, self.up_s, self.state = 1_800_000_000.0, 500.0, {}
        system = SimpleNamespace(wall_s=lambda: self.wall_s, monotonic_s=lambda: self.up_s)
        self.clock = file_clock.FileClock({}, system)
        self.detector = SaveDetector({}, "", str, alone=True, steady_ns=self.clock.steady_ns)

    def pause(self, seconds):
        self.wall_s += seconds
        self.up_s += seconds

    def step(self, seconds):
        self.wall_s += seconds

    def run(self, seconds):
        for _ in range(round(seconds * 4)):
            self.pause(0.25)
            self.clock.now_s()

    def write(self, name):
        at_ns = int(self.wall_s * 1e9)
        self.state = self.state | {f"work/{name}": Found(stat.S_IFREG, 10, at_ns, at_ns)}

    def is_between_saves(self):
        now_s = self.clock.now_s()
        self.detector.look(self.clock.steady_state(self.state), {}, now_s)
        return self.detector.is_between_saves()


@pytest.mark.parametrize(
    ("event", "seconds"), [("pause", 9), ("pause", 30), ("step", 7200), ("step", -7200)]
)
@pytest.mark.parametrize("written", ["and seen before", "before", "just after"])
def test_a_save_ends_only_after_a_real_rest(event, seconds, written):
    node = Node()
    node.run(20)
    if written != "just after":
        node.write("model.pt")
    if written == "and seen before":
        assert not node.is_between_saves()
    getattr(node, event)(seconds)
    if written == "just after":
        node.write("model.pt")
    assert not node.is_between_saves()
    node.run(0.5)
    node.write("optimizer.pt")
    node.run(QUIET_S / 2)
    assert not node.is_between_saves()
    node.run(QUIET_S)
    assert node.is_between_saves()
