"""Checks of what the test gang found."""

from collections.abc import Callable, Iterator

from yarn_gpu.base.units import counted, format_bytes, some
from yarn_gpu_scheduler.tools.doctor.findings import (
    Finding,
    Fix,
    failed,
    grouped,
    ok,
    unknown,
    warning,
)
from yarn_gpu_scheduler.tools.doctor.node_facts import NO_LIBRARY
from yarn_gpu_scheduler.tools.doctor.site import GPU_NODES, CannotCheckError
from yarn_gpu_scheduler.tools.doctor.trial import NodeReport, Reduction, Trial

_NOT_RUN = "Only a container can tell. Add --test-gang once the scheduler runs."
# yarn.nodemanager.env-whitelist cannot pass PATH on: the container's shell has set its own.
_PATH_FIX = Fix("yarn-site.xml", GPU_NODES, "yarn.nodemanager.admin-env.PATH", "FOLDERS")
_LOCK_FIX = Fix("the NodeManager's systemd unit", GPU_NODES, "LimitMEMLOCK", "infinity")
_DOCKER_LOCK_FIX = Fix(
    "/etc/docker/daemon.json",
    GPU_NODES,
    "default-ulimits.memlock",
    '{"Name": "memlock", "Soft": -1, "Hard": -1}',
)
_ENOUGH_BYTES = 1 << 30
# By the CUDA driver's error code.
_CUDA_ADVICE = {
    NO_LIBRARY: "A job cannot load libcuda.so.1. Install all of NVIDIA's driver. An image gets "
    "that library only from NVIDIA's Docker runtime.",
    46: "A GPU is busy or unavailable. Another program may hold it in the compute mode "
    "Exclusive_Process, which nvidia-smi shows.",
    100: "CUDA finds no device. A GPU in MIG mode may have no instances.",
    802: "The system is not ready. On a machine with NVSwitch, start nvidia-fabricmanager, whose "
    "version must be the driver's.",
    803: "The libcuda that a job loads does not match the driver. Take CUDA's compat folder out of "
    "the image or LD_LIBRARY_PATH, or reboot after the driver's upgrade.",
}


def _on_each_node(
    judge: Callable[[Trial, NodeReport], Finding],
) -> Callable[[Trial | None], Iterator[Finding]]:
    def check(trial: Trial | None) -> Iterator[Finding]:
        ran = _ran(trial)
        return grouped({node.name: judge(ran, node) for node in ran.nodes}, some)

    return check


def connectivity(trial: Trial) -> Iterator[Finding]:
    yield from map(failed, trial.failures)
    for node in trial.nodes:
        for other, why in node.unreached.items():
            yield failed(
                f"A worker on {node.name} cannot reach one on {other}: {why}. Ranks listen on "
                "ephemeral ports, so open those between the nodes."
            )
    if linked := [node for node in trial.nodes if node.reached and not node.unreached]:
        yield ok(f"Workers on {counted(len(linked), 'node')} reached all others of their gang.")
    alone = [node.name for node in trial.nodes if not node.reached and not node.unreached]
    if alone and len(trial.nodes) + len(trial.untried) > 1:
        yield unknown(f"No other node could join the gang on {some(alone)} to test its network.")
    elif alone:
        yield ok(f"It ran on {alone[0]}, the only GPU node.")
    for why in dict.fromkeys(trial.untried.values()):
        names = some(name for name, cause in trial.untried.items() if cause == why)
        yield unknown(f"It did not run on {names}. {why}")
    if not (trial.nodes or trial.failures or trial.untried):
        yield unknown("No node has a GPU.")


def node_python(trial: Trial | None) -> Iterator[Finding]:
    trial = _ran(trial)
    yield ok(f"Workers start on {some(node.name for node in trial.nodes)}.")
    lacking = [node.name for node in trial.nodes if not node.python]
    if lacking and trial.image:
        yield warning(f"The image {trial.image} has no python3 on its PATH.")
    elif lacking:
        yield warning(
            f"A job has no python3 on its PATH on {some(lacking)}, so it must bring its own.",
            _PATH_FIX,
        )


def reachability(trial: Trial | None) -> Iterator[Finding]:
    _ran(trial)
    yield ok("The test gang's master called the scheduler from its node.")


@_on_each_node
def cuda(_trial: Trial, node: NodeReport) -> Finding:
    if node.is_simulated:
        return ok("The GPUs on {nodes} are simulated, so jobs there do not use CUDA.")
    if code := next((worker.cuda.error for worker in node.workers if worker.cuda.error), 0):
        advice = _CUDA_ADVICE.get(code, "Look at nvidia-smi and dmesg there.")
        error = "" if code == NO_LIBRARY else f" (error {code})"
        return failed(f"CUDA does not start on {{nodes}}{error}. {advice}")
    if not node.has_cuda:
        return failed(
            "CUDA shows fewer GPUs on {nodes} than the workers were given. Check with "
            "nvidia-smi that none is in MIG mode."
        )
    if any(worker.cuda.exclusive for worker in node.workers):
        return warning(
            "GPUs on {nodes} are in the compute mode Exclusive_Process, so a job fails if two of "
            "its processes open one GPU. `nvidia-smi -c DEFAULT` allows that."
        )
    return ok("CUDA starts on every GPU that was tested on {nodes}.")


@_on_each_node
def locked_memory(trial: Trial, node: NodeReport) -> Finding:
    facts = node.workers[0]
    if facts.lockable_bytes is None:
        return ok("A rank may lock any amount of memory on {nodes}.")
    lead = f"A rank may lock {format_bytes(facts.lockable_bytes)} on {{nodes}}"
    if not facts.has_rdma:
        return ok(f"{lead}, where it sees no InfiniBand or RoCE device that would need more.")
    report = failed if facts.lockable_bytes < _ENOUGH_BYTES else warning
    return report(
        f"{lead}. NCCL and MPI fail over InfiniBand or RoCE when they reach that limit. "
        "/etc/security/limits.conf does not apply to a service that systemd starts.",
        _DOCKER_LOCK_FIX if trial.image else _LOCK_FIX,
    )


@_on_each_node
def shared_memory(_trial: Trial, node: NodeReport) -> Finding:
    if (size := node.workers[0].shm_bytes) is None:
        return unknown("There is no /dev/shm on {nodes}.")
    lead = f"/dev/shm holds {format_bytes(size)} on {{nodes}}"
    if size < _ENOUGH_BYTES:
        return warning(
            f"{lead}, which data loaders and NCCL soon fill. Enlarge it with "
            "`mount -o remount,size=50% /dev/shm`, and in /etc/fstab."
        )
    return ok(f"{lead}.")


def all_reduce(trial: Trial | None) -> Iterator[Finding]:
    return map(_judge_reduction, _ran(trial).reductions)


def _judge_reduction(one: Reduction) -> Finding:
    names = some(one.nodes)
    if one.untried:
        return unknown(f"No all-reduce ran on {names}. {one.untried}")
    if one.failure:
        return failed(f"The all-reduce failed on {names}. {one.failure}")
    right = one.ranks * (one.ranks + 1) // 2
    gang = f"{counted(one.ranks, 'rank')} in {counted(one.workers, 'worker')} on {names}"
    if len(one.sums) != one.ranks:
        return failed(f"Of {gang}, only {len(one.sums)} printed a sum.")
    if wrong := [number for ends in one.sums for number in ends if number != right]:
        return failed(f"{gang} got the sum {wrong[0]:g} instead of {right}, using {one.library}.")
    caveat = f" NCCL was not tried, because {one.without_nccl}." if one.without_nccl else ""
    return ok(f"{gang} got the right sum, {right}, using {one.library}.{caveat}")


def _ran(trial: Trial | None) -> Trial:
    if trial is None:
        raise CannotCheckError(_NOT_RUN)
    if not trial.nodes:
        raise CannotCheckError("The test gang did not run.")
    return trial
