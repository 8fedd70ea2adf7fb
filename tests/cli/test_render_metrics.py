"""Charts, exports and status, as text and as pictures."""

import csv
import io
import math
import sys

import pytest
from google.protobuf.json_format import MessageToDict

from yarn_gpu.cli.render import charts, exports
from yarn_gpu.cli.render import checkpoints as render_checkpoints
from yarn_gpu.cli.render import jobs as render_jobs
from yarn_gpu.master.gang.eta import EtaEstimator
from yarn_gpu.v1.api_pb2 import ListCheckpointsResponse
from yarn_gpu.v1.checkpoint_pb2 import Progress
from yarn_gpu.v1.job_pb2 import Gpu, GpuUse, Job
from yarn_gpu.v1.metric_pb2 import Series
from yarn_gpu.worker.metrics import gpu_watch
from yarn_gpu_scheduler.core.model import jobs
from yarn_gpu_scheduler.engine import wire

AWKWARD = [[], [1], [2, 2], [math.nan], [0, -1, math.inf], [sys.float_info.max, -1e308, 5e-324]]


def series(values, name="loss"):
    ones = [1] * len(values)
    return Series(name=name, steps=range(len(values)), values=values, times=ones, attempts=ones)


def test_a_spike_is_drawn_where_it_is_and_jobs_differ_without_colour(monkeypatch):
    monkeypatch.setenv("COLUMNS", "54")
    spiky = series([100 if step == 20 else 0 for step in range(41)])
    curves = {"loss": {"a": spiky, "b": series([50] * 40 + [math.nan])}}
    title, top, *rows, a, b = charts.draw(curves, ["a", "b"], False)
    assert (title, top[:10].strip(), top[12:]) == ("loss", "100", " " * 20 + "*")
    assert "o" * 19 in rows[4]
    assert rows[-1].split() == ["step", "0", "40"]
    assert a.strip() == "* a: 0 at step 40, min 0, max 100"
    assert b.endswith("nan at step 40 is not drawn")


@pytest.mark.parametrize("log_scale", [False, True])
def test_any_values_and_any_names_can_be_drawn(log_scale):
    from yarn_gpu.cli.render import pictures

    label = "_job $\\frac$ \x1b[2J 学"
    curves = {f"$\\x\x07{n}$": {label: series(values)} for n, values in enumerate(AWKWARD)}
    assert all(line.isprintable() for line in charts.draw(curves, [label], log_scale))
    assert "_job $\\frac$ \\x1b[2J" in pictures.draw(curves, [label], log_scale, "svg").decode()


def test_status_has_every_metric_and_a_checkpoints_row_has_the_losses():
    metrics = dict.fromkeys([*"abcdefg", "loss"], 1)
    assert render_checkpoints.progress(Job(progress=Progress(metrics=metrics))).count("=1") == 8
    listing = ListCheckpointsResponse(checkpoints=[{"name": "step-1", "metrics": metrics}])
    assert (
        "loss=1 a=1 b=1 c=1 d=1 e=1 and 2 more" in render_checkpoints.checkpoint_table(listing)[1]
    )


def test_no_name_is_a_formula_in_csv(capsys):
    names = ["=1+1", " @x", "-a", 'a,"b"', "a;=1", "a\n=1", "val/loss"]
    exports.print_csv({"1-a": [series([-0.1], name) for name in names]})
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    wanted = ["'=1+1", "' @x", "'-a", 'a,"b"', "a;'=1", "a\\n=1", "val/loss"]
    assert [(row["metric"], row["value"]) for row in rows] == [(name, "-0.1") for name in wanted]


def test_the_time_left_leaves_out_start_up_and_stands_still_within_a_step():
    pace, progress = EtaEstimator(), Progress(total_steps=110)
    for step, now_s, left_s in [
        (0, 0, 0),
        (10, 500, 0),
        (20, 520, 180),
        (20, 521, 180),
        (110, 700, 0),
    ]:
        pace.follow(step, now_s)
        pace.estimate(progress)
        assert progress.time_left.seconds == left_s


def test_a_resumed_job_keeps_the_latest_of_what_it_has_not_logged_again():
    earlier = jobs.Progress(10, 20, {"loss": 2, "score": 0.9})
    assert jobs.Progress(11, 20, {"loss": 1}).after(earlier).metrics == {"loss": 1, "score": 0.9}


def test_status_flags_a_gpu_that_has_long_been_idle_but_not_one_that_is_unknown(monkeypatch):
    gpus = [Gpu(uuid=f"GPU-{n}", simulated=True, memory_mib=81920) for n in range(3)]
    watch, now_s = gpu_watch.GpuWatch(gpus), 0
    monkeypatch.setattr("time.monotonic", lambda: now_s)
    for now_s, loads in [(1000, (0, 0)), (1060, (90, 1)), (1119, (0, 0)), (1130, (0, 2))]:
        for (busy, used), load in zip(watch._gauges.values(), loads, strict=False):
            busy._reading, used._reading = (load, now_s), (2048, now_s)
        job = Job(id="1-a", groups=[{"workers": 1}], gpu_use=watch.latest())
        assert any(use.HasField("idle_for") for use in job.gpu_use) == (now_s == 1130)
    job.attempts.add().workers.add(node="gpu7", gpus=gpus)
    job.progress.time_left.seconds, job.time_limit.seconds = 7210, 3600
    shown = [" ".join(line.split()) for line in render_jobs.status(job)]
    assert "0 gpu7 1 2% 2.0 of 80.0 GiB idle for 2m" in shown
    assert "0 gpu7 0 0% 2.0 of 80.0 GiB" in shown
    assert any(line.startswith("Warning 1 of its 3 GPUs has been held but idle") for line in shown)
    assert "Time left about 2h, but its time_limit ends it in 1h" in shown


def test_a_masters_reading_cannot_spoil_a_list_of_jobs():
    use = GpuUse(uuid="GPU-1", busy_percent=0, idle_for={"seconds": 2**62, "nanos": -1})
    unknown_field = b"\x7a\x7f" + bytes(127)
    bounded = wire.bounded_use(GpuUse.FromString(use.SerializeToString() + unknown_field))
    assert MessageToDict(bounded) == {"uuid": "GPU-1", "busyPercent": 0, "idleFor": "10000000000s"}
    assert bounded.ByteSize() < 127
