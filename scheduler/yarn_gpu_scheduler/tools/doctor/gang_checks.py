"""What the test gang has shown."""

from collections.abc import Iterator

from yarn_gpu.base.units import counted
from yarn_gpu_scheduler.tools.doctor.findings import (
    CannotCheckError,
    Finding,
    Fix,
    failed,
    ok,
    some,
    unknown,
    warning,
)
from yarn_gpu_scheduler.tools.doctor.gang import Trial
from yarn_gpu_scheduler.tools.doctor.site import GPU_NODES

_NOT_RUN = "Only a container can tell. Add --test-gang once the scheduler runs."
# yarn.nodemanager.env-whitelist cannot pass PATH on: the container's shell has set its own.
_PATH_FIX = Fix("yarn-site.xml", GPU_NODES, "yarn.nodemanager.admin-env.PATH", "FOLDERS")


def gang(trial: Trial) -> Iterator[Finding]:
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
        yield unknown(f"No other node could join the gang on {some(alone)}, to be called.")
    elif alone:
        yield ok(f"It ran on {alone[0]}, the only GPU node.")
    for why in dict.fromkeys(trial.untried.values()):
        names = some(name for name, cause in trial.untried.items() if cause == why)
        yield unknown(f"It did not run on {names}. {why}")
    if not (trial.nodes or trial.failures or trial.untried):
        yield unknown("No node has a GPU.")


def node_python(trial: Trial | None) -> Iterator[Finding]:
    names = _started(trial)
    yield ok(f"Workers start on {names}.")
    if trial and (lacking := [node.name for node in trial.nodes if not node.python]):
        yield warning(
            f"A job has no python3 on its PATH on {some(lacking)}, so it must bring its own.",
            _PATH_FIX,
        )


def reachability(trial: Trial | None) -> Iterator[Finding]:
    _started(trial)
    yield ok("The test gang's master called the scheduler from its node.")


def _started(trial: Trial | None) -> str:
    if trial is None:
        raise CannotCheckError(_NOT_RUN)
    if not trial.nodes:
        raise CannotCheckError("The test gang did not run.")
    return some(node.name for node in trial.nodes)
