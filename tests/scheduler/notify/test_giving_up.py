"""Notices that a scheduler finds in its journal when it starts."""

import asyncio
from types import SimpleNamespace

import pytest
from receivers import web_server

from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.config.notify import Notify
from yarn_gpu_scheduler.notify import notifier
from yarn_gpu_scheduler.notify.receipts import Receipts
from yarn_gpu_scheduler.state.notices import Content, Notice

DAY_S = 86400


def given_up(journal, url, allowed, tries, now_s):
    content = Content(
        event="job", job_id="1-bcdfg", name="a", owner="me", state="FAILED", message="", time=""
    )
    journal.notices.save(
        Notice(id="a", content=content, receiver=url, made_s=0, allocations=1, tries=tries)
    )
    clock = SimpleNamespace(now_s=now_s)
    engine = SimpleNamespace(notices=journal.notices, recorders=[], clock=clock)
    notify = Notify(webhooks=allowed)
    config = Config(state_dir=str(journal.database.path.parent), backend="local", notify=notify)

    async def run():
        receipts = Receipts(engine, None, None)
        sending = asyncio.create_task(notifier.Notifier(config, engine, receipts).keep_sending())
        async with asyncio.timeout(60):
            while not (notice := journal.notices.all()[0]).is_given_up:
                await asyncio.sleep(0.01)
        sending.cancel()
        return notice

    return asyncio.run(run())


@pytest.mark.parametrize(("tries", "day_after", "posts"), [(7, 0, 3), (50, 4, 4)])
def test_retries_end_after_both_a_day_and_ten_tries(journal, monkeypatch, tries, day_after, posts):
    """The day has passed once the server has had `day_after` requests."""
    monkeypatch.setattr(notifier, "_MAX_DELAY_S", 0)
    with web_server() as web:
        web.statuses["/s3cret"] = 500

        def now_s():
            return DAY_S * (len(web.posts) >= day_after)

        notice = given_up(journal, f"{web.url}/s3cret", (web.url,), tries, now_s)
    assert (len(web.posts), notice.error) == (posts, "it answered 500")
    assert notice.receiver == f"{web.url}/***"


def test_a_url_that_the_operator_has_since_removed_is_not_called(journal):
    with web_server() as web:
        notice = given_up(journal, f"{web.url}/old", (f"{web.url}/new",), 0, lambda: 0)
    assert not web.posts
    assert "no longer allows" in notice.error
