"""What the journal keeps of a node's health. The field names are part of its format."""

from dataclasses import dataclass, field

from yarn_gpu_scheduler.core.model.resources import Resources


@dataclass(frozen=True, slots=True)
class Window:
    """A drain that an operator has planned."""

    at_s: float
    reason: str


@dataclass(frozen=True, slots=True)
class TimedCondition:
    """A problem of a node that is forgotten at `until_s`."""

    until_s: float
    message: str
    gpus: int = 0


@dataclass(frozen=True, slots=True)
class NodeHealth:
    """One node's problems and its planned drain. `Health` explains the fields."""

    # The node as it was last seen. It is still listed if YARN forgets it meanwhile.
    total: Resources
    label: str = ""
    window: Window | None = None
    gone: TimedCondition | None = None
    shrunk: TimedCondition | None = None
    unfit: TimedCondition | None = None
    avoided: TimedCondition | None = None
    strikes: dict[str, str] = field(default_factory=dict)
    avoidances: int = 0
