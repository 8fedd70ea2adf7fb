"""Which step a value gets, from `run.log` and from patterns."""

import asyncio
import math
import re
from fractions import Fraction

import pytest
import yaml
from harness import ROOT

from yarn_gpu.errors import BadInputError
from yarn_gpu.spec import JobSpec
from yarn_gpu.training import Run
from yarn_gpu.v1.checkpoint_pb2 import Progress
from yarn_gpu.worker.metrics.patterns import Patterns
from yarn_gpu.worker.metrics.recorder import LoggedSteps

CAFFE = """\
max_iter: 10000
I0412 09:15:02.101233  7361 solver.cpp:330] Iteration 0, Testing net (#0)
I0412 09:15:02.933901  7361 solver.cpp:397]     Test net output #0: accuracy = 0.0941
I0412 09:15:02.933950  7361 solver.cpp:397]     Test net output #1: loss = 2.35 (* 1 = 2.35 loss)
I0412 09:15:02.951007  7361 solver.cpp:218] Iteration 0 (0 iter/s, 0.85s/100 iters), loss = 2.3411
I0412 09:15:02.951040  7361 solver.cpp:237]     Train net output #0: loss = 2.34 (* 1 = 2.34 loss)
I0412 09:15:02.951062  7361 sgd_solver.cpp:105] Iteration 0, lr = 0.01
I0412 09:15:04.120544  7361 solver.cpp:228] Iteration 100, loss = -nan
I0412 09:15:04.120590  7361 sgd_solver.cpp:105] Iteration 100, lr = 9.92565e-05
I0412 09:15:08.800107  7361 solver.cpp:330] Iteration 500, Testing net (#0)
I0412 09:15:09.602316  7361 solver.cpp:397]     Test net output #0: accuracy = 0.9729
"""


class Heard:
    """Stands where a recorder would."""

    def __init__(self):
        self.series, self.notes, self.progress = {}, [], Progress()
        self.steps = LoggedSteps()

    def show(self, source, name, value):
        self.progress.metrics[name] = value

    def add(self, source, name, points):
        self.series.setdefault(name, {}).update(zip(points.steps, points.values, strict=True))


def matched(patterns, text, last_steps=None):
    heard = Heard()

    async def attempt():
        matching = Patterns(patterns, heard, heard.notes.append, last_steps)
        for line in text.splitlines():
            matching.hear(0, line)
        await matching.close()

    asyncio.run(attempt())
    return heard


def test_the_manuals_patterns_read_caffes_log():
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/metrics.md").read_text(), re.DOTALL)
    (spec,) = (yaml.safe_load(block) for block in blocks if "caffe" in block)
    heard = matched(spec["metrics"], CAFFE)
    assert math.isnan(heard.series["loss"].pop(100))
    assert heard.series == {
        "accuracy": {0: 0.0941, 500: 0.9729},
        "test_loss": {0: 2.35},
        "loss": {0: 2.3411},
        "lr": {0: 0.01, 100: 9.92565e-05},
    }
    assert (heard.progress.total_steps, heard.notes) == (10000, [])


def test_colours_and_punctuation_are_no_part_of_a_number_and_words_are_noted_once():
    text = "step 1,200: acc \x1b[32m93.5%\x1b[0m\nstep 1,300: acc n/a\nacc n/a\nacc inf,"
    heard = matched([r"step (?P<step>\S+)", r"acc (?P<acc>\S+)"], text)
    assert heard.series == {"acc": {1200: 93.5, 1300: math.inf}}
    assert heard.notes == ["Under `metrics`, acc matched 'n/a', not a number."]
    heard = matched([r"step (?P<step>\S+)", r"acc (?P<acc>\S+)"], "step 7| acc 0.5|")
    assert heard.series == {"acc": {7: 0.5}}


def test_a_later_attempt_does_not_start_its_curves_over():
    loss = r"loss (?P<loss>\S+)"
    heard = matched([loss, r"step (?P<step>\d+)"], "loss 4\nstep 50\nstep 60 loss 3", dict)
    assert heard.series == {"loss": {50: 4, 60: 3}}
    assert matched([loss], "loss 4\nloss 3", lambda: {"loss": 7}).series == {"loss": {8: 4, 9: 3}}


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"metrics": ["(?P<loss>"]}, r"metrics\[0\]: is not one of Python's regular"),
        ({"metrics": ["(?<loss>.)"]}, r"metrics\[0\]: is not one of Python's regular"),
        ({"metrics": ["(?P<a>.)", "loss (.*)"]}, r"metrics\[1\]: has no named group"),
        ({"metrics": ["(?P<a>.{99999999999999999999})"]}, "too large"),
        ({"metrics": ["(?P<a>.)"] * 21}, "the limit is 20"),
        ({"metrics": ["(?P<a>" + "[a-\uffff]" * 9 + ")"]}, "ranges of characters"),
        *(({"output_dir": path}, "inside workdir") for path in (".", "/tmp", "a/../..", "~/a")),
    ],
)
def test_bad_keys_are_refused(keys, said):
    with pytest.raises(BadInputError, match=said):
        JobSpec(command="true", **keys)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("YARN_GPU_CHECKPOINT_DIR", str(tmp_path))
    run = Run()
    run.rows = []
    run._worker.record = lambda rows: run.rows.extend((step, dict(row)) for step, _, row in rows)
    return run


def test_a_value_belongs_to_the_next_step_or_at_a_save_or_the_end_to_the_last(run):
    run.step_done(5)
    run.log(loss=9)
    run.log(loss=8)
    run.step_done(10)
    run.log(score=1)
    with run.checkpoint():
        pass
    run.log(step=3, other=2)
    run.step_done(20)
    run.log(score=7)
    run._report_at_exit()
    assert run.rows == [
        (10, {"loss": 8}),
        (10, {"score": 1}),
        (3, {"other": 2}),
        (20, {"score": 7}),
    ]


def saved_metrics(run):
    saved = {}
    run._worker.end = lambda metrics, *_: saved.update(metrics)
    with run.checkpoint():
        pass
    return saved


class OnAGpu(float):
    is_cpu = False


@pytest.mark.parametrize("step", [-1, 7.5, math.inf, 1e30, 3, OnAGpu(7)])
def test_a_step_that_cannot_place_a_point_is_an_ordinary_metric(run, step):
    run.log(step=5, loss=2)
    run.step_done(5)
    run.log(step=step, loss=1)
    run.step_done(6)
    assert saved_metrics(run) == {"loss": 1, "step": step}
    assert run.rows == [(5, {"loss": 2}), (6, {"loss": 1, "step": step})]


@pytest.mark.parametrize("step", [7, 7.0, Fraction(7)])
def test_a_save_knows_the_step_and_the_newest_values(run, step):
    run.log(loss=2)
    run.log(step=step, loss=1)
    assert saved_metrics(run) == {"loss": 1, "step": 7}
    assert (7, {"loss": 1}) in run.rows


def test_a_count_within_an_epoch_replaces_no_point(run, monkeypatch, tmp_path):
    for batch in (0, 1, 2) * 3:
        run.log(step=batch, loss=1)
    run._report_at_exit()
    assert [step for step, _ in run.rows] == list(range(9))
    monkeypatch.setenv("YARN_GPU_RESUME_FROM", str(tmp_path / "step-500"))
    resumed = Run()
    resumed._worker.record = lambda rows: run.rows.extend(rows)
    resumed.log(step=0, loss=1)
    resumed.step_done(501)
    assert run.rows[-1][0] == 501


def test_a_script_that_never_says_its_steps_has_its_values_counted(run):
    for loss in (5, 4, 3):
        run.log(loss=loss)
    run._report_at_exit()
    assert run.rows == [(1, {"loss": 5}), (2, {"loss": 4}), (3, {"loss": 3})]


def test_tensors_are_read_together_and_not_at_each_step(run, monkeypatch):
    reads, now_s = [], [100.0]
    monkeypatch.setattr("time.monotonic", lambda: now_s[0])

    class Tensor:
        detach = clone = lambda self: self

        def __float__(self):
            reads.append(now_s[0])
            return 1.0

    for step in range(1, 21):
        run.log(loss=Tensor())
        run.step_done(step)
        now_s[0] += 0.125
    assert sorted(set(reads)) == [100, 101, 102]
    assert [step for step, _ in run.rows] == list(range(1, 18))


def test_points_are_sent_although_the_script_has_stopped_logging(run, monkeypatch):
    for step, now_s in [(1, 100), (2, 100.1), (3, 100.2), (4, 102)]:
        monkeypatch.setattr("time.monotonic", lambda now_s=now_s: now_s)
        if step < 4:
            run.log(loss=step)
        run.step_done(step)
    assert [step for step, _ in run.rows] == [1, 2, 3]
