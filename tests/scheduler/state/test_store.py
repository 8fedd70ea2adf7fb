"""Both databases give the same answers."""

import asyncio
import time

import pytest
from past import DAY, HOUR, long_past, past_job, record

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.spec import JobSpec
from yarn_gpu_scheduler.api.usage import usage_between
from yarn_gpu_scheduler.core.model.jobs import State, Sweep
from yarn_gpu_scheduler.core.model.training import Checkpoint
from yarn_gpu_scheduler.state import files as files_module
from yarn_gpu_scheduler.state.clock_records import ClockSpan
from yarn_gpu_scheduler.state.job_search import checkpoints_elsewhere
from yarn_gpu_scheduler.state.notices import Content, Notice
from yarn_gpu_scheduler.state.spool import Spool
from yarn_gpu_scheduler.state.tokens import Tokens
from yarn_gpu_scheduler.state.usage import ended_uses, recent_uses

# In the order of their bytes, which no language's is.
TEXTS = [
    "\0",
    "\0\0",
    "\1",
    "\1\1",
    "\1\2",
    "\2",
    "'; --",
    "$1 ? :a",
    "B",
    "Z",
    "_",
    "a",
    "é",
    "😀",
]


def test_jobs_are_stored_listed_and_forgotten(store):
    journal, waiting = store.journal, past_job(31, state=State.PENDING)
    swept = past_job(32, sweep=Sweep("sweep-32-bcdfg", "lr", 1))
    record(journal, [*long_past(30), waiting, swept])
    assert journal.unfinished() == [waiting]
    assert [task.job_id for task in journal.unfinished_tasks()] == [waiting.id]
    assert journal.job("031") == journal.job(waiting.id) == waiting
    assert [journal.job(text) for text in ("0", "9" * 19, "9" * 5000, "")] == [None] * 4
    assert journal.requested("user1", "request-31-bcdfg") == waiting
    assert journal.named("user1", "job") == swept
    assert [job.number for job in journal.newest(["FAILED", "PENDING"], limit=3)] == [31, 30, 25]
    assert [job.number for job in journal.newest((), limit=9, owner="user1", before=32)] == [31, 1]
    assert journal.sweep_states("sweep-32-bcdfg") == {State.SUCCEEDED: 1}
    assert journal.sweep_ended_before("sweep-32-bcdfg", time.time())
    assert (journal.last_state(waiting), journal.last_event_s()) == (State.PENDING, swept.submit_s)
    first, second = journal.ended_before(time.time(), after=(0.0, 0), limit=2)
    assert journal.ended_before(time.time(), after=first[:2], limit=1) == [second]

    (task := journal.task(swept.id)).revision = 2
    journal.replace_task(task)
    assert journal.task(swept.id) == task
    (folder,) = journal.forget([swept])
    with pytest.raises(YarnGpuError, match="deleted or pruned"):
        journal.task(swept.id)
    assert (journal.job("32"), journal.last_number()) == (None, 32)
    assert journal.pruned_folders(after="", limit=9) == [folder]
    journal.folders_removed([folder.job_id])
    assert journal.pruned_folders(after="", limit=9) == []


def test_a_failed_transaction_leaves_nothing(store):
    def fail():
        with store.journal.transaction():
            record(store.journal, [past_job(1)])
            assert store.journal.job("1")
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert store.journal.last_number() == 0
    with pytest.raises(YarnGpuError, match="deleted or pruned"):
        store.journal.task("1-bcdfg")
    record(store.journal, [past_job(1)])
    with pytest.raises(YarnGpuError):
        record(store.journal, [past_job(2), past_job(1)])
    assert store.journal.last_number() == 1


def test_any_text_comes_back_as_it_was_and_in_the_order_of_its_bytes(store):
    journal, now_s, texts = store.journal, time.time(), sorted(TEXTS)
    for number, text in enumerate(reversed(texts), 1):
        spec = JobSpec(command="true").to_proto()
        spec.name = text
        record(journal, [past_job(number, owner=text)], spec=spec)
        journal.save_drain(text, text)
        assert journal.named(text, text).number == number
    assert journal.drains() == {text: text for text in texts}
    assert [each.user for each in usage_between(store.database, 0, now_s, now_s)] == texts
    page = usage_between(store.database, 0, now_s, now_s, after=("\1", "default"), limit=2)
    assert [each.user for each in page] == ["\1\1", "\1\2"]
    assert journal.job("\ud800") is journal.named("\udc80", "\ud800") is None
    journal.save_drain("node", "a\udc80")
    assert journal.drains()["node"] == "a\\udc80"


def test_usage_is_cut_at_the_period_and_counts_what_runs(store):
    running = past_job(2, state=State.RUNNING, end_s=10 * DAY, owner="user2")
    running.attempts[0].end_s = None
    record(store.journal, [past_job(1, end_s=10 * DAY), running])
    start_s, now_s = 10 * DAY - HOUR / 2, 10 * DAY + HOUR
    usage = usage_between(store.database, start_s, 11 * DAY, now_s)
    assert [(u.user, u.gpu_hours, u.jobs) for u in usage] == [("user1", 1, 1), ("user2", 3, 1)]
    assert usage_between(store.database, start_s, 11 * DAY, now_s, owner="user2") == usage[1:]
    ended = ("user1", 2, 10 * DAY - HOUR, 10 * DAY)
    assert list(ended_uses(store.database, DAY, store.journal.last_event_s())) == [ended]
    assert list(recent_uses(store.database, DAY, now_s)) == [ended, ("user2", *ended[1:3], now_s)]


def test_a_checkpoint_in_another_jobs_folder_is_found_whatever_else_a_record_says(store):
    jobs = [past_job(number) for number in (1, 2, 3, 4)]
    for job, place in zip(jobs, ("/jobs/1-bcdfg/c", "/jobs/1-bcdfg/c", "/data"), strict=False):
        job.status.checkpoint = Checkpoint("step-1", place)
        job.status.message = "\0 \\u0000 \\\0"
    record(store.journal, jobs)
    assert checkpoints_elsewhere(store.database) == ["2-bcdfg"]


def test_notices_tokens_and_the_clock_are_kept(store):
    facts = {"name": "a", "owner": "user1", "state": "FAILED", "message": "", "time": ""}
    content = Content(event="job", job_id="1-bcdfg", **facts)
    notice = Notice(id="a", content=content, receiver="https://a.test/x", made_s=1, allocations=1)
    for notice.tries in (0, 1):
        store.journal.notices.save(notice)
    assert store.journal.notices.about("1-bcdfg") == [notice]
    store.journal.notices.remove(notice)
    assert store.journal.notices.all() == []

    token, secret = Tokens(store.files).create("user1", 60, "", "admin")
    assert Tokens(store.files).check(secret) == token
    spans = [ClockSpan(since_s, 0.1, "boot", 1e9 + 1e-6, 0) for since_s in (3, 1, 2)]
    for span in spans:
        store.journal.clock.add_span(span)
    assert store.journal.clock.spans() == spans


def test_secrets_and_snapshots_stay_for_as_long_as_they_are_needed(store, tmp_path, monkeypatch):
    async def pieces(data):
        yield data

    monkeypatch.setattr(files_module, "_PART_BYTES", 4)
    spool = Spool(tmp_path / "state", store.files)
    spool.add_secrets("1-a", {"KEY": "é\0"}, also=["2-a", "3-a"])
    spool.forget_secrets("1-a")
    needed, again, unused, empty = (
        asyncio.run(spool.add_snapshot(pieces(data), "user1", 1, set))
        for data in (b"the needed one", b"the needed one", b"xy", b"")
    )
    assert (again, spool.snapshot(empty).read_bytes()) == (needed, b"")
    assert [spool.has_uploaded(user, unused) for user in ("user1", "user2")] == [True, False]
    spool.prune({"2-a"}, {needed}, keep_s=-1)
    assert spool.secrets("2-a") == {"KEY": "é\0"}
    assert (spool.snapshot(needed).read_bytes(), spool.snapshot(unused)) == (
        b"the needed one",
        None,
    )
    spool.prune((), (), keep_s=-1)
    assert not any(store.files.entries(folder) for folder in ("secrets", "snapshots"))
    assert not list((tmp_path / "state/snapshots").iterdir())
    # Only the identity is left.
    assert len(store.database.rows("SELECT id FROM contents")) == store.database.is_shared
