"""Takes a node out of service, or puts it back, by the name that an operator gives."""

from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu.spec.checks import CONTROL
from yarn_gpu_scheduler.core.model.events import DrainChanged, DrainPlanned
from yarn_gpu_scheduler.engine.engine import Engine

_MAX_REASON_CHARACTERS = 300
_MAX_NOTICE_S = 10 * 365 * 24 * 3600


def drain(
    engine: Engine, node: str, reason: str, operator: str, wall_s: float | None = None
) -> str:
    """Drain a node now, or when the wall clock shows `wall_s`. Return its full name."""
    name, reason = _find(engine, node), reason.strip()
    if not 0 < len(reason) <= _MAX_REASON_CHARACTERS or CONTROL.search(reason):
        raise BadInputError(
            f"Give a reason on one line, of up to {_MAX_REASON_CHARACTERS} characters."
        )
    reason = f"{reason.rstrip('.')} (by {operator})."
    if wall_s is None:
        engine.handle(DrainChanged(name, reason))
        return name
    at_s = engine.clock.from_wall_s(wall_s)
    if not 0 < at_s - engine.clock.now_s() < _MAX_NOTICE_S:
        raise BadInputError(
            "The time of a drain must be in the next ten years. A time with no offset is in UTC. "
            "To drain the node now, leave out --at."
        )
    if engine.node_status(name).state in ("DRAINING", "DRAINED"):
        raise YarnGpuError(
            f"Node {name} is drained already. To use it until then, undrain it first.",
            reason="WRONG_STATE",
        )
    engine.handle(DrainPlanned(name, reason, at_s))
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
