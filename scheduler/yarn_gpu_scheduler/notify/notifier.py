"""Stores each notice in the commit that causes it, and delivers it in the background."""

import asyncio
import logging
import weakref
from collections import defaultdict
from collections.abc import Sequence

from yarn_gpu.base.threads import in_thread
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.spec.notify import parse_url
from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.engine.engine import Engine, Halt
from yarn_gpu_scheduler.notify import receivers, wording
from yarn_gpu_scheduler.notify.failures import DeliveryError
from yarn_gpu_scheduler.notify.receipts import Receipts
from yarn_gpu_scheduler.notify.triggers import notices_for
from yarn_gpu_scheduler.state import dashboard_address
from yarn_gpu_scheduler.state.notices import Notice

_log = logging.getLogger(__name__)
_FIRST_DELAY_S = 1.0
_MAX_DELAY_S = 3600.0
# A notice is given up only once it has reached both limits. So the scheduler's outages cannot use
# up its time, and the scheduler's restarts cannot use up its tries.
_MIN_TRIES = 10
_MIN_AGE_S = 24 * 3600
# `status` shows a notice that was given up for at least this long.
_SHOWN_FOR_S = 30 * 24 * 3600
# This limits how many of the scheduler's sockets one user's hanging receivers can hold.
_MAX_AT_ONCE_PER_USER = 32


class Notifier:
    """Sends one notice at a time to each receiver of a user, and to all receivers at once."""

    def __init__(self, config: Config, engine: Engine, receipts: Receipts) -> None:
        self._config, self._engine, self._receipts = config, engine, receipts
        self._due: asyncio.Queue[Notice] = asyncio.Queue()
        self._receiver_locks = weakref.WeakValueDictionary[tuple[str, str], asyncio.Lock]()
        self._user_slots = defaultdict[str, asyncio.Semaphore](
            lambda: asyncio.Semaphore(_MAX_AT_ONCE_PER_USER)
        )
        for notice in engine.notices.all():
            if not notice.is_given_up:
                self._due.put_nowait(notice)
            elif engine.clock.now_s() - notice.made_s > _SHOWN_FOR_S:
                engine.notices.remove(notice)
        engine.recorders.append(self._record)

    def _record(self, halts: Sequence[Halt]) -> None:
        # Nothing awaits before the commit, so no notice leaves the queue until it is durable.
        for notice in notices_for(self._engine, halts):
            self._engine.notices.save(notice)
            self._due.put_nowait(notice)

    async def keep_sending(self) -> None:
        async with asyncio.TaskGroup() as deliveries:
            while True:
                deliveries.create_task(self._deliver(await self._due.get()))

    async def _deliver(self, notice: Notice) -> None:
        try:
            await self._send_with_retries(notice)
        except Exception as error:
            # One notice must not stop the scheduler. A library's error could quote the URL.
            cause = error if isinstance(error, YarnGpuError) else type(error).__name__
            _log.error("%s: a notice is left for the next start: %s", notice.about, cause)

    async def _send_with_retries(self, notice: Notice) -> None:
        notices, slots = self._engine.notices, self._user_slots[notice.content.owner]
        lock = self._receiver_locks.setdefault(
            (notice.content.owner, notice.receiver), asyncio.Lock()
        )
        async with lock:
            if await self._receipts.was_sent_before_restore(notice):
                notices.remove(notice)
                return
        while True:
            try:
                async with lock, slots:
                    await self._send(notice)
                break
            except DeliveryError as error:
                self._failed(notice, error)
            if notice.is_given_up:
                return
            await asyncio.sleep(min(_MAX_DELAY_S, _FIRST_DELAY_S * 3 ** min(notice.tries, 10)))
        notices.remove(notice)
        await self._receipts.write(notice)

    async def _send(self, notice: Notice) -> None:
        # These are slow to import, and many schedulers never send a notice.
        from yarn_gpu_scheduler.notify import mail, webhook

        config, content = self._config, notice.content
        page = dashboard_address.job_page(config, content.job_id or content.sweep_id)
        # The operator's list may have changed since the submit.
        try:
            if notice.is_webhook:
                receivers.check_webhook(config.notify, notice.receiver)
                await webhook.post(notice, page)
            else:
                server = receivers.mail_server_for(config.notify, notice.receiver)
                await in_thread(mail.send_mail, server, notice, page)
        except YarnGpuError:
            message = "the scheduler's configuration no longer allows that receiver"
            raise DeliveryError(message, is_final=True) from None

    def _failed(self, notice: Notice, error: DeliveryError) -> None:
        is_first = not notice.error
        notice.tries, notice.error = notice.tries + 1, str(error)
        age_s = self._engine.clock.now_s() - notice.made_s
        notice.is_given_up = error.is_final or (notice.tries >= _MIN_TRIES and age_s >= _MIN_AGE_S)
        if notice.is_given_up and notice.is_webhook:
            notice.receiver = parse_url("", notice.receiver).hidden
        self._engine.notices.save(notice)
        if is_first or notice.is_given_up:
            _log.warning("%s: %s", notice.about, wording.failure_warning(notice))
