"""Runs the scheduler's process, alone or in turns with standbys, and serves its API."""

import asyncio
import contextlib
import functools
import gc
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from yarn_gpu.base.clocks import run_awake
from yarn_gpu.protocol.rpc.endpoint import Endpoint
from yarn_gpu.storage.store import close_to_stores
from yarn_gpu.v1.api_pb2_grpc import add_SchedulerServiceServicer_to_server
from yarn_gpu.v1.dashboard_pb2_grpc import add_DashboardServiceServicer_to_server
from yarn_gpu.v1.debug_pb2_grpc import add_DebugServiceServicer_to_server
from yarn_gpu.v1.master_pb2_grpc import add_AllocationServiceServicer_to_server
from yarn_gpu.v1.metric_pb2_grpc import add_MetricServiceServicer_to_server
from yarn_gpu.v1.output_pb2_grpc import add_OutputServiceServicer_to_server
from yarn_gpu.v1.runtime_pb2_grpc import add_RuntimeServiceServicer_to_server
from yarn_gpu.v1.sweep_pb2_grpc import add_SweepServiceServicer_to_server
from yarn_gpu.v1.token_pb2_grpc import add_TokenServiceServicer_to_server
from yarn_gpu.v1.usage_pb2_grpc import add_UsageServiceServicer_to_server
from yarn_gpu_scheduler.access.audit import Audit
from yarn_gpu_scheduler.access.authentication import Authenticator
from yarn_gpu_scheduler.access.call_rates import CallRates
from yarn_gpu_scheduler.access.guard import Guard
from yarn_gpu_scheduler.access.isolation import Isolation
from yarn_gpu_scheduler.access.references import References
from yarn_gpu_scheduler.api.checkpoints import CheckpointsApi
from yarn_gpu_scheduler.api.debugging import DebugApi
from yarn_gpu_scheduler.api.deletion import DeletionApi
from yarn_gpu_scheduler.api.in_process import InProcessChannel
from yarn_gpu_scheduler.api.jobs import JobsApi
from yarn_gpu_scheduler.api.logs import LogsApi
from yarn_gpu_scheduler.api.metrics import MetricsApi
from yarn_gpu_scheduler.api.nodes import NodesApi
from yarn_gpu_scheduler.api.outputs import OutputsApi
from yarn_gpu_scheduler.api.queues import QueuesApi
from yarn_gpu_scheduler.api.runtimes import RuntimesApi
from yarn_gpu_scheduler.api.server import (
    PUBLIC_CLIENT_FILE,
    ClientFiles,
    Servicer,
    bind,
    build_server,
)
from yarn_gpu_scheduler.api.sweeps import SweepsApi
from yarn_gpu_scheduler.api.tokens import TokensApi
from yarn_gpu_scheduler.api.updates import UpdatesApi
from yarn_gpu_scheduler.api.usage import UsageApi
from yarn_gpu_scheduler.backends.backend import Backend, current_labels
from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.config.loading import load_config, private_files
from yarn_gpu_scheduler.core.model.jobs import State
from yarn_gpu_scheduler.files.checkpoints import Checkpoints
from yarn_gpu_scheduler.notify.notifier import Notifier
from yarn_gpu_scheduler.notify.receipts import Receipts
from yarn_gpu_scheduler.operations.logs import start_logging
from yarn_gpu_scheduler.operations.pruning import Pruning
from yarn_gpu_scheduler.operations.queues import Reloader
from yarn_gpu_scheduler.reconcile.restore_holds import RestoreHolds
from yarn_gpu_scheduler.reconcile.restore_recovery import RestoreRecovery, skip_lost_numbers
from yarn_gpu_scheduler.server.lease_keeper import LeaseKeeper
from yarn_gpu_scheduler.server.parts import Parts
from yarn_gpu_scheduler.server.stepping_down import SteppingDownHost, finish_stepping_down
from yarn_gpu_scheduler.state.database.errors import StoreLostError
from yarn_gpu_scheduler.state.failover_status import ANNOUNCE_EVERY_S
from yarn_gpu_scheduler.state.host import Host
from yarn_gpu_scheduler.state.identity import Identity
from yarn_gpu_scheduler.state.lease import SchedulerInfo
from yarn_gpu_scheduler.state.store import StateStore, open_store
from yarn_gpu_scheduler.web.dashboard import Dashboard
from yarn_gpu_scheduler.web.folder_lists import FolderLists
from yarn_gpu_scheduler.web.job_lists import JobLists

_log = logging.getLogger(__name__)
PERSONAL_IDLE_S = 30 * 60


def serve(config_path: Path, *, has_served: bool = False) -> None:
    """Serve until SIGTERM or SIGINT. Jobs then run on, and a later scheduler adopts them."""
    _ignore_reloads()
    if has_served:
        finish_stepping_down()
    config = load_config(config_path)
    if config.backend == "yarn":
        _hide_own_files(config, config_path)
    reloader = Reloader(config, config_path)
    if config.state_url:
        _serve_in_turns(config, config_path, reloader, has_served)
    else:
        _serve_alone(config, reloader)


def serve_personal(state_dir: Path, *, exit_when_idle: bool) -> None:
    config = Config(state_dir=str(state_dir.absolute()), backend="local")
    _serve_alone(config, None, PERSONAL_IDLE_S if exit_when_idle else None)


def _serve_alone(config: Config, reloader: Reloader | None, idle_s: float | None = None) -> None:
    start_logging(config.monitoring.log_format)
    on_ready, host = _systemd_notifier(), Host()
    with open_store(config, host) as store:
        store.acquire(SchedulerInfo(socket.gethostname(), ""))
        with contextlib.closing(_backend(config, store.identity())) as backend:
            _run(_Process(config, reloader, store, backend, host), on_ready, idle_s)


def _serve_in_turns(
    config: Config, config_path: Path, reloader: Reloader, has_served: bool
) -> None:
    """Stand by until the lease is free, and then serve for as long as it can be kept."""
    # A personal scheduler starts faster without this import.
    from yarn_gpu_scheduler.server.standby import Standby

    start_logging(config.monitoring.log_format)
    on_ready, host = _systemd_notifier(), SteppingDownHost(config_path)
    new_backend = functools.partial(_backend, config)
    standby = Standby(config, host, reloader, new_backend, has_served=has_served)
    with contextlib.ExitStack() as kept:
        if (term := run_awake(standby.wait(kept, on_ready))) is None:
            return
        _ignore_reloads()
        store, lease_keeper, backend, identity = term
        try:
            if store.identity().id != identity.id:
                lease_keeper.close()
                host.step_down("A restore has given the schedulers another identity.")
            _run(_Process(config, reloader, store, backend, host, lease_keeper), on_ready)
        except StoreLostError as error:
            host.step_down(str(error))


def _run(process: "_Process", on_ready: Callable[[], None], idle_s: float | None = None) -> None:
    # Most of the scheduler's objects live long, so a full collection finds little, and stops all
    # calls while it visits every job. Small collections are short if they are frequent.
    gc.freeze()
    gc.set_threshold(700, 10, 1000)
    # The event loop gives up the interpreter at each system call, many times in one RPC. By
    # default, a thread that reads YARN's replies would then keep it for 5 ms each time.
    sys.setswitchinterval(0.0002)
    run_awake(process.run(on_ready, idle_s))


def _hide_own_files(config: Config, config_path: Path) -> None:
    """Keep the stores from opening our own files, to which a job could link from its folder."""
    # The configuration may have the database's password.
    own = [config_path, *private_files(config)]
    if not Path(config.job_root or "").is_relative_to(config.state_dir):
        own.append(Path(config.state_dir))
    close_to_stores(*own)


def _ignore_reloads() -> None:
    """Keep SIGHUP from ending the process while no event loop handles it."""
    signal.signal(signal.SIGHUP, lambda *_: None)


def _backend(config: Config, identity: Identity) -> Backend:
    if config.backend == "local":
        from yarn_gpu_scheduler.backends.local import LocalBackend

        return LocalBackend(config, config.core_settings)
    from yarn_gpu_scheduler.backends.yarn.backend import YarnBackend

    return YarnBackend(config, config.core_settings, identity.id)


class _Process:
    """Adds the API, the dashboard and the operator's tools to the parts that run jobs."""

    def __init__(
        self,
        config: Config,
        reloader: Reloader | None,
        store: StateStore,
        backend: Backend,
        host: Host,
        lease_keeper: LeaseKeeper | None = None,
    ) -> None:
        skip_lost_numbers(store.journal, backend.stores, config.job_folders)
        identity = store.identity()
        self._config, self._identity, self._lease_keeper = config, identity, lease_keeper
        self._client_files = ClientFiles(config, identity)
        self._parts = parts = Parts(config, identity, store, backend, host)
        engine, stores, journal = parts.engine, backend.stores, store.journal
        authenticator = Authenticator(config.access, Path(config.state_dir), identity, store.files)
        self._rates = CallRates(config.access.max_calls_per_user)
        self._guard = Guard(
            authenticator,
            Audit(config.audit_file),
            check_active=store.lease.check,
            references=References(engine),
            is_master=parts.masters.admits,
            max_streams=config.access.max_streams_per_user,
            rates=self._rates,
        )
        self._channel = InProcessChannel(self._guard, authenticator)
        receipts = Receipts(engine, stores, journal.last_restore.lost_period())
        self._notifier = Notifier(config, engine, receipts)
        lists = JobLists(engine, self._channel, store.database), FolderLists(config, engine, stores)
        self._dashboard = Dashboard(config, identity, engine, self._channel, *lists)
        self._reloader = reloader
        if reloader:
            reloader.engine = engine
        self._recovery = RestoreRecovery(engine, stores, lambda: current_labels(backend))
        self._holds = RestoreHolds(config, engine, store, backend, authenticator.tokens)
        parts.reconciler.on_heard.append(self._holds.heard_from)
        self._pruning = Pruning(
            config.retention, engine, journal, stores, parts.reconciler.busy_applications
        )

        jobs, removal = JobsApi(engine, parts.submissions, stores), self._pruning.removal
        runtimes = RuntimesApi(config, stores, parts.environments)
        tokens = TokensApi(authenticator.tokens, Isolation(config))
        usage = UsageApi(store.database, engine.clock)
        self._servicers = [
            Servicer(
                add_SchedulerServiceServicer_to_server,
                jobs,
                UpdatesApi(parts.submissions.updates, parts.connections, jobs.describe),
                DeletionApi(
                    engine, removal, parts.folders, stores, parts.reconciler.busy_applications
                ),
                CheckpointsApi(engine, Checkpoints(config, stores)),
                LogsApi(engine, stores, parts.connections.ask_worker),
                NodesApi(engine, config.simulated_gpus),
                QueuesApi(config, engine, store.database),
            ),
            Servicer(add_SweepServiceServicer_to_server, SweepsApi(engine)),
            Servicer(add_MetricServiceServicer_to_server, MetricsApi(engine, stores)),
            Servicer(add_OutputServiceServicer_to_server, OutputsApi(engine, stores)),
            Servicer(add_DebugServiceServicer_to_server, DebugApi(engine, parts.connections)),
            Servicer(add_RuntimeServiceServicer_to_server, runtimes),
            Servicer(add_TokenServiceServicer_to_server, tokens),
            Servicer(add_UsageServiceServicer_to_server, usage),
            Servicer(add_DashboardServiceServicer_to_server, self._dashboard, is_public=False),
            Servicer(add_AllocationServiceServicer_to_server, parts.masters, is_public=False),
        ]

    async def run(self, on_ready: Callable[[], None], idle_s: float | None) -> None:
        stop, lease_keeper = asyncio.Event(), self._lease_keeper
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
            if lease_keeper:
                # This handler runs even while the event loop waits for the database. The loop still
                # hears of the signal.
                signal.signal(number, lambda *_: lease_keeper.prepare_to_stop())
        server = await build_server(self._guard, self._channel, self._servicers)
        own = bind(server, self._config, self._identity)
        self._parts.endpoint = _for_masters(
            public := lease_keeper.endpoint() if lease_keeper else own
        )
        self._holds.start()
        if self._reloader:
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._reloader.reload)
        if self._config.monitoring.listen:
            self._metrics_server = await self._serve_metrics(self._config.monitoring.listen)
        await self._dashboard.start()
        await self._parts.reconciler.poll()
        await server.start()
        self._client_files.write(public)
        public_file = Path(self._config.state_dir, PUBLIC_CLIENT_FILE)
        _log.info("Serving at %s. Users need %s", own.address, public_file)
        on_ready()

        loops = [
            stop.wait(),
            *self._parts.loops(),
            self._notifier.keep_sending(),
            self._recovery.keep_checking(),
            self._holds.keep_checking(),
            self._pruning.keep_pruning(self._parts.environments),
        ]
        if idle_s:
            loops.append(self._wait_until_idle(idle_s))
        if lease_keeper:
            loops.append(self._keep_publishing_addresses(lease_keeper))
        tasks = [asyncio.ensure_future(loop) for loop in loops]
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        await self._dashboard.stop()
        await server.stop(0.2)
        # gRPC is still ending its open streams, and logs an error for any that we end first.
        if streams := asyncio.all_tasks() - {asyncio.current_task(), *tasks}:
            await asyncio.wait(streams, timeout=0.5)
        for task in ended:
            task.result()

    async def _keep_publishing_addresses(self, lease_keeper: LeaseKeeper) -> None:
        """Give masters and clients the address of each scheduler that joins."""
        while True:
            lease_keeper.note_loop_runs()
            self._parts.endpoint = _for_masters(public := lease_keeper.endpoint())
            self._client_files.write(public)
            await asyncio.sleep(ANNOUNCE_EVERY_S / 2)

    async def _serve_metrics(self, address: str) -> asyncio.Server:
        # A personal scheduler serves no metrics, and starts faster without these imports.
        from yarn_gpu_scheduler.operations.health import Health
        from yarn_gpu_scheduler.operations.metrics import Metrics
        from yarn_gpu_scheduler.operations.scrapes import serve_metrics

        metrics = Metrics(
            self._parts.engine,
            unknown_applications=lambda: len(self._parts.reconciler.unknown),
            reload_failed=lambda: bool(self._reloader and self._reloader.failed),
            pruning_failed=lambda: self._pruning.failed,
            limited_calls=lambda: self._rates.refused,
        )
        health = Health(self._lease_keeper.status if self._lease_keeper else None)
        return await serve_metrics(address, health, metrics.render)

    async def _wait_until_idle(self, idle_s: float) -> None:
        while time.monotonic() - self._guard.used_s < idle_s:
            await asyncio.sleep(idle_s / 10)
            jobs = self._parts.engine.jobs.values()
            if any(job.state != State.SUSPENDED and not job.status.gated for job in jobs):
                self._guard.used_s = time.monotonic()
        _log.info("Exiting after a long idle spell")


def _for_masters(public: Endpoint) -> Endpoint:
    """Leave out the Kerberos principal, since a master has a token."""
    return replace(public, principal="")


def _systemd_notifier() -> Callable[[], None]:
    """Return a function that tells systemd that we are ready. `systemctl start` waits for it."""
    # The variable is removed, so that no child process can notify systemd in our name.
    address = os.environ.pop("NOTIFY_SOCKET", "")
    target = f"\0{address[1:]}" if address.startswith("@") else address

    def notify() -> None:
        if address:
            with (
                contextlib.suppress(OSError),
                socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel,
            ):
                channel.sendto(b"READY=1", target)

    return notify
