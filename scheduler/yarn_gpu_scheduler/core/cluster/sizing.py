"""Works out each worker's resources from a job's request, or why the job can never run."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from yarn_gpu.base.units import counted, format_size, some
from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.core.cluster.nodes import Nodes
from yarn_gpu_scheduler.core.model.gangs import Constraints, Group, gang_total
from yarn_gpu_scheduler.core.model.queries import SizeRequest
from yarn_gpu_scheduler.core.model.resources import NAMES, Resources, amount, capacity
from yarn_gpu_scheduler.core.model.settings import UNLIMITED, Settings

_MEMORY_WITHOUT_GPUS_MIB = 2048
# The defaults give a node's CPUs and memory to its GPUs. They shrink to these shares in turn, until
# a job's other roles have room.
_SHARES_OF_DEFAULTS = (1, 0.75, 0.5, 0.25)


def size_gang(
    requests: Sequence[SizeRequest], nodes: Nodes, settings: Settings, keepable_gpus: int
) -> tuple[tuple[Resources, ...], tuple[str, ...]]:
    """Returns the resources of one worker of each group, and warnings.

    It raises if even the idle and healthy cluster has no room for the gang.
    """
    requests = [
        replace(each, constraints=nodes.worth_naming(each.constraints)) for each in requests
    ]
    sizes, warnings = [], list[str]()
    for request in requests:
        totals = nodes.when_healthy().totals(request.constraints, request.queue)
        size, fewer = size_worker(request, totals, settings, keepable_gpus)
        sizes.append(size)
        warnings += fewer
    if len(requests) > 1:
        sizes = _fit_together(requests, sizes, nodes.when_healthy(), settings, keepable_gpus)
    return tuple(sizes), tuple(warnings)


def _fit_together(
    requests: Sequence[SizeRequest],
    sizes: Sequence[Resources],
    nodes: Nodes,
    settings: Settings,
    keepable_gpus: int,
) -> list[Resources]:
    queue, workers = requests[0].queue, sum(request.workers for request in requests)
    for share in _SHARES_OF_DEFAULTS:
        groups = tuple(
            Group(each.workers, _shrunk(each, size, share, settings), constraints=each.constraints)
            for each, size in zip(requests, sizes, strict=True)
        )
        total = gang_total(groups, workers)
        problem = _over_cap(total.gpus, queue, settings, keepable_gpus)
        if not problem and nodes.gang_hosts(groups, workers, queue).fits:
            return [group.size for group in groups]
    problem = problem or (
        f"each of its roles fits alone, but together they need {total.describe()}, and the idle "
        "cluster has no room for them all. Ask for fewer or smaller workers."
    )
    raise YarnGpuError(f"This job can never run: {problem}", reason="NEVER_FITS")


def _shrunk(request: SizeRequest, size: Resources, share: float, settings: Settings) -> Resources:
    """Returns the size with only a share of the CPUs and memory that it got for its GPUs."""
    if not size.gpus:
        return size
    return _with_defaults(request, size.gpus, size.cpus * share, size.memory_mib * share, settings)


def size_worker(
    request: SizeRequest,
    totals: Collection[Resources],
    settings: Settings,
    keepable_gpus: int = UNLIMITED,
) -> tuple[Resources, tuple[str, ...]]:
    """Returns one worker's resources, and warnings. Raises if even an idle cluster has no room.

    `totals` are the total resources of the nodes that the job accepts.
    """
    terms = accepted_nodes(request.constraints, request.queue, settings)
    never = "This job can never run" + (f", because of role {request.role}" if request.role else "")
    if not totals and terms:
        raise YarnGpuError(
            f"{never}: no node has {terms}. `yarn-gpu nodes` shows what there is.",
            reason="NEVER_FITS",
        )
    if not totals:
        raise YarnGpuError(
            "The cluster has no running node. Start its NodeManagers, then submit again.",
            reason="NO_NODES",
        )
    workers = min(request.workers, request.min_workers or request.workers)
    min_gpus = request.gpus if request.min_gpus is None else request.min_gpus
    max_gpus = max(min_gpus, min(request.gpus, max(total.gpus for total in totals)))
    problem = ""
    for gpus in range(max_gpus, min_gpus - 1, -1):
        size = _fill_defaults(request, gpus, totals, settings)
        problem = never_fits(size, workers, totals, settings, request.role) or _over_cap(
            gpus * workers, request.queue, settings, keepable_gpus
        )
        if problem:
            continue
        if gpus == request.gpus:
            return size, ()
        worker = f"worker of role {request.role}" if request.role else "worker"
        return size, (
            f"Each {worker} gets {counted(gpus, 'GPU')}, not the {request.gpus} asked for: "
            "the nodes cannot give more, and resources.min_gpus allows it.",
        )
    among = f" It may use only nodes with {terms}." if terms else ""
    raise YarnGpuError(f"{never}: {problem}{among}", reason="NEVER_FITS")


def _fill_defaults(
    request: SizeRequest, gpus: int, totals: Collection[Resources], settings: Settings
) -> Resources:
    master = settings.master
    hosts = [total for total in totals if gpus and total.gpus >= gpus]
    if hosts:
        # Every GPU of a node may belong to another job, so each share leaves room for a master.
        cpus = gpus * (min(host.cpus // host.gpus for host in hosts) - master.cpus)
        memory = gpus * (min(host.memory_mib // host.gpus for host in hosts) - master.memory_mib)
    else:
        room = sum(total.minus(master).memory_mib for total in totals)
        largest = max(total.minus(master).memory_mib for total in totals)
        cpus, memory = 1, min(_MEMORY_WITHOUT_GPUS_MIB, largest, room // request.workers)
    return _with_defaults(request, gpus, cpus, memory, settings)


def _with_defaults(
    request: SizeRequest, gpus: int, cpus: float, memory_mib: float, settings: Settings
) -> Resources:
    minimum, maximum = settings.minimum, settings.maximum
    return Resources(
        gpus,
        request.cpus or _round_down(min(int(cpus), maximum.cpus), minimum.cpus),
        request.memory_mib
        or _round_down(min(int(memory_mib), maximum.memory_mib), minimum.memory_mib),
    ).rounded_up(minimum)


def _round_down(value: int, step: int) -> int:
    return max(1, value - value % max(1, step))


def never_fits(
    size: Resources, workers: int, totals: Collection[Resources], settings: Settings, role: str = ""
) -> str:
    """Says why an idle cluster has no room for the gang, or returns "" if it has room."""
    if not totals:
        return "the cluster has no running node."
    for name in NAMES:
        asked = f"resources.{name} asks for {size.describe_one(name)} for each worker"
        largest = max(total.of(name) for total in totals)
        usable = max(0, largest - settings.master.of(name))
        if size.of(name) > usable:
            return f"{asked}, but {_node_limit(name, largest, usable, role)}"
        if size.of(name) > settings.maximum.of(name):
            limit = settings.maximum.describe_one(name)
            return (
                f"{asked}, but YARN's maximum allocation gives a container at most {limit}. "
                "Ask for less, or have the operator raise it."
            )
    room = sum(capacity(total, size, settings.master) for total in totals)
    if room == 0:
        return f"resources asks for {size.describe()}, and no node has all three. Ask for less."
    if room < workers:
        return (
            f"workers is {workers}, but the idle cluster holds at most {room} of "
            f"{size.describe()}. Ask for fewer or smaller workers."
        )
    return ""


def _over_cap(gpus: int, queue: str, settings: Settings, keepable_gpus: int) -> str:
    limits = settings.limits(queue)
    for cap, whom in ((limits.max_gpus, "its jobs"), (limits.max_gpus_per_user, "each user")):
        if cap is not None and gpus > cap:
            return (
                f"it needs {counted(gpus, 'GPU')}, but queue {queue} allows {whom} at most {cap}. "
                "Ask for fewer, or use another queue."
            )
    if gpus > keepable_gpus:
        return (
            f"it needs {counted(gpus, 'GPU')}, but all beyond {keepable_gpus} are guaranteed to "
            "other queues, and lent only to jobs that can save. Ask for fewer, or add `checkpoint`."
        )
    return ""


def accepted_nodes(constraints: Constraints, queue: str, settings: Settings) -> str:
    """Describes what limits a job's choice of nodes, or returns "" if nothing does."""
    partition, memory_mib = settings.limits(queue).partition, constraints.min_gpu_memory_mib
    terms = (
        (constraints.gpu_model, f"GPU model {constraints.gpu_model}"),
        (memory_mib, f"{format_size(memory_mib)} of GPU memory"),
        (constraints.whole_gpus, "whole GPUs (a job can use only one MIG instance)"),
        (constraints.label, f"label {constraints.label}"),
        (constraints.avoid, f"a name other than {some(constraints.avoid, 5)}"),
        (partition is not None, f"queue {queue}'s partition {partition!r}"),
    )
    return " and ".join(text for applies, text in terms if applies)


def _node_limit(name: str, largest: int, usable: int, role: str) -> str:
    if name != "gpus":
        beside = f", of which {amount(name, usable)} beside a master" if usable < largest else ""
        return f"the largest node has {amount(name, largest)}{beside}. Ask for less."
    key = f"roles.{role}.resources.gpus" if role else "resources.gpus"
    if largest == 0:
        return (
            f"no node has a GPU. To run without, add `--set {key}=0`, or put "
            "`min_gpus: 0` under resources. To try simulated GPUs, run "
            "`yarn-gpu sandbox up --no-hadoop`."
        )
    return (
        f"the largest node has {amount(name, largest)}. Add `--set {key}={largest}` "
        "and use more workers, or set resources.min_gpus to accept fewer."
    )
