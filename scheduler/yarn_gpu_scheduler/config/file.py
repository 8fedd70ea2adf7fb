"""The keys of the configuration file, and their checks. docs/operating.md explains each key."""

import math
import re
import socket
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from yarn_gpu.base.units import format_duration, parse_duration_s
from yarn_gpu.base.yamlfile import BadKeyError, Seconds, SizeMib, Unit
from yarn_gpu.errors import BadInputError
from yarn_gpu.protocol import leases
from yarn_gpu.protocol.rpc.endpoint import split_address, stays_on_this_machine
from yarn_gpu.spec.checks import check_label
from yarn_gpu.spec.model import MAX_TIME_S
from yarn_gpu_scheduler.config.accounts import NAME_RULE, is_name
from yarn_gpu_scheduler.config.notify import Notify
from yarn_gpu_scheduler.core.model.policy import ReserveAfter
from yarn_gpu_scheduler.core.model.settings import QueueLimits, Settings
from yarn_gpu_scheduler.core.model.shares import DEFAULT_HALF_LIFE_S

# This is long enough for a job's last processes to be gone. It also catches `90m` meant as months.
_MIN_KEPT_S = 24 * 3600
_ORIGIN = re.compile(r"https?://([a-z0-9._-]+|\[[0-9a-f:.]+\])(:(?P<port>[0-9]{1,5}))?/?", re.I)
# Any other @ or / would make a part of the password the host's name, which messages show.
_HOST = r"([^@/?:,\[\]\s]*|\[[^@/\]\s]*\])(:[0-9]+)?"
_STATE_URL = re.compile(rf"postgres(ql)?://([^@/\s]*@)?{_HOST}(,{_HOST})*([/?][^@\s]*)?")


class Access(msgspec.Struct, frozen=True, kw_only=True):
    """Who may call the scheduler, how callers prove who they are, and the limits on each."""

    # The principal for which Kerberos callers get a ticket. Without it, only tokens are accepted.
    principal: str | None = None
    keytab_file: str | None = None
    # In these realms, NAME@REALM is the user NAME. The default is the realm of `principal`.
    realms: tuple[str, ...] = ()
    # Maps any other principal to its user.
    principals: dict[str, str] = msgspec.field(default_factory=dict)
    operators: tuple[str, ...] = ()
    operator_groups: tuple[str, ...] = ()
    # Serve ordinary users even where their jobs can read the scheduler's state.
    trust_all_users: bool = False
    audit_file: str | None = None
    max_jobs_per_user: int = 10_000
    max_uploads_per_user_mib: SizeMib = 20 * 1024
    max_streams_per_user: int = 256
    # In a second, on average.
    max_calls_per_user: int = 500

    def __post_init__(self) -> None:
        if self.principal and not self.keytab_file:
            raise BadKeyError("principal", "needs keytab_file beside it.")
        for key in ("keytab_file", "realms", "principals"):
            if getattr(self, key) and not self.principal:
                raise BadKeyError(key, "needs principal beside it.")
        for principal in self.principals:
            if "@" not in principal:
                raise BadKeyError("principals", f"{principal!r} needs its realm: NAME@REALM.")
        for key, names in (("operators", self.operators), ("principals", self.principals.values())):
            for name in names:
                if not is_name(name):
                    raise BadKeyError(key, f"{name!r} is not a user's name. {NAME_RULE}")
        for key in ("max_jobs_per_user", "max_streams_per_user", "max_calls_per_user"):
            if getattr(self, key) < 1:
                raise BadKeyError(key, "must be at least 1.")


class Dashboard(msgspec.Struct, frozen=True, kw_only=True):
    """Whether and where the dashboard is served."""

    enabled: bool = True
    # If the API stays on this machine, the default is a free port on loopback. Otherwise no port
    # opens by default.
    listen: str | None = None
    # The address that browsers open, if a proxy stands in between.
    url: str | None = None

    def __post_init__(self) -> None:
        _check_listen(self.listen, example="0.0.0.0:7392")
        if self.url is not None:
            if not (match := _ORIGIN.fullmatch(self.url)) or int(match["port"] or 0) > 65535:
                raise BadKeyError("url", "must be https://HOST or https://HOST:PORT, with no path.")
            if self.listen is None:
                raise BadKeyError("url", "needs listen beside it.")


class Monitoring(msgspec.Struct, frozen=True, kw_only=True):
    """Where metrics and the health check are served, and the format of the log."""

    listen: str | None = None
    log_format: Literal["text", "json"] = "text"

    def __post_init__(self) -> None:
        _check_listen(self.listen, example="127.0.0.1:7391")


class Retention(msgspec.Struct, frozen=True, kw_only=True):
    """How long ended jobs and unused environments are kept."""

    jobs_s: Seconds | None = None
    environments_s: Seconds | None = None
    dry_run: bool = False

    def __post_init__(self) -> None:
        for key, kept_s in (("jobs", self.jobs_s), ("environments", self.environments_s)):
            if kept_s is not None and kept_s < _MIN_KEPT_S:
                raise BadKeyError(key, "must be at least 1d. Leave it out to keep them for ever.")


def _check_early_masters(count: int) -> None:
    if not 0 <= count <= 100:
        raise BadKeyError("early_masters", "must be from 0 to 100.")


class Yarn(msgspec.Struct, frozen=True, kw_only=True):
    """How the scheduler logs in to Hadoop, and how it launches masters."""

    python: str | None = None
    master_memory_mib: SizeMib = 512
    master_heartbeat_s: Seconds = 0.2
    # How many masters may wait for an allocation. With 0, each application serves only one.
    early_masters: int = 4
    principal: str | None = None
    keytab_file: str | None = None
    # Run each job as its owner. By default only under Kerberos, where it cannot be turned off.
    impersonate: bool | None = None
    # These users are never impersonated. Nor are Hadoop's accounts, root and the scheduler's own.
    system_users: tuple[str, ...] = ()
    # Under Kerberos, jobs may name these file systems besides the default one and the site's name
    # services.
    file_systems: tuple[str, ...] = ()
    # Under Kerberos, use WebHDFS even if it carries delegation tokens over plain HTTP.
    allow_plain_http: bool = False
    # The default is the lifetime of a delegation token from the default file system.
    token_lifetime_s: Seconds | None = None

    def __post_init__(self) -> None:
        _check_early_masters(self.early_masters)
        if self.principal and not self.keytab_file:
            raise BadKeyError("principal", "needs keytab_file beside it.")
        if self.keytab_file and not self.principal:
            raise BadKeyError("keytab_file", "needs principal beside it.")
        for index, url in enumerate(self.file_systems):
            if not re.fullmatch(r"[a-z][a-z0-9]*://[\w.:@-]+/?", url, re.ASCII):
                problem = "is not a file system; write one such as hdfs://archive:8020."
                raise BadKeyError(f"file_systems[{index}]", problem)
        if self.token_lifetime_s is not None and self.token_lifetime_s < 1:
            raise BadKeyError("token_lifetime", "must be at least 1s.")


class Queue(msgspec.Struct, frozen=True, kw_only=True):
    """One of the scheduler's queues: its YARN queue, its quotas, and who may use it."""

    yarn_queue: str = "default"
    guaranteed_gpus: int = 0
    max_gpus: int | None = None
    max_gpus_per_user: int | None = None
    node_label: str | None = None
    stop_any: bool = False
    time_slice_s: Seconds | None = None
    default_time_limit_s: Seconds | None = None
    max_time_limit_s: Seconds | None = None
    # These may submit to the queue. If both are empty, everyone may.
    users: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    # Without it, operators may give any priority, and other users none above 0.
    max_priority: int | None = None

    def __post_init__(self) -> None:
        for key in ("time_slice", "default_time_limit", "max_time_limit"):
            if (seconds := getattr(self, f"{key}_s")) is not None and seconds < 1:
                raise BadKeyError(key, "must be at least 1s.")
        for key in ("default_time_limit", "max_time_limit"):
            if (getattr(self, f"{key}_s") or 0) > MAX_TIME_S:
                most = format_duration(MAX_TIME_S)
                raise BadKeyError(key, f"must be at most {most}. For no limit, leave it out.")
        if self.max_time_limit_s and (self.default_time_limit_s or 0) > self.max_time_limit_s:
            most = format_duration(self.max_time_limit_s)
            raise BadKeyError("default_time_limit", f"must be at most max_time_limit, {most}.")
        for key in ("guaranteed_gpus", "max_gpus", "max_gpus_per_user"):
            if (getattr(self, key) or 0) < 0:
                raise BadKeyError(key, "must be at least 0.")
        if self.max_gpus is not None and self.guaranteed_gpus > self.max_gpus:
            raise BadKeyError("guaranteed_gpus", f"must be at most max_gpus, {self.max_gpus}.")
        if self.node_label:
            check_label("node_label", self.node_label)

    @property
    def time_limit_s(self) -> float | None:
        """The time limit of a job that sets none."""
        return self.default_time_limit_s or self.max_time_limit_s

    @property
    def limits(self) -> QueueLimits:
        return QueueLimits(
            guaranteed_gpus=self.guaranteed_gpus,
            max_gpus=self.max_gpus,
            max_gpus_per_user=self.max_gpus_per_user,
            partition=self.node_label,
            stop_any=self.stop_any,
        )


class FairShare(msgspec.Struct, frozen=True, kw_only=True):
    """How recent GPU time is counted, and how much of it each user is due."""

    half_life_s: Seconds = DEFAULT_HALF_LIFE_S
    # A user who is not named has a weight of 1.
    weights: dict[str, float] = msgspec.field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.half_life_s < 1:
            raise BadKeyError("half_life", "must be at least 1s.")
        for user, weight in self.weights.items():
            if not 1e-6 <= weight <= 1e6:
                raise BadKeyError(f"weights.{user}", "must be between 0.000001 and 1000000.")


class Node(msgspec.Struct, frozen=True, kw_only=True):
    """Facts that the backend cannot find out, for the nodes whose names match a pattern."""

    # Only where YARN does not count GPUs.
    gpus: int | None = None
    gpu_model: str = ""
    gpu_memory_mib: SizeMib = 0
    rack: str = ""
    label: str = ""


class Tls(msgspec.Struct, frozen=True, kw_only=True):
    """The site's own certificate, in place of the scheduler's self-signed one."""

    certificate_file: str
    key_file: str


class Local(msgspec.Struct, frozen=True, kw_only=True):
    """Simulated nodes, in place of this machine's own resources."""

    nodes: int = 1
    gpus: int = 0
    cpus: int = 16
    memory_mib: SizeMib = 32768
    # As `yarn.early_masters`. A local master starts so quickly that this is only for trying it out.
    early_masters: int = 0

    def __post_init__(self) -> None:
        _check_early_masters(self.early_masters)
        for key, least in (("nodes", 1), ("gpus", 0), ("cpus", 1)):
            if getattr(self, key) < least:
                raise BadKeyError(key, f"must be at least {least}.")


def parse_reserve_after(text: str) -> ReserveAfter:
    word = text.strip().lower()
    if word in ("strict", "never"):
        return "strict" if word == "strict" else math.inf
    try:
        return parse_duration_s(text)
    except ValueError as error:
        raise ValueError(f"{error}. It may also be strict or never") from None


def _format_reserve_after(value: ReserveAfter) -> str:
    return value if value == "strict" else "never" if value == math.inf else format_duration(value)


_RESERVE_AFTER = Unit("_s", parse_reserve_after, _format_reserve_after)


class Config(msgspec.Struct, frozen=True, kw_only=True):
    """The whole configuration file. Only `queues` changes while the scheduler runs."""

    state_dir: str
    # Without it, the state is in SQLite and in files, in `state_dir`. It may hold a password.
    state_url: str | None = None
    state_key_file: str | None = None
    # How long a standby waits for an active scheduler that has fallen silent.
    state_lease_s: Seconds = 6
    backend: Literal["yarn", "local"] = "yarn"
    listen: str | None = None
    advertise: str | None = None
    tls: Tls | None = None
    job_root: str | None = None
    checkpoint_roots: tuple[str, ...] = ()
    policy: Literal["gpu-fifo", "fifo", "fair", "fair-share"] = "gpu-fifo"
    # Without it, the policy's default applies.
    reserve_after_s: Annotated[ReserveAfter, _RESERVE_AFTER] | None = None
    fair_share: FairShare = msgspec.field(default_factory=FairShare)
    start_timeout_s: Seconds = 120
    max_grace_s: Seconds = 120
    silence_timeout_s: Seconds = leases.DEFAULT_SILENCE_S
    # How long a gang keeps its containers while it waits for a store that is down or full.
    storage_timeout_s: Seconds = 1800
    # The most that one worker stores of its working folder.
    max_kept_size_mib: SizeMib = 100 << 10
    max_kept_files: int = 1_000_000
    # The most of `runtime.files` that a node keeps for one user on one disk.
    data_cache_size_mib: SizeMib = 100 << 10
    queues: dict[str, Queue] = msgspec.field(default_factory=lambda: {"default": Queue()})
    nodes: dict[str, Node] = msgspec.field(default_factory=dict)
    simulated_gpus: bool = False
    access: Access = msgspec.field(default_factory=Access)
    dashboard: Dashboard = msgspec.field(default_factory=Dashboard)
    monitoring: Monitoring = msgspec.field(default_factory=Monitoring)
    notify: Notify = msgspec.field(default_factory=Notify)
    retention: Retention = msgspec.field(default_factory=Retention)
    yarn: Yarn = msgspec.field(default_factory=Yarn)
    local: Local | None = None

    def __post_init__(self) -> None:
        if self.backend == "yarn" and self.listen is None:
            raise BadKeyError("listen", "is required on YARN: masters call it. Try 0.0.0.0:7390.")
        if self.backend == "yarn" and self.job_root is None:
            raise BadKeyError("job_root", "is required on YARN. Try hdfs:///user/NAME/yarn-gpu.")
        if self.local and self.local.gpus and not self.simulated_gpus:
            raise BadKeyError("local", "has simulated GPUs, so set `simulated_gpus: true`.")
        least_s, most_s = leases.MIN_SILENCE_S, leases.MAX_SILENCE_S
        if not least_s <= self.silence_timeout_s <= most_s:
            limits = f"{format_duration(least_s)} and {format_duration(most_s)}"
            raise BadKeyError("silence_timeout", f"must be between {limits}.")
        if self.max_kept_files < 1:
            raise BadKeyError("max_kept_files", "must be at least 1.")
        if not self.queues:
            raise BadKeyError("queues", "must name at least one queue.")
        for pattern, node in self.nodes.items():
            if (node.gpus or 0) < 0:
                raise BadKeyError(f"nodes.{pattern}.gpus", "must be at least 0.")
            if self.backend == "yarn" and (node.rack or node.label):
                raise BadKeyError(
                    f"nodes.{pattern}", "racks and labels are YARN's; set them there."
                )
        try:
            stays_on_this_machine(self.listen or "unix:")
        except BadInputError as error:
            raise BadKeyError("listen", str(error)) from None
        self._check_state()

    def _check_state(self) -> None:
        if not 1 <= self.state_lease_s <= 300:
            raise BadKeyError("state_lease", "must be between 1s and 5m.")
        if self.state_url is None:
            if self.state_key_file:
                raise BadKeyError("state_key_file", "needs state_url beside it.")
            return
        if not _STATE_URL.fullmatch(self.state_url):
            raise BadKeyError(
                "state_url",
                "must be postgresql://USER@HOST:PORT/DATABASE. In a user or password, write @ as "
                "%40, / as %2F and a space as %20.",
            )
        if not self.state_key_file:
            raise BadKeyError(
                "state_url",
                "needs state_key_file beside it: a key that all its schedulers share. Create one "
                "with `(umask 077; openssl rand -hex 32 > state.key)`.",
            )
        is_socket = not self.listen or self.listen.startswith("unix:")
        if not is_socket and not split_address(self.listen or "")[1]:
            raise BadKeyError("listen", "needs a fixed port with state_url. Try 0.0.0.0:7390.")

    @property
    def core_settings(self) -> Settings:
        """The core's settings, to which a backend adds what it knows of the cluster."""
        return Settings(
            start_timeout_s=self.start_timeout_s,
            max_grace_s=self.max_grace_s,
            silence_s=self.silence_timeout_s,
            storage_timeout_s=self.storage_timeout_s,
            queues={name: queue.limits for name, queue in self.queues.items()},
        )

    @property
    def job_folders(self) -> str:
        """The folder that holds every job's folder: `job_root`, or its default."""
        return (self.job_root or f"{self.state_dir}/jobs").rstrip("/")

    @property
    def local_folders(self) -> tuple[Path, ...]:
        """The folders of the local backend's containers and environments, which a standby shares.

        New ones go into the first. The second has those from before the state was moved.
        """
        if not (self.backend == "local" and self.job_root and "://" not in self.job_root):
            return (Path(self.state_dir),)
        own, shared = Path(self.state_dir), Path(self.job_folders, ".local")
        return (shared, own) if self.state_url else (own, shared)

    @property
    def audit_file(self) -> Path:
        return Path(self.access.audit_file or Path(self.state_dir, "audit.log"))

    def advertised_host(self, listening_on: str) -> str:
        """Return the name under which other machines reach a port that is bound to this host."""
        is_wildcard = listening_on in ("0.0.0.0", "::")
        return self.advertise or (socket.getfqdn() if is_wildcard else listening_on)


def _check_listen(address: str | None, example: str) -> None:
    try:
        if address is not None:
            split_address(address)
    except BadInputError:
        raise BadKeyError("listen", f"must be HOST:PORT. Try {example}.") from None
