"""Each queue's limits and use, and each user's share."""

from collections import defaultdict
from typing import Any

from yarn_gpu.base.threads import in_thread
from yarn_gpu.v1 import api_pb2 as api
from yarn_gpu_scheduler.access.authentication import caller_of
from yarn_gpu_scheduler.api.paging import decode_token, next_page_token, page_size
from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.core.model.jobs import State
from yarn_gpu_scheduler.core.model.shares import Shares
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.engine.wire import duration
from yarn_gpu_scheduler.state.database.base import Database
from yarn_gpu_scheduler.state.usage import recent_uses


class QueuesApi:
    """Reports the queues and the shares. It reads the journal's usage in a thread."""

    def __init__(self, config: Config, engine: Engine, database: Database) -> None:
        self._config, self._engine, self._database = config, engine, database

    async def ListQueues(
        self, request: api.ListQueuesRequest, context: Any
    ) -> api.ListQueuesResponse:
        caller, size = caller_of(context), page_size(request.page_size)
        after = decode_token(request.page_token, str) if request.page_token else ""
        now_s, settings = self._engine.clock.now_s(), self._config.fair_share
        recent = recent_uses(self._database, settings.half_life_s, now_s)
        shares = await in_thread(Shares, settings.half_life_s, settings.weights, recent)
        by_queue, by_user = self._count_jobs()
        gpu_s = {user: shares.gpu_s(user, now_s) for user in sorted({*shares.users, *by_user})}
        all_gpu_s, all_weights = sum(gpu_s.values()), sum(map(shares.weight, gpu_s))
        users = [user for user in gpu_s if user > after and caller.acts_for(user)]
        return api.ListQueuesResponse(
            queues=[self._queue(name, by_queue[name]) for name in self._engine.settings.queues],
            users=[
                api.UserShare(
                    user=user,
                    weight=shares.weight(user),
                    share=shares.weight(user) / all_weights,
                    recent_gpu_hours=gpu_s[user] / 3600,
                    recent_share=gpu_s[user] / all_gpu_s if all_gpu_s else 0,
                    use=by_user[user],
                )
                for user in users[:size]
            ],
            policy=self._config.policy,
            half_life=duration(settings.half_life_s),
            next_page_token=next_page_token(users, size),
        )

    def _count_jobs(self) -> tuple[dict[str, api.JobCounts], dict[str, api.JobCounts]]:
        """Count the unfinished jobs by queue and by user."""
        by_queue: dict[str, api.JobCounts] = defaultdict(api.JobCounts)
        by_user: dict[str, api.JobCounts] = defaultdict(api.JobCounts)
        for job in self._engine.jobs.values():
            gpus = job.total().gpus
            for counts in (by_queue[job.request.queue], by_user[job.owner]):
                if job.allocation:
                    counts.running_jobs += 1
                    counts.allocated_gpus += gpus
                elif job.state == State.PENDING:
                    counts.waiting_jobs += 1
                    counts.waiting_gpus += gpus
        return by_queue, by_user

    def _queue(self, name: str, use: api.JobCounts) -> api.Queue:
        if not (queue := self._config.queues.get(name)):
            return api.Queue(name=name, use=use, removed=True)
        default_s, max_s = queue.time_limit_s, queue.max_time_limit_s
        return api.Queue(
            name=name,
            guaranteed_gpus=queue.guaranteed_gpus,
            max_gpus=queue.max_gpus,
            max_gpus_per_user=queue.max_gpus_per_user,
            default_time_limit=duration(default_s) if default_s else None,
            max_time_limit=duration(max_s) if max_s else None,
            use=use,
        )
