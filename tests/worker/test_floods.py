import asyncio
import json
import re
import threading

import pytest

from yarn_gpu.worker.logs import backlog, output, rate_limit
from yarn_gpu.worker.logs import log as log_module
from yarn_gpu.worker.logs.log import Log
from yarn_gpu.worker.logs.output import ProcessOutput

NOTE = re.compile(r"yarn-gpu: ([\d,]+) lines and ([\d,]+) characters were dropped")


class Files:
    """Keeps the chunks in memory, and hangs while it is not `answering`."""

    def __init__(self):
        self.chunks = {}
        self.answering = threading.Event()
        self.answering.set()

    def write(self, start, data, *, replaces_bytes):
        self.answering.wait()
        self.chunks[start] = data

    @property
    def data(self):
        return b"".join(self.chunks.values())

    def texts(self, rank):
        lines = map(json.loads, self.data.splitlines())
        return [line["text"] for line in lines if line["rank"] == rank]


@pytest.fixture(autouse=True)
def _low_rate_limit(monkeypatch):
    monkeypatch.setattr(rate_limit, "BURST_BYTES", 1 << 18)
    monkeypatch.setattr(output, "_REST_PER_WORK", 0)
    monkeypatch.setattr(rate_limit, "BYTES_PER_S", 1 << 10)


def run(scenario):
    files = Files()

    async def main():
        log = Log(files, ())
        outputs = [ProcessOutput(log, rank) for rank in (0, 1)]
        await scenario(files, log, *outputs)
        for each in outputs:
            each.close()
        await log.close()

    asyncio.run(main())
    return files


@pytest.mark.parametrize(
    "piece", [b"y\n" * 32768, b"\n" * 65536, b"x" * 65536, b"\0" * 65536], ids=range(4)
)
def test_a_flood_is_cut_and_counted_and_its_end_and_its_neighbour_are_kept(piece):
    async def scenario(files, log, loud, quiet):
        for number in range(30):
            await loud.write("stdout", piece)
            await quiet.write("stdout", b"%d\n" % number)
        await loud.write("stderr", b"the error\n")
        await loud.write("stdout", piece)

    files = run(scenario)
    assert len(files.data) < 1 << 20
    assert files.texts(1) == [str(number) for number in range(30)]
    texts = files.texts(0)
    notes = [text for text in texts if text.startswith("yarn-gpu: ")]
    assert "Rank 0 prints more than the log takes" in notes[0]
    counts = [[int(n.replace(",", "")) for n in NOTE.match(note).groups()] for note in notes[1:]]
    lines, characters = map(sum, zip(*counts, strict=True))
    texts.remove("the error")
    kept = [text for text in texts if text not in notes]
    assert characters + sum(map(len, kept)) == 31 * len(piece.replace(b"\n", b""))
    assert b"\n" not in piece or lines + len(kept) == 31 * piece.count(b"\n")


def test_the_log_resumes_by_itself_and_has_a_lower_rate_past_its_quota(monkeypatch):
    monkeypatch.setattr(rate_limit, "MIN_PAUSE_S", 0.01)
    monkeypatch.setattr(rate_limit, "QUOTA_BYTES", 1 << 17)
    monkeypatch.setattr(rate_limit, "BYTES_PER_S_OVER_QUOTA", 7 << 10)

    async def scenario(files, log, loud, _):
        await loud.write("stdout", b"y\n" * 32768 + b"calm again\n")
        async with asyncio.timeout(30):
            while b"calm again" not in log.read(0)[1]:
                await asyncio.sleep(0.01)

    texts = run(scenario).texts(0)
    assert texts[-1] == "calm again"
    assert any("the log takes, 7KiB a second" in text for text in texts)


@pytest.mark.parametrize("room", [1 << 20, 3000])
def test_lines_wait_on_disk_for_a_store_that_hangs_and_a_loss_is_told(monkeypatch, tmp_path, room):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(log_module, "_MEMORY_BYTES", 1000)
    monkeypatch.setattr(log_module, "_CHUNK_BYTES", 200)
    monkeypatch.setattr(backlog, "MAX_BYTES", room)
    # With the smaller room, the long line does not fit, although the next ones would.
    texts = [str(number) * (1000 if number == 30 else 1) for number in range(100)]

    async def scenario(files, log, _, quiet):
        files.answering.clear()
        for text in texts:
            await quiet.write("stdout", f"{text}\n".encode())
        files.answering.set()

    files = run(scenario)
    kept = files.texts(1)
    if room > 3000:
        assert (kept, files.texts(None)) == (texts, [])
    else:
        note = "yarn-gpu: 70 lines were dropped while the job folder took none."
        assert (kept, files.texts(None)) == (texts[:30], [note])
