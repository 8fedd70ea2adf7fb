"""A spec as a protobuf message."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message

from yarn_gpu.base.yamlfile import BadKeyError
from yarn_gpu.base.yamlfile.fields import join_key
from yarn_gpu.spec.model import BestCheckpoint, CheckpointPolicy, JobSpec, ResourceRequest, Runtime
from yarn_gpu.spec.sweeps import After, Ranking, Sweep
from yarn_gpu.v1 import spec_pb2

_LAUNCHERS = {
    "none": spec_pb2.LAUNCHER_NONE,
    "mpi": spec_pb2.LAUNCHER_MPI,
    "torch": spec_pb2.LAUNCHER_TORCH,
    "tensorflow": spec_pb2.LAUNCHER_TENSORFLOW,
}
_ADAPTERS = {"auto": spec_pb2.ADAPTER_AUTO, "none": spec_pb2.ADAPTER_NONE}
_DIRECTIONS = {"min": spec_pb2.DIRECTION_MIN, "max": spec_pb2.DIRECTION_MAX}


def to_proto(spec: JobSpec) -> spec_pb2.JobSpec:
    message = spec_pb2.JobSpec(
        name=spec.name,
        launcher=_LAUNCHERS[spec.launcher],
        workers=spec.workers,
        min_workers=spec.min_workers,
        resources=spec_pb2.ResourceRequest(
            gpus=spec.resources.gpus,
            min_gpus=spec.resources.min_gpus,
            cpus=spec.resources.cpus,
            memory_mib=spec.resources.memory_mib,
            gpu_model=spec.resources.gpu_model or "",
            min_gpu_memory_mib=spec.resources.min_gpu_memory_mib,
        ),
        ranks_per_worker=spec.ranks_per_worker,
        params=spec.params,
        templates=spec.templates,
        env=spec.env,
        secrets=spec.secrets,
        workdir=spec.workdir,
        include=spec.include,
        retries=spec.retries,
        priority=spec.priority,
        queue=spec.queue,
        node_label=spec.node_label or "",
        avoid_nodes=spec.avoid_nodes,
        time_limit=_duration(spec.time_limit_s),
        time_slice=_duration(spec.time_slice_s),
        stall_timeout=_duration(spec.stall_timeout_s),
        file_systems=spec.file_systems,
        metrics=spec.metrics,
        output_dir=spec.output_dir or "",
        scratch=spec.scratch,
        checkpoint=_policy_to_proto(spec.checkpoint) if spec.checkpoint else None,
        runtime=runtime_to_proto(spec.runtime) if spec.runtime else None,
        sweep=_sweep_to_proto(spec.sweep) if spec.sweep else None,
        after=spec_pb2.After(**msgspec.structs.asdict(spec.after)) if spec.after else None,
    )
    if isinstance(spec.command, str):
        message.shell = spec.command
    else:
        message.argv.words.extend(spec.command)
    return message


def runtime_to_proto(runtime: Runtime) -> spec_pb2.Runtime:
    return spec_pb2.Runtime(**msgspec.structs.asdict(runtime))


def _policy_to_proto(policy: CheckpointPolicy) -> spec_pb2.CheckpointPolicy:
    message = spec_pb2.CheckpointPolicy(
        every=policy.every,
        keep=policy.keep,
        grace=_duration(policy.grace_s),
        signal=policy.signal or "",
        adapter=_ADAPTERS[policy.adapter],
        pattern=policy.pattern or "",
        dir=policy.dir or "",
    )
    if policy.best:
        message.best.metric = policy.best.metric
        message.best.direction = _DIRECTIONS[policy.best.direction]
    return message


def _sweep_to_proto(sweep: Sweep) -> spec_pb2.SweepSpec:
    return spec_pb2.SweepSpec(
        grid={name: spec_pb2.SweepValues(values=values) for name, values in sweep.grid.items()},
        list=[spec_pb2.SweepPoint(params=entry) for entry in sweep.list],
        max_running=sweep.max_running,
        best=ranking_to_proto(sweep.best) if sweep.best else None,
    )


def ranking_to_proto(best: Ranking) -> spec_pb2.Ranking:
    return spec_pb2.Ranking(metric=best.metric, direction=_DIRECTIONS[best.direction])


def _duration(seconds: float | None) -> Duration | None:
    if seconds is None:
        return None
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return Duration(seconds=whole, nanos=milliseconds * 1_000_000)


def from_proto(message: spec_pb2.JobSpec) -> JobSpec:
    values = _present(message)
    shell, argv = values.pop("shell", ""), values.pop("argv", None)
    values["command"] = shell if argv is None else tuple(argv.words)
    for key in (
        "templates",
        "secrets",
        "avoid_nodes",
        "file_systems",
        "metrics",
        "scratch",
        "include",
    ):
        values[key] = tuple(values.get(key, ()))
    for key in ("params", "env"):
        values[key] = dict(sorted(values.get(key, {}).items()))  # a map has no order on the wire
    if "launcher" in values:
        values["launcher"] = _name_of("launcher", message.launcher, _LAUNCHERS)
    with _under("resources"):
        values["resources"] = ResourceRequest(**_present(message.resources))
    if "checkpoint" in values:
        with _under("checkpoint"):
            values["checkpoint"] = _policy_from_proto(message.checkpoint)
    if "runtime" in values:
        values["runtime"] = runtime_from_proto(message.runtime)
    if "sweep" in values:
        with _under("sweep"):
            values["sweep"] = _sweep_from_proto(message.sweep)
    if "after" in values:
        with _under("after"):
            lists = _present(message.after)
            values["after"] = After(**{ending: tuple(jobs) for ending, jobs in lists.items()})
    return JobSpec(**values)


def _sweep_from_proto(message: spec_pb2.SweepSpec) -> Sweep:
    return Sweep(
        grid={name: tuple(message.grid[name].values) for name in sorted(message.grid)},
        list=tuple(dict(sorted(point.params.items())) for point in message.list),
        max_running=message.max_running if message.HasField("max_running") else None,
        best=ranking_from_proto(message.best) if message.HasField("best") else None,
    )


def ranking_from_proto(message: spec_pb2.Ranking) -> Ranking:
    names: dict[int, Any] = {number: name for name, number in _DIRECTIONS.items()}
    with _under("best"):
        return Ranking(metric=message.metric, direction=names.get(message.direction, ""))


def runtime_from_proto(message: spec_pb2.Runtime) -> Runtime:
    values = _present(message)
    for key in ("files", "archives"):
        values[key] = dict(sorted(values.get(key, {}).items()))
    with _under("runtime"):
        return Runtime(**values)


def _policy_from_proto(message: spec_pb2.CheckpointPolicy) -> CheckpointPolicy:
    values = _present(message)
    if "best" in values:
        names: dict[int, Any] = {number: name for name, number in _DIRECTIONS.items()}
        with _under("best"):
            direction = names.get(message.best.direction, "")
            values["best"] = BestCheckpoint(metric=message.best.metric, direction=direction)
    if "adapter" in values:
        values["adapter"] = _name_of("adapter", message.adapter, _ADAPTERS)
    return CheckpointPolicy(**values)


def _name_of(key: str, number: int, numbers: Mapping[str, int]) -> str:
    for name, known in numbers.items():
        if known == number:
            return name
    raise BadKeyError(key, f"number {number} is unknown to this version of yarn-gpu")


@contextlib.contextmanager
def _under(key: str) -> Iterator[None]:
    try:
        yield
    except BadKeyError as error:
        raise BadKeyError(join_key(key, error.key), error.problem) from None


def _present(message: Message) -> dict[str, Any]:
    """The fields that were set, so that the others take the spec's own defaults."""
    values = {}
    for field, value in message.ListFields():
        if isinstance(value, Duration):
            values[f"{field.name}_s"] = value.seconds + value.nanos / 1e9
        else:
            values[field.name] = value
    return values
