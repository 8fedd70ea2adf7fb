"""The job spec: every key of a job file, with its type, default, description and bounds.

To add a key, add a field here and a field of the same name to `spec.proto`. The job file's reader,
`--set`, the JSON Schema and the conversion to protobuf all follow from these fields.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec

from yarn_gpu.base.units import parse_duration_s
from yarn_gpu.base.yamlfile import Key, Seconds, SizeMib, to_dict
from yarn_gpu.errors import BadInputError
from yarn_gpu.spec import checks, role_checks, section_checks
from yarn_gpu.spec.command.shell import bind
from yarn_gpu.spec.notify import Notify
from yarn_gpu.spec.params import ParamError, fill
from yarn_gpu.spec.sweeps import After, Direction, Sweep

if TYPE_CHECKING:
    from yarn_gpu.v1 import spec_pb2

_WORKERS = (1, checks.MAX_WORKERS)
_RANKS_PER_WORKER = (1, 1024)
_GPUS = (0, 1024)
_MEMORY_MIB = (1, 2**30)
MAX_TIME_S = 3650 * 86400
_TIME_S = (1, MAX_TIME_S)


class ResourceRequest(msgspec.Struct, frozen=True, kw_only=True):
    """What each worker needs. Omitted CPUs and memory are a share of a node for each GPU."""

    gpus: Annotated[int, Key("GPUs for each worker. Default: 0.", _GPUS)] = 0
    min_gpus: Annotated[
        int | None, Key("Where no node can ever give `gpus`, accept as few as this.", _GPUS)
    ] = None
    cpus: Annotated[
        int | None,
        Key("CPUs for each worker. Default: a share of a node for each GPU.", (1, 65_536)),
    ] = None
    memory_mib: Annotated[
        SizeMib | None,
        Key("Memory for each worker, such as 32GiB. Default: a share for each GPU.", _MEMORY_MIB),
    ] = None
    gpu_model: Annotated[str | None, Key("Part of the GPU model's name, such as a100.")] = None
    min_gpu_memory_mib: Annotated[
        SizeMib | None, Key("The least memory of each GPU, such as 40GiB.", _MEMORY_MIB)
    ] = None

    def __post_init__(self) -> None:
        checks.check_resources(self)


class Role(msgspec.Struct, frozen=True, kw_only=True):
    """One kind of worker in a job. A key that it leaves out has the job's own value."""

    command: Annotated[
        str | tuple[str, ...] | None, Key("The command of the role's ranks. Default: the job's.")
    ] = None
    workers: Annotated[int | None, Key("The role's containers. Default: the job's.", _WORKERS)] = (
        None
    )
    resources: Annotated[
        ResourceRequest | None, Key("What each of its workers needs, in place of all of the job's.")
    ] = None
    ranks_per_worker: Annotated[int | None, Key("Default: the job's.", _RANKS_PER_WORKER)] = None
    env: Annotated[dict[str, str], Key("Variables for its ranks, on top of the job's.")] = {}
    node_label: Annotated[
        str | None, Key("Only nodes with this YARN label. Default: the job's.")
    ] = None
    helper: Annotated[
        bool | None,
        Key("Stop it when the others have finished. Default: only for TensorFlow's ps."),
    ] = None

    def __post_init__(self) -> None:
        checks.numbers_to_text(self, "env")
        checks.check_fields(self)


class BestCheckpoint(msgspec.Struct, frozen=True, kw_only=True):
    """Chooses the best checkpoint, which is kept in addition to the newest ones."""

    metric: Annotated[str, Key("A name given to run.log.")]
    direction: Direction

    def __post_init__(self) -> None:
        checks.check_fields(self)
        checks.check_text("metric", self.metric)


class CheckpointPolicy(msgspec.Struct, frozen=True, kw_only=True):
    """How a job saves checkpoints. A job that has a policy can be stopped and resumed."""

    every: Annotated[str, Key("How often to save, such as 10m or 500 steps. Default: 10m.")] = "10m"
    keep: Annotated[int, Key("How many of the newest are kept. Default: 3.", (1, 1000))] = 3
    grace_s: Annotated[
        Seconds | None,
        Key("How long a stop waits for the save. Default: follows the measured time.", (1, 86400)),
    ] = None
    best: Annotated[
        BestCheckpoint | None, Key("Also keep the checkpoint with the best value of a metric.")
    ] = None
    dir: Annotated[
        str | None, Key("An absolute path or a URL to save in. Default: the job folder.")
    ] = None
    signal: Annotated[
        str | None, Key("What tells a command without the library to save. Default: SIGTERM.")
    ] = None
    pattern: Annotated[
        str | None, Key("For a command without the library, the files that make a checkpoint.")
    ] = None
    adapter: Annotated[
        Literal["auto", "none"],
        Key("auto, the default, saves and resumes Lightning and the Trainer unaided."),
    ] = "auto"
    restore: Annotated[
        Literal["all", "own"],
        Key("With own, a worker fetches no other's shards at an unchanged size. Default: all."),
    ] = "all"

    def __post_init__(self) -> None:
        section_checks.check_policy(self)

    @property
    def stop_signal(self) -> str:
        return self.signal or "SIGTERM"

    @property
    def attaches_adapter(self) -> bool:
        """Whether to attach an adapter. A job with `signal` or `pattern` saves by itself."""
        return self.adapter == "auto" and self.signal is None and self.pattern is None

    @property
    def every_steps(self) -> int | None:
        return section_checks.steps_in(self.every)

    @property
    def every_s(self) -> float | None:
        return None if self.every_steps else parse_duration_s(self.every)


class Elastic(msgspec.Struct, frozen=True, kw_only=True):
    """Lets a job change its number of workers while it runs, as docs/elastic.md describes."""

    grow_after_s: Annotated[
        Seconds,
        Key("How long GPUs must be idle before the job grows into them. Default: 5m.", _TIME_S),
    ] = 300.0

    def __post_init__(self) -> None:
        checks.check_fields(self)


class Runtime(msgspec.Struct, frozen=True, kw_only=True):
    """The software and the extra files that a job's ranks find, as docs/runtime.md describes."""

    venv: Annotated[
        str | None, Key("A virtualenv: its folder, an archive, or an archive's URL.")
    ] = None
    conda: Annotated[
        str | None, Key("A conda environment: its folder, an archive, or an archive's URL.")
    ] = None
    requirements: Annotated[
        str | None, Key("A requirements file, which is installed at submit.")
    ] = None
    python: Annotated[str | None, Key("The Python that `requirements` are installed for.")] = None
    installed: Annotated[str | None, Key("The folder of an environment that every node has.")] = (
        None
    )
    image: Annotated[str | None, Key("A Docker image.")] = None
    files: Annotated[
        dict[str, str],
        Key("From a name in the working folder to a file, a folder, a glob or a job:// URL."),
    ] = {}
    archives: Annotated[dict[str, str], Key("From a name to an archive, which is unpacked.")] = {}
    # For `remote_source`, this is the version that the archive had at submit.
    environment_id: Annotated[
        str | None, Key("Filled in at submit: what the environment was uploaded as.")
    ] = None

    def __post_init__(self) -> None:
        section_checks.check_runtime(self)

    @property
    def kind(self) -> str | None:
        """The name of the key that gives the environment, such as "venv"."""
        return next((key for key in section_checks.KINDS if getattr(self, key)), None)

    @property
    def local_source(self) -> str | None:
        """The environment's path on the submitter's machine, if it has to be uploaded."""
        source = self.venv or self.conda or self.requirements
        return None if source is None or "://" in source else source

    @property
    def remote_source(self) -> str | None:
        return None if self.local_source else self.venv or self.conda


class JobSpec(msgspec.Struct, frozen=True, kw_only=True):
    """A job, as docs/job-file.md describes it. A wrong value raises `BadInputError`."""

    name: Annotated[
        str, Key("A label. Default: the file's stem, or for job.yaml its folder's name.")
    ] = "job"
    command: Annotated[
        str | tuple[str, ...],
        Key("One rank's command: a shell line, or a list that runs with no shell."),
    ] = ""
    launcher: Annotated[
        Literal["none", "mpi", "torch", "tensorflow"],
        Key("How the ranks are started and find each other. Default: none."),
    ] = "none"
    workers: Annotated[
        int, Key("Containers. All start together or none does. Default: 1.", _WORKERS)
    ] = 1
    min_workers: Annotated[
        int | None, Key("Rather than wait, start with as few workers as this.", _WORKERS)
    ] = None
    elastic: Annotated[
        Elastic | None,
        Key("Present, even as {}: the job shrinks and grows between min_workers and workers."),
    ] = None
    resources: Annotated[ResourceRequest, Key("What each worker needs.")] = msgspec.field(
        default_factory=ResourceRequest
    )
    ranks_per_worker: Annotated[
        int | None,
        Key("Default: one for each GPU under mpi and torch, otherwise 1.", _RANKS_PER_WORKER),
    ] = None
    roles: Annotated[
        dict[str, Role], Key("Kinds of workers in one gang, each with its own command and size.")
    ] = {}
    params: Annotated[dict[str, str], Key("Values for ${params.NAME}.")] = {}
    templates: Annotated[
        tuple[str, ...], Key("Files whose ${params.NAME} are filled in for each attempt.")
    ] = ()
    env: Annotated[dict[str, str], Key("Variables for every rank.")] = {}
    secrets: Annotated[
        tuple[str, ...], Key("Names of variables to take from your environment at submit.")
    ] = ()
    runtime: Annotated[
        Runtime | None,
        Key("The software and extra files that ranks find. Default: what the nodes have."),
    ] = None
    workdir: Annotated[str, Key("The folder to snapshot. Default: the job file's.")] = "."
    include: Annotated[
        tuple[str, ...], Key("Paths in workdir that are shipped although git ignores them.")
    ] = ()
    time_limit_s: Annotated[
        Seconds | None,
        Key("For all attempts together, such as 3d. Then it saves if it can, and fails.", _TIME_S),
    ] = None
    time_slice_s: Annotated[
        Seconds | None,
        Key("For one attempt, such as 2h. Then it queues again. Needs `checkpoint`.", _TIME_S),
    ] = None
    stall_timeout_s: Annotated[
        Seconds | None,
        Key("How long ranks may go without a step before they count as hung.", _TIME_S),
    ] = None
    retries: Annotated[
        int, Key("How many failed attempts are tried again. Default: 0.", (0, 1000))
    ] = 0
    priority: Annotated[int, Key("Higher goes first. Default: 0.", (-(2**31), 2**31 - 1))] = 0
    queue: Annotated[str, Key("The queue to wait in.")] = "default"
    node_label: Annotated[str | None, Key("Only nodes with this YARN label.")] = None
    avoid_nodes: Annotated[
        tuple[str, ...], Key("Nodes to stay off, as `yarn-gpu nodes` names them.")
    ] = ()
    file_systems: Annotated[
        tuple[str, ...], Key("Under Kerberos, other file systems that the ranks need tokens for.")
    ] = ()
    checkpoint: Annotated[
        CheckpointPolicy | None, Key("Present, even as {}: the job can be stopped and resumed.")
    ] = None
    metrics: Annotated[
        tuple[str, ...],
        Key("Regular expressions whose named groups take metrics from the ranks' output."),
    ] = ()
    output_dir: Annotated[
        str | None, Key("A folder of the working folder whose files alone are the job's outputs.")
    ] = None
    scratch: Annotated[
        tuple[str, ...],
        Key("Patterns in gitignore's syntax, for files that are not worth storing."),
    ] = ()
    sweep: Annotated[
        Sweep | None, Key("One submit queues a job for each combination of params.")
    ] = None
    after: Annotated[
        After | None, Key("Jobs or sweeps that must end before this job joins the queue.")
    ] = None
    notify: Annotated[
        Notify | None, Key("Who is told, by mail or webhook, when it ends or is suspended.")
    ] = None

    def __post_init__(self) -> None:
        checks.check_job(self)
        checks.check_results(self)
        role_checks.check_roles(self)

    def with_params(self, point: dict[str, str]) -> "JobSpec":
        """Return the spec of one job of this sweep: the job whose params are `point`."""
        values = msgspec.structs.asdict(self)
        values.update(params=self.params | point, sweep=None)
        return JobSpec(**values)

    def jobs(self) -> Iterator["JobSpec"]:
        """Return the specs that a submit queues: each job of the sweep, or else this spec."""
        return map(self.with_params, self.sweep.points()) if self.sweep else iter((self,))

    def role_names(self) -> list[str]:
        """Return the roles in the order of their workers. A job without roles has the role ""."""

        def order(name: str) -> tuple[bool, int]:
            # Worker 0's files win over the others', and TensorFlow's chief writes the model.
            tasks = {"chief": -1, "ps": 1, "evaluator": 1} if self.launcher == "tensorflow" else {}
            return self.is_helper(name), tasks.get(name, 0)

        return sorted(self.roles, key=order) or [""]

    def is_helper(self, role: str) -> bool:
        if role and (helper := self.roles[role].helper) is not None:
            return helper
        # A parameter server never ends by itself.
        return self.launcher == "tensorflow" and role == "ps"

    def for_role(self, name: str) -> "JobSpec":
        """Return the spec, without roles, that one role's workers run. The role "" is the job."""
        if not name:
            return self
        role, values = self.roles[name], msgspec.structs.asdict(self)
        for key in ("command", "workers", "resources", "ranks_per_worker", "node_label"):
            if (value := getattr(role, key)) is not None:
                values[key] = value
        values.update(env=self.env | role.env, roles={})
        if self.is_helper(name) and self.launcher in ("mpi", "torch"):
            values["launcher"] = "none"  # A helper is outside the launcher's world.
        return JobSpec(**values)

    def ranks_for(self, gpus: int) -> int:
        """Return the number of ranks on a worker that was granted `gpus` GPUs."""
        if self.ranks_per_worker is not None:
            return self.ranks_per_worker
        return max(1, gpus) if self.launcher in ("mpi", "torch") else 1

    def argv(self, shell: str = "/bin/sh") -> list[str]:
        """Return a rank's program and arguments, which need `argv_env()` in the environment."""
        if isinstance(self.command, str):
            return [shell, "-c", bind(self.command, self.params).text]
        return [self.fill(word) for word in self.command]

    def argv_env(self) -> dict[str, str]:
        """Return the variables from which a shell line takes its params."""
        return bind(self.command, self.params).env if isinstance(self.command, str) else {}

    def fill(self, text: str) -> str:
        """Replace each `${params.NAME}` in a template or a value of `env`."""
        try:
            return fill(text, self.params)
        except ParamError as error:
            raise BadInputError(str(error)) from None

    def to_dict(self) -> dict[str, Any]:
        """Return the keys and values. Saved as JSON or YAML, they are a job file again."""
        return to_dict(self)

    def to_proto(self) -> "spec_pb2.JobSpec":
        # Imported here because protobuf is slow to import, and a dry run does not need it.
        from yarn_gpu.spec import wire
        from yarn_gpu.v1 import spec_pb2

        return wire.to_proto(self, spec_pb2.JobSpec)

    @staticmethod
    def from_proto(message: "spec_pb2.JobSpec") -> "JobSpec":
        """Convert a message, with all the checks of the constructor. This opens no file."""
        from yarn_gpu.spec import wire  # imported here for the same reason as in `to_proto`

        return wire.from_proto(message, JobSpec)
