"""The spec itself. A new key is a field here, a rule in `checks` and a field in `spec.proto`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from yarn_gpu.base.units import parse_duration_s
from yarn_gpu.base.yamlfile import Seconds, SizeMib, to_dict
from yarn_gpu.errors import BadInputError
from yarn_gpu.spec import checkpoint_checks, checks, result_checks, runtime_checks
from yarn_gpu.spec.command.shell import bind
from yarn_gpu.spec.params import ParamError, fill
from yarn_gpu.spec.sweeps import After, Sweep

if TYPE_CHECKING:
    from yarn_gpu.v1 import spec_pb2


class ResourceRequest(msgspec.Struct, frozen=True, kw_only=True):
    """What each worker needs. Omitted CPUs and memory are a share of a node for each GPU."""

    gpus: int = 0
    # Where the nodes can never give `gpus`, accept as few as this.
    min_gpus: int | None = None
    cpus: int | None = None
    memory_mib: SizeMib | None = None
    # Part of the model's name, in any case.
    gpu_model: str | None = None
    min_gpu_memory_mib: SizeMib | None = None

    def __post_init__(self) -> None:
        checks.check_resources(self)


class BestCheckpoint(msgspec.Struct, frozen=True, kw_only=True):
    """Which checkpoint is kept as the best, beside the newest."""

    metric: str
    direction: Literal["min", "max"]

    def __post_init__(self) -> None:
        checkpoint_checks.check_best(self)


class CheckpointPolicy(msgspec.Struct, frozen=True, kw_only=True):
    """How a job saves. Having one at all means that the job can be stopped and resumed."""

    # A duration, or a number of steps such as "500 steps".
    every: str = "10m"
    keep: int = 3
    # Default: follows the measured save time.
    grace_s: Seconds | None = None
    best: BestCheckpoint | None = None
    # An absolute path or a URL. Default: in the job folder.
    dir: str | None = None
    # These two are for a command that does not use the training library. Default: SIGTERM.
    signal: str | None = None
    pattern: str | None = None
    # Whether Lightning and the Hugging Face Trainer get their adapter with no change to the script.
    adapter: Literal["auto", "none"] = "auto"

    def __post_init__(self) -> None:
        checkpoint_checks.check_policy(self)

    @property
    def stop_signal(self) -> str:
        return self.signal or "SIGTERM"

    @property
    def attaches_adapter(self) -> bool:
        """A job that sets `signal` or `pattern` has said that it saves by itself."""
        return self.adapter == "auto" and self.signal is None and self.pattern is None

    @property
    def every_steps(self) -> int | None:
        return checkpoint_checks.steps_in(self.every)

    @property
    def every_s(self) -> float | None:
        return None if self.every_steps else parse_duration_s(self.every)


class Runtime(msgspec.Struct, frozen=True, kw_only=True):
    """The software and the extra files that a job's ranks find, as docs/runtime.md describes."""

    # A folder or an archive of the submitter's, or the URL of an archive.
    venv: str | None = None
    conda: str | None = None
    requirements: str | None = None
    # The submitter's Python that `requirements` are installed for.
    python: str | None = None
    # The folder of an environment that every node has.
    installed: str | None = None
    image: str | None = None
    # From a name in the working folder to a URL, or to a path on the nodes.
    files: dict[str, str] = msgspec.field(default_factory=dict)
    archives: dict[str, str] = msgspec.field(default_factory=dict)
    # What `local_source` was uploaded as, or the version of `remote_source` at submit.
    environment_id: str | None = None

    def __post_init__(self) -> None:
        runtime_checks.check_runtime(self)

    @property
    def kind(self) -> str | None:
        """The key that names the environment."""
        return next((key for key in runtime_checks.KINDS if getattr(self, key)), None)

    @property
    def local_source(self) -> str | None:
        """The submitter's path that has to be uploaded."""
        source = self.venv or self.conda or self.requirements
        return None if source is None or "://" in source else source

    @property
    def remote_source(self) -> str | None:
        return None if self.local_source else self.venv or self.conda


class JobSpec(msgspec.Struct, frozen=True, kw_only=True):
    """A job, as docs/job-file.md describes it. A wrong value raises `BadInputError`."""

    name: str = "job"
    # One rank's command: a shell line, or a program and its arguments.
    command: str | tuple[str, ...]
    launcher: Literal["none", "mpi", "torch", "tensorflow"] = "none"
    workers: int = 1
    # Start with as few as this rather than wait.
    min_workers: int | None = None
    resources: ResourceRequest = msgspec.field(default_factory=ResourceRequest)
    ranks_per_worker: int | None = None
    params: dict[str, str] = msgspec.field(default_factory=dict)
    templates: tuple[str, ...] = ()
    env: dict[str, str] = msgspec.field(default_factory=dict)
    # Names only.
    secrets: tuple[str, ...] = ()
    runtime: Runtime | None = None
    workdir: str = "."
    # Paths of the workdir that are shipped although git ignores them. They may have wildcards.
    include: tuple[str, ...] = ()
    time_limit_s: Seconds | None = None
    time_slice_s: Seconds | None = None
    stall_timeout_s: Seconds | None = None
    retries: int = 0
    priority: int = 0
    queue: str = "default"
    node_label: str | None = None
    avoid_nodes: tuple[str, ...] = ()
    # Other than the default one, for delegation tokens.
    file_systems: tuple[str, ...] = ()
    checkpoint: CheckpointPolicy | None = None
    # Regular expressions whose named groups take metrics from the ranks' output.
    metrics: tuple[str, ...] = ()
    # A folder of the working folder whose files alone are the job's outputs.
    output_dir: str | None = None
    # Patterns in gitignore's syntax, for files of the working folder that are never stored.
    scratch: tuple[str, ...] = ()
    sweep: Sweep | None = None
    after: After | None = None

    def __post_init__(self) -> None:
        checks.check_job(self)
        result_checks.check_results(self)

    def with_params(self, point: dict[str, str]) -> "JobSpec":
        """The job of a sweep that has these params."""
        values = msgspec.structs.asdict(self)
        values.update(params=self.params | point, sweep=None)
        return JobSpec(**values)

    def jobs(self) -> Iterator["JobSpec"]:
        """What a submit queues: each job of its sweep, or else itself."""
        return map(self.with_params, self.sweep.points()) if self.sweep else iter((self,))

    def ranks_for(self, gpus: int) -> int:
        """Ranks on each worker, given the GPUs that it was really granted."""
        if self.ranks_per_worker is not None:
            return self.ranks_per_worker
        return max(1, gpus) if self.launcher in ("mpi", "torch") else 1

    def argv(self, shell: str = "/bin/sh") -> list[str]:
        """One rank's program and arguments. Run them with `argv_env()` in the environment."""
        if isinstance(self.command, str):
            return [shell, "-c", bind(self.command, self.params).text]
        return [self.fill(word) for word in self.command]

    def argv_env(self) -> dict[str, str]:
        """The variables from which a shell line takes its params."""
        return bind(self.command, self.params).env if isinstance(self.command, str) else {}

    def fill(self, text: str) -> str:
        """Replace each `${params.NAME}` in a template or a value of `env`."""
        try:
            return fill(text, self.params)
        except ParamError as error:
            raise BadInputError(str(error)) from None

    def to_dict(self) -> dict[str, Any]:
        """The job file's keys and values. Saved as JSON or YAML, it is a job file again."""
        return to_dict(self)

    def to_proto(self) -> "spec_pb2.JobSpec":
        from yarn_gpu.spec import wire  # protobuf is slow to import, and a dry run needs none

        return wire.to_proto(self)

    @staticmethod
    def from_proto(message: "spec_pb2.JobSpec") -> "JobSpec":
        """Validates as fully as the constructor does, and opens no file."""
        from yarn_gpu.spec import wire

        return wire.from_proto(message)
