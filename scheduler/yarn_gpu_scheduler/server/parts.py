"""The parts of the scheduler that run jobs. The real process and the simulation share them."""

import functools
from collections.abc import Coroutine
from dataclasses import replace
from pathlib import Path

from yarn_gpu.protocol.credentials import MasterCredentials
from yarn_gpu.protocol.rpc.endpoint import Endpoint
from yarn_gpu_scheduler.api.master_connections import MasterConnections
from yarn_gpu_scheduler.api.masters import MastersApi
from yarn_gpu_scheduler.backends.backend import Backend
from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.core.model.events import AllocationId
from yarn_gpu_scheduler.core.model.policy import Policy
from yarn_gpu_scheduler.core.model.shares import Shares
from yarn_gpu_scheduler.core.policies import POLICIES
from yarn_gpu_scheduler.core.policies.fair_share import FairShare
from yarn_gpu_scheduler.core.scheduler import Scheduler
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.engine.job_folders import JobFolders
from yarn_gpu_scheduler.files.environments import Environments
from yarn_gpu_scheduler.files.storage_watch import StorageWatch
from yarn_gpu_scheduler.operations.queues import apply_queues
from yarn_gpu_scheduler.reconcile.reconciler import Reconciler
from yarn_gpu_scheduler.state.host import Host
from yarn_gpu_scheduler.state.identity import Identity
from yarn_gpu_scheduler.state.journal import RECENT_JOBS, Journal
from yarn_gpu_scheduler.state.spool import Spool
from yarn_gpu_scheduler.state.store import StateStore
from yarn_gpu_scheduler.state.usage import ended_uses
from yarn_gpu_scheduler.submit.submissions import Submissions


class Parts:
    """Connects the engine to submitting, reconciling and the masters.

    Everything outside the process is reached through the `host`, the `store` and the `backend`.
    """

    # Where masters reach the schedulers. Whoever binds the server sets this before the first poll,
    # and again when a standby comes or goes. Running masters are then told.
    endpoint: Endpoint

    def __init__(
        self, config: Config, identity: Identity, store: StateStore, backend: Backend, host: Host
    ) -> None:
        self._identity, self._host, stores = identity, host, backend.stores
        journal = store.journal
        unfinished, finished = journal.unfinished(), journal.finished(RECENT_JOBS)
        policy = _policy(config, journal)
        if config.reserve_after_s is not None:
            policy.reserve_after = config.reserve_after_s
        # Few sites need the tasks here, and one query is much faster than one for each job.
        tasks = functools.cache(lambda: {task.job_id: task for task in journal.unfinished_tasks()})
        queues = apply_queues(config, unfinished, lambda job_id: tasks()[job_id])
        core = Scheduler(
            replace(backend.settings, queues=queues),
            policy,
            unfinished,
            finished,
            journal.drains(),
            journal.health(),
        )
        self.engine = engine = Engine(core, journal, host)
        spool = Spool(Path(config.state_dir), store.files)
        self.folders = folders = JobFolders(engine, spool, stores)
        self.environments = Environments(config, stores, store.files)
        self.submissions = Submissions(
            config, engine, spool, folders, stores, self.environments, host.rng
        )
        self._storage = StorageWatch(config.job_root, stores.as_scheduler, host.rng)
        address = holder.scheduler.address if (holder := store.lease.holder()) else ""
        self.reconciler = Reconciler(
            engine, backend, self._new_credentials, folders.write, self._storage, address
        )
        self.connections = MasterConnections(engine)
        self.masters = MastersApi(
            engine,
            identity,
            self.submissions,
            folders,
            self.reconciler,
            self.connections,
            stores,
            lambda: self.endpoint,
            store.lease,
        )

    def loops(self) -> list[Coroutine[None, None, None]]:
        """Return the background work. None of it ever returns."""
        return [
            self.reconciler.keep_ticking(),
            self.reconciler.keep_polling(),
            self._storage.keep_watching(),
            self.folders.keep_writing(),
            self.submissions.keep_pruning(),
            self.submissions.copier.keep_copying(),
        ]

    def _new_credentials(self, allocation: AllocationId) -> MasterCredentials:
        token = self._identity.master_token(allocation)
        scheduler = replace(self.endpoint, token=token)
        worker_token = self._host.rng.randbytes(32).hex()
        return MasterCredentials(scheduler, self._host.new_key_pair(), worker_token)


def _policy(config: Config, journal: Journal) -> Policy:
    if config.policy != "fair-share":
        return POLICIES[config.policy]()
    half_life_s = config.fair_share.half_life_s
    earlier = ended_uses(journal.database, half_life_s, journal.last_event_s())
    return FairShare(Shares(half_life_s, config.fair_share.weights, earlier))
