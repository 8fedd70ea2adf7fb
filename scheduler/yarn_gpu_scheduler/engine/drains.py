"""Takes a node out of service, or puts it back, by the name that an operator gives."""

from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu.spec.checks import CONTROL
from yarn_gpu_scheduler.core.model.events import DrainChanged
from yarn_gpu_scheduler.engine.engine import Engine

_MAX_REASON_CHARACTERS = 300


def drain(engine: Engine, node: str, reason: str, operator: str) -> str:
    """Drain a node, and return its full name."""
    name, reason = _find(engine, node), reason.strip()
    if not 0 < len(reason) <= _MAX_REASON_CHARACTERS or CONTROL.search(reason):
        raise BadInputError(
            f"Give a reason on one line, of up to {_MAX_REASON_CHARACTERS} characters."
        )
    engine.handle(DrainChanged(name, f"{reason.rstrip('.')} (by {operator})."))
    return name


def undrain(engine: Engine, node: str) -> str:
    """Put a node back into service, and return its full name."""
    name = _find(engine, node)
    engine.handle(DrainChanged(name, ""))
    return name


def _find(engine: Engine, given: str) -> str:
    names = engine.node_names()
    if given in names:
        return given
    found = sorted(name for name in names if name.rpartition(":")[0] == given != "")
    if len(found) == 1:
        return found[0]
    advice = f"Name one of {', '.join(found[:10])}." if found else "`yarn-gpu nodes` lists them."
    raise YarnGpuError(f"There is no node {given[:300]!r}. {advice}", reason="NODE_NOT_FOUND")
