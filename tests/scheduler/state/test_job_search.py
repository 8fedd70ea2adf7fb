import pytest
from past import past_job, record

from yarn_gpu.spec import JobSpec
from yarn_gpu_scheduler.core.model.jobs import State, Sweep
from yarn_gpu_scheduler.state.job_search import search_jobs

ENDED = [state for state in State if state.ended]


@pytest.mark.parametrize(
    ("states", "filters", "numbers"),
    [
        (State, {}, [4, 3, 2, 1]),
        (ENDED, {}, [1, 3, 2]),
        (ENDED, {"offset": 1, "limit": 1}, [3]),
        (ENDED, {"owner": "user1"}, [1, 2]),
        ([State.FAILED], {}, [2]),
        (State, {"queue": "night"}, [3]),
        (State, {"text": "resNET"}, [3, 1]),
        (State, {"text": "resnet", "owner": "user2"}, [3]),
        (State, {"text": "grÖSSE"}, [2]),
        (State, {"text": "ß"}, [2]),
        (State, {"text": "é"}, []),
        (State, {"text": "res\0net"}, []),
        (State, {"text": "\ud800", "owner": "\udfff\0"}, []),
        (State, {"text": "%"}, []),
        (State, {"text": "_"}, [4]),
        (State, {"text": "' OR 1 --"}, []),
        (State, {"text": "2"}, [2, 1]),
        (State, {"text": "9" * 30}, []),
        (State, {"text": "3-bcdfg"}, [3]),
        (State, {"text": "3-bcdfg", "owner": "user1"}, []),
        (ENDED, {"text": "sweep-2-bcdfg"}, [2]),
    ],
)
def test_jobs_are_found_and_ended_ones_come_by_their_end(store, states, filters, numbers):
    sweep = Sweep("sweep-2-bcdfg", "Größe", 1)
    for job, name, queue in (
        (past_job(1, end_s=30_000), "ResNet-2", "default"),
        (past_job(2, end_s=10_000, state=State.FAILED, sweep=sweep), "Größe", "default"),
        (past_job(3, end_s=20_000, owner="user2"), "my-resnet", "night"),
        (past_job(4, state=State.PENDING), "a_b", "default"),
    ):
        record(
            store.journal, [job], spec=JobSpec(name=name, queue=queue, command="true").to_proto()
        )
    assert search_jobs(store.database, states, **filters) == [f"{each}-bcdfg" for each in numbers]
