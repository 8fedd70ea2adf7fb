"""Lets calls that arrive at about the same time share one write to the disk."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.state.database.errors import StoreLostError

Result = TypeVar("Result")

_log = logging.getLogger(__name__)
# How long the first call of a group waits for others to join it.
_WINDOW_S = 0.001
# A group blocks the event loop until all its calls are done, so its size is limited.
_MAX_GROUP = 32


class GroupCommit:
    """Collects work for a short window, and then runs it all in one transaction.

    A call waits before it changes anything, so nobody sees what is not yet durable.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._waiting: list[tuple[Callable[[], Any], asyncio.Future[Any]]] = []

    async def join(self, work: Callable[[], Result]) -> Result:
        """Run `work` in the next group, and return its result once its events are durable."""
        done: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        if not self._waiting:
            # The event loop keeps only a weak reference to a task.
            self._committing = asyncio.create_task(self._keep_committing())
        self._waiting.append((work, done))
        return await done

    async def _keep_committing(self) -> None:
        while self._waiting:
            await asyncio.sleep(_WINDOW_S)
            self._commit()

    def _commit(self) -> None:
        group, self._waiting = self._waiting[:_MAX_GROUP], self._waiting[_MAX_GROUP:]
        answers: list[Callable[[], None]] = []
        try:
            with self._engine.batch():
                answers += (_run(work, done) for work, done in group if not done.cancelled())
        except StoreLostError as error:
            # Nobody knows whether the group was committed. A repeated call will find out.
            answers = [partial(done.set_exception, error) for _, done in group if not done.done()]
        except Exception:
            # The group has been committed, and the calls that still wait must be served.
            _log.exception("A listener failed")
        for answer in answers:
            answer()


def _run(work: Callable[[], Result], done: asyncio.Future[Result]) -> Callable[[], None]:
    """Do the work, and return what tells its caller."""
    try:
        return partial(done.set_result, work())
    except Exception as error:
        return partial(done.set_exception, error)
