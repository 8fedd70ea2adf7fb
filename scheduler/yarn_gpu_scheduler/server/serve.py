"""Puts the scheduler's parts together and runs them."""

import asyncio
import contextlib
import gc
import logging
import signal
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from yarn_gpu.base.clocks.awake import run_awake
from yarn_gpu.protocol.rpc.endpoint import Endpoint, write_endpoint
from yarn_gpu.storage.store import close_to_stores
from yarn_gpu_scheduler.api.debugging import DebugApi
from yarn_gpu_scheduler.api.listening import PUBLIC_CLIENT_FILE, bind
from yarn_gpu_scheduler.api.masters import MastersApi
from yarn_gpu_scheduler.api.metrics import MetricsApi
from yarn_gpu_scheduler.api.outputs import OutputsApi
from yarn_gpu_scheduler.api.runtimes import Runtimes
from yarn_gpu_scheduler.api.server import Server
from yarn_gpu_scheduler.api.sweeps import SweepsApi
from yarn_gpu_scheduler.backends.backend import Backend
from yarn_gpu_scheduler.config.file import Config, load_config
from yarn_gpu_scheduler.core.model.events import AllocationId
from yarn_gpu_scheduler.core.model.jobs import State
from yarn_gpu_scheduler.core.model.settings import Settings
from yarn_gpu_scheduler.core.policies import POLICIES
from yarn_gpu_scheduler.core.scheduler import Scheduler
from yarn_gpu_scheduler.engine.engine import Service
from yarn_gpu_scheduler.engine.job_folders import JobFolders
from yarn_gpu_scheduler.files.checkpoints import Checkpoints
from yarn_gpu_scheduler.files.storage_watch import StorageWatch
from yarn_gpu_scheduler.operations.logs import start_logging
from yarn_gpu_scheduler.operations.operations import Operations
from yarn_gpu_scheduler.operations.queues import apply_queues
from yarn_gpu_scheduler.operations.restore import check_state
from yarn_gpu_scheduler.operations.systemd import Systemd
from yarn_gpu_scheduler.reconcile.reconciler import Applications
from yarn_gpu_scheduler.reconcile.restore_recovery import skip_lost_numbers
from yarn_gpu_scheduler.state.identity import Identity
from yarn_gpu_scheduler.state.journal import RECENT_JOBS, Journal
from yarn_gpu_scheduler.state.lock import only_scheduler
from yarn_gpu_scheduler.state.spool import Spool
from yarn_gpu_scheduler.submit.submissions import Submissions
from yarn_gpu_scheduler.web.dashboard import Dashboard

_log = logging.getLogger(__name__)
PERSONAL_IDLE_S = 30 * 60


def serve(config_path: Path) -> None:
    """Until SIGTERM or SIGINT. Jobs run on, and a later scheduler adopts them."""
    # Until there are queues to reload, SIGHUP must at least not end the process.
    signal.signal(signal.SIGHUP, lambda *_: None)
    run(load_config(config_path), config_path)


def serve_personal(state_dir: Path, *, exit_when_idle: bool) -> None:
    config = Config(state_dir=str(state_dir.absolute()), backend="local")
    run(config, None, PERSONAL_IDLE_S if exit_when_idle else None)


def run(config: Config, config_path: Path | None, idle_s: float | None = None) -> None:
    start_logging(config.monitoring.log_format)
    state_dir, systemd = Path(config.state_dir), Systemd()
    with contextlib.ExitStack() as stack:
        stack.enter_context(only_scheduler(state_dir))
        check_state(state_dir)
        journal = stack.enter_context(contextlib.closing(Journal(state_dir / "journal.db")))
        identity = Identity.load(state_dir / "identity.json")
        backend = stack.enter_context(contextlib.closing(_backend(config, identity)))
        skip_lost_numbers(journal, config.job_root or f"{state_dir}/jobs")
        process = _Process(config, config_path, identity, journal, backend)
        # Most of the scheduler's objects live long, so frequent collections would find little.
        gc.freeze()
        gc.set_threshold(50_000)
        run_awake(process.run(idle_s, systemd.ready))


def _backend(config: Config, identity: Identity) -> Backend:
    settings = Settings(
        start_timeout_s=config.start_timeout_s,
        max_grace_s=config.max_grace_s,
        silence_s=config.silence_timeout_s,
        storage_timeout_s=config.storage_timeout_s,
        queues={name: queue.limits for name, queue in config.queues.items()},
    )
    if config.backend == "local":
        from yarn_gpu_scheduler.backends.local import LocalBackend

        return LocalBackend(config, settings)
    from yarn_gpu_scheduler.backends.yarn.backend import YarnBackend

    # Jobs write their folders, and could link from there to the files that only we can read.
    if not Path(config.job_root or "").is_relative_to(config.state_dir):
        close_to_stores(Path(config.state_dir))
    return YarnBackend(config, settings, identity.id)


class _Process:
    def __init__(
        self,
        config: Config,
        config_path: Path | None,
        identity: Identity,
        journal: Journal,
        backend: Backend,
    ) -> None:
        self._config = config
        self._identity = identity
        unfinished, finished = journal.unfinished(), journal.finished(RECENT_JOBS)
        core = Scheduler(
            replace(backend.settings, queues=apply_queues(config, unfinished, journal)),
            POLICIES[config.policy](),
            unfinished,
            finished,
            journal.drains(),
        )
        self._service = service = Service(core, journal)
        spool = Spool(Path(config.state_dir))
        checkpoints = Checkpoints(config)
        self._folders = folders = JobFolders(service, spool)
        self._submissions = submissions = Submissions(config, service, spool, folders, checkpoints)
        self._storage = StorageWatch(config.job_root)
        self._applications = Applications(
            service, backend, self._endpoint_for, folders.write, self._storage
        )
        self._masters = MastersApi(service, identity, submissions, folders, self._applications)
        self._server = Server(config, identity, service, submissions, checkpoints, self._masters)
        self._operations = Operations(
            config, config_path, service, backend, self._applications, self._server.tokens
        )

    def _endpoint_for(self, allocation: AllocationId, early: bool) -> Endpoint:
        return replace(self._endpoint, token=self._identity.master_token(allocation, early=early))

    async def run(self, idle_s: float | None, ready: Callable[[], None]) -> None:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        dashboard = Dashboard(self._config, self._identity, self._service, self._server.direct)
        services = [
            dashboard.add_to,
            self._operations.add_to,
            Runtimes(self._config).add_to,
            DebugApi(self._service, self._masters).add_to,
            MetricsApi(self._service).add_to,
            OutputsApi(self._service).add_to,
            SweepsApi(self._service).add_to,
        ]
        server = await self._server.build(services)
        self._endpoint: Endpoint = bind(server, self._config, self._identity)
        await self._operations.start()
        await dashboard.start()
        await self._applications.poll()
        await server.start()
        client_file = Path(self._config.state_dir) / "client.yaml"
        write_endpoint(client_file, self._endpoint)
        public_file = client_file.with_name(PUBLIC_CLIENT_FILE)
        _log.info("Serving at %s. Users need %s", self._endpoint.address, public_file)
        ready()
        duties = [
            stop.wait(),
            self._applications.keep_time(),
            self._applications.keep_polling(),
            self._storage.keep_watching(),
            self._folders.keep_writing(),
            self._submissions.keep_pruning(),
            self._submissions.origins.keep_copying(),
            *self._operations.duties(),
            *([self._wait_until_idle(idle_s)] if idle_s else []),
        ]
        tasks = [asyncio.ensure_future(duty) for duty in duties]
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        await dashboard.stop()
        await server.stop(0.2)
        # gRPC is still ending its open streams, and logs an error for any that we end first.
        if streams := asyncio.all_tasks() - {asyncio.current_task(), *tasks}:
            await asyncio.wait(streams, timeout=0.5)
        for task in ended:
            task.result()

    async def _wait_until_idle(self, idle_s: float) -> None:
        while time.monotonic() - self._server.used_s < idle_s:
            await asyncio.sleep(idle_s / 10)
            jobs = self._service.core.jobs.values()
            if any(job.state != State.SUSPENDED and not job.status.gated for job in jobs):
                self._server.used_s = time.monotonic()
        _log.info("Exiting after a long idle spell")
