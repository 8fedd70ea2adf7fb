"""A log's last lines, and the pages before them."""

import asyncio
import random
from dataclasses import replace

import pytest
from past import engine_on, past_job, record

from yarn_gpu.errors import BadInputError
from yarn_gpu.storage.job_folder import JobFolder
from yarn_gpu.storage.log_files import Line, LogFiles, encode_line
from yarn_gpu.v1.api_pb2 import StreamLogsRequest
from yarn_gpu.v1.gang_pb2 import Output
from yarn_gpu_scheduler.api.logs import LogsApi
from yarn_gpu_scheduler.core.model.gangs import Group, slots_on
from yarn_gpu_scheduler.core.model.resources import Resources
from yarn_gpu_scheduler.files.stores import Stores


@pytest.fixture
def read(journal, tmp_path):
    """Of a job with 3 attempts of 2 workers. The second printed nothing, and the third runs."""
    job, live, chance = past_job(1), {}, random.Random(1)
    slots = slots_on([Group(2, Resources(), ranks_per_worker=2)], ("a", "b"))
    one = replace(job.attempts[0], slots=slots, gpus=((), ()))
    job.attempts = [one, replace(one, number=2), replace(one, number=3, end_s=None)]
    for attempt in (1, 3):
        for worker in (0, 1):
            files, start = JobFolder(f"{tmp_path}/{job.id}").logs(attempt, worker), 0
            for chunk in range(6):
                times = [100 * chunk + 2 * index + worker for index in range(chance.randint(1, 9))]
                ranks = [2 * worker + chance.randint(0, 1) for _ in times]
                data = b"not a line\n" * (chunk == 2) + b"".join(
                    encode_line(Line(time, rank, "stdout", f"{attempt} {time}"))
                    for time, rank in zip(times, ranks, strict=True)
                )
                # A worker leaves this shorter chunk behind if it dies while it replaces it.
                files.write(start, data[: data.index(b"\n") + 1])
                if (attempt, chunk) == (3, 5):
                    live[worker] = start, data
                else:
                    files.write(start, data)
                start += len(data)

    async def ask(_job, _attempt, worker, offset):
        start, data = live[worker]
        return Output(offset=max(start, offset), data=data[max(0, offset - start) :])

    async def collect(**fields):
        request = StreamLogsRequest(job_id=job.id, **fields)
        responses = [
            response async for response in LogsApi(engine, Stores(), ask).StreamLogs(request, None)
        ]
        return [line.text for response in responses for line in response.lines], responses

    record(journal, [job], job_root=tmp_path)
    engine = engine_on(journal)
    return lambda **fields: asyncio.run(collect(**fields))


@pytest.mark.parametrize("filters", [{}, {"rank": 3}, {"attempt": 1}, {"attempt": 2}])
def test_tails_and_the_pages_before_them_make_up_the_whole_log(read, filters):
    whole, _ = read(**filters)
    assert whole or filters == {"attempt": 2}
    for size in (7, 40, 1000):
        lines, (first, *_) = read(tail=size, **filters)
        assert lines == whole[-size:]
        while first.earlier:
            earlier, (first, *_) = read(tail=size, before=first.earlier, **filters)
            lines = earlier + lines
        assert lines == whole


def test_a_tail_gives_a_cursor_to_go_on_from(read):
    none, (end,) = read(tail=0)
    assert none == read(cursor=end.cursor)[0] == []
    five, (start, *_) = read(tail=5)
    assert read(tail=2, cursor=start.cursor)[0] == five
    with pytest.raises(BadInputError, match="cannot be followed"):
        read(before=start.earlier, follow=True)


def test_a_tail_reads_only_the_chunks_that_hold_it(read, monkeypatch):
    chunks, read_before = [], LogFiles.read_before
    monkeypatch.setattr(LogFiles, "read_before", lambda *a: chunks.append(a) or read_before(*a))
    assert len(read(tail=1, attempt=1)[0]) == 1
    assert len(chunks) <= 3
