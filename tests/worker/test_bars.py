"""One pattern takes the step from a progress bar, and another takes the loss from other lines."""

import asyncio
import importlib.util
import itertools

import pytest
from harness import need
from hypothesis import given, settings
from hypothesis import strategies as st

from yarn_gpu.storage.job_folder import JobFolder
from yarn_gpu.storage.metrics.curves import Cache, Curves
from yarn_gpu.v1.checkpoint_pb2 import Progress
from yarn_gpu.worker.logs.bars import BarOrder
from yarn_gpu.worker.logs.log import Log
from yarn_gpu.worker.logs.output import ProcessOutput
from yarn_gpu.worker.metrics.patterns import Patterns
from yarn_gpu.worker.metrics.recorder import Recorder

PATTERNS = [r"\| (?P<step>\d+)/(?P<total_steps>\d+) \[", r"\{'loss': '?(?P<loss>[^',}]+)"]
WIPE = "\r" + " " * 30 + "\r"

# It prints as the Hugging Face Trainer does, with pauses that spread its writes over many reads.
BY_HAND = r"""
    import sys, time
    for step in range(1, 201):
        time.sleep(0.01)
        sys.stderr.write(f"\r{step // 2:3d}%|#####| {step}/200 [00:01<00:03, 50it/s]")
        if step % 10 == 0:
            time.sleep(0.01)
            sys.stderr.write("\r" + " " * 50 + "\r")
            print({"loss": step / 1000, "epoch": step / 200})
            time.sleep(0.01)
            sys.stderr.write(f"\r{step // 2:3d}%|#####| {step}/200 [00:01<00:03, 50it/s]")
    sys.stderr.write("\n")
"""

# Far more steps pass than the bar draws.
WITH_TQDM = """
    import time, tqdm
    with tqdm.tqdm(total=200) as bar:
        for step in range(1, 201):
            time.sleep(0.002)
            bar.update()
            if step % 10 == 0:
                # Every other value comes from an evaluation, which has a bar of its own.
                inner = tqdm.tqdm(total=8, leave=False, disable=step % 20 == 0)
                inner.update(8)
                bar.write(str({"loss": step / 1000, "epoch": step / 200}))
                inner.close()
    for _ in tqdm.trange(8):
        pass
    print({"loss": 0.2})
"""


@pytest.mark.slow
@pytest.mark.parametrize("script", [BY_HAND, WITH_TQDM], ids=["by hand", "tqdm"])
def test_each_loss_lands_at_its_own_step(cluster, script):
    if script is WITH_TQDM:
        need(importlib.util.find_spec("tqdm"), "tqdm")
    job = cluster.submit("python train.py", {"train.py": script}, metrics=PATTERNS)
    assert cluster.succeeds(job)["progress"]["step"] == 200
    (loss,) = cluster.client.thinned_metrics(job).series
    assert list(loss.steps) == list(range(10, 201, 10))
    assert list(loss.values) == [step / 1000 for step in loss.steps]


def bar(step):
    return f"\r 5%|#| {step}/200 [00:01]"


def loss(value):
    return f"{{'loss': {value}}}\n"


def curves(tmp_path, reads, patterns=PATTERNS):
    """`reads` are what a worker gets from its rank's shim, each a stream and a text."""
    folder = JobFolder(str(tmp_path))

    async def attempt():
        log, progress = Log(folder.logs(1, 0), ()), Progress()
        recorder = Recorder(folder.store, 1, 0, progress)
        matching = Patterns(patterns, recorder, log.note, None)
        log.on_line = matching.hear
        output = ProcessOutput(log, 0)
        for stream, text in reads:
            await output.write(stream, text.encode())
        output.close()
        await matching.close()
        await asyncio.gather(recorder.close(), log.close())

    asyncio.run(attempt())
    stored = Curves(folder.store, Cache())
    stored.load()
    series = stored.series("loss", 1000)
    return dict(zip(series.steps, series.values, strict=True))


@settings(max_examples=500)
@given(st.lists(st.integers(0, 12), min_size=1, max_size=30))
def test_a_line_follows_its_own_redraw_however_the_shim_is_delayed(delays):
    """Before each of the shim's selects and reads, the rank makes some more of its writes."""
    writes = []
    for step in range(10, 101, 10):
        writes += [("stderr", text) for text in (bar(step - 3), WIPE[:-1], "\r")]
        writes += [("stdout", f"loss {step}"), ("stdout", "\n"), ("stderr", bar(step))]
    pipes, rests = {"stdout": "", "stderr": ""}, {"stdout": "", "stderr": ""}
    turns, heard = itertools.cycle([*delays, 1]), []

    def let_rank_write():
        for _ in range(min(next(turns), len(writes))):
            stream, text = writes.pop(0)
            pipes[stream] += text

    async def relay():
        order = BarOrder(lambda text, _: heard.append(text))
        order.write("stderr", bar(0) + "\n")
        while writes or any(pipes.values()):
            let_rank_write()
            for stream in [stream for stream in pipes if pipes[stream]]:
                let_rank_write()
                text, pipes[stream] = rests[stream] + pipes[stream], ""
                order.write(stream, text)
                rest = text.rpartition("\n")[2]
                rests[stream] = rest[rest.rfind("\r", 0, -1) + 1 :]
        order.flush()

    asyncio.run(relay())
    pairs = [pair for pair in itertools.pairwise(heard) if pair[1].startswith("loss")]
    assert pairs == [(bar(step)[1:], f"loss {step}") for step in range(10, 101, 10)]


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_the_bar_and_the_lines_may_share_a_stream(tmp_path, stream):
    text = "".join(bar(step - 3) + WIPE + loss(step) + bar(step) for step in (10, 20))
    assert curves(tmp_path, [(stream, text)]) == {10: 10, 20: 20}


@pytest.mark.parametrize("inner_first", [False, True])
@pytest.mark.parametrize("in_one_read", [False, True])
def test_the_bar_of_an_evaluation_gives_no_step(tmp_path, inner_first, in_one_read):
    def both(outer, inner):
        below = ["\n", *inner, "\x1b[A"]
        writes = below + outer if inner_first else outer + below
        return [("stderr", text) for text in (["".join(writes)] if in_one_read else writes)]

    reads, evaluation, wipe = [], ["\r|#| 8/8 [00:01]"], [WIPE[:-1], "\r"]
    for step in (50, 100):
        reads += [("stderr", bar(step - 3)), *both([], evaluation), *both(wipe, wipe)]
        reads += [("stdout", loss(step)), *both([bar(step)], evaluation), *both([], wipe)]
    assert curves(tmp_path, reads) == {50: 50, 100: 100}


def test_a_line_with_no_wipe_takes_no_other_lines_place(tmp_path):
    reads = [("stderr", bar(1)), ("stdout", "hello\n"), ("stderr", bar(2))]
    for step in (10, 20):
        reads += [("stdout", loss(step)), ("stderr", WIPE + bar(step) + bar(step + 1))]
    assert curves(tmp_path, reads) == {10: 10, 20: 20}


def test_values_printed_between_two_redraws_are_spread_over_the_steps_between(tmp_path):
    reads = []
    for step in range(8):
        reads += [("stderr", bar(step))] * (step % 4 == 0) + [("stdout", loss(step))]
    assert curves(tmp_path, [*reads, ("stderr", bar(8) + "\n")]) == {n: n for n in range(8)}


def test_of_more_values_than_steps_each_step_keeps_its_last(tmp_path):
    reads = [("stderr", bar(1)), ("stdout", loss(5) + loss(4) + loss(3)), ("stderr", bar(2))]
    assert curves(tmp_path, [*reads, ("stdout", loss(2) + loss(1))]) == {1: 3, 2: 1}


def test_a_value_on_a_bar_is_counted_once_for_each_redraw(tmp_path):
    reads = [
        ("stdout", text) for text in ("\rloss 5", "\rloss 4\rloss 3", "\r", "\n", "loss 2\r\n")
    ]
    assert curves(tmp_path, reads, [r"loss (?P<loss>\S+)"]) == {1: 5, 2: 4, 3: 3, 4: 2}


def test_a_line_is_passed_on_although_the_bar_is_never_drawn_again():
    async def listen():
        heard = asyncio.Queue()
        order = BarOrder(lambda text, _: heard.put_nowait(text))
        order.write("stderr", "\r1/2" + WIPE)
        order.write("stdout", "the end\n")
        return [await heard.get(), await heard.get()]

    assert asyncio.run(listen()) == ["1/2", "the end"]
