"""Tells a dead NodeManager from one that only the scheduler cannot reach. It does no I/O.

A node counts as dead only if two signs agree. It must miss our probes, and the readings that it
sends to the ResourceManager, which change every few seconds while it lives, must stay the same.
"""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from enum import Enum

# A node takes its readings every 3 s, and they reach us two polls later.
STILL_S = 6.0
MISSES_UNTIL_DEAD = 3
# The most probes in one round.
MAX_PROBES = 200
_CONTROL_NODES = 3
_MIN_ROUTINE = 10
_WHEN_STILL_S = 3.0
_OTHERWISE_S = 60.0
# After a longer gap in the ResourceManager's replies, unchanged readings prove nothing.
_MAX_GAP_S = 10.0


class Answer(Enum):
    """The result of a probe. The most informative comes first."""

    YES = "yes"
    REFUSED = "refuses connections"
    NONE = "does not answer"


@dataclass
class _Node:
    readings: Hashable
    changed_s: float
    has_changed: bool = False
    probed_s: float = -math.inf
    answered_s: float = -math.inf
    last: Answer = Answer.YES
    # These count the probes that it has missed since its readings last changed. A miss is confirmed
    # if the fault cannot be on our side.
    misses: int = 0
    confirmed_misses: int = 0
    # This counts how often its readings changed after a miss, since it last answered.
    contradictions: int = 0

    @property
    def firewalled(self) -> bool:
        """Whether the node lives although it misses probes.

        Its readings may change once after a miss if that was its last heartbeat, but not twice.
        """
        return self.contradictions >= 2


class Liveness:
    """Chooses which nodes to probe, and concludes from the answers which are dead."""

    def __init__(self) -> None:
        self._nodes: dict[str, _Node] = {}
        self._seen_s = -math.inf

    def see(self, readings: Mapping[str, Hashable], now_s: float) -> None:
        """Record the readings of the nodes that the ResourceManager lists as running."""
        had_gap, self._seen_s = now_s - self._seen_s > _MAX_GAP_S, now_s
        self._nodes = {
            name: self._nodes.get(name) or _Node(readings, now_s)
            for name, readings in readings.items()
        }
        for name, node in self._nodes.items():
            if node.readings != readings[name]:
                node.contradictions += bool(node.misses)
                node.readings, node.changed_s, node.has_changed = readings[name], now_s, True
                node.misses = node.confirmed_misses = 0
            elif had_gap and node.confirmed_misses < MISSES_UNTIL_DEAD:
                node.confirmed_misses = 0

    def due(self, now_s: float) -> list[str]:
        """The nodes to probe next, all at once."""
        if now_s - self._seen_s > _MAX_GAP_S:
            return []
        nodes = self._nodes
        ranked = sorted(
            (not _is_suspect(node), node.probed_s, name)
            for name, node in nodes.items()
            if now_s - node.probed_s >= _interval_s(node, self._seen_s)
        )
        due = [name for _, _, name in ranked[: MAX_PROBES - _CONTROL_NODES]]
        # Routine probes are spread over the minute, because hundreds at once would delay the
        # scheduler's calls.
        routine = [name for name in due if _is_routine(nodes[name], self._seen_s)]
        later = set(routine[_MIN_ROUTINE + int(len(nodes) / _OTHERWISE_S) :])
        due = [name for name in due if name not in later]
        if not due:
            return []
        answering = (name for name, node in nodes.items() if node.answered_s == node.probed_s)
        controls = sorted(answering, key=lambda name: -nodes[name].answered_s)[:_CONTROL_NODES]
        return list(dict.fromkeys([*due, *controls]))

    def record(self, answers: Mapping[str, Answer], now_s: float) -> None:
        # If nobody answers, the fault is more likely between us and all of them.
        others_answered = Answer.YES in answers.values()
        for name, answer in answers.items():
            if (node := self._nodes.get(name)) is None:
                continue
            node.probed_s, node.last = now_s, answer
            if answer is Answer.YES:
                node.answered_s = now_s
                node.misses = node.confirmed_misses = node.contradictions = 0
                continue
            node.misses += 1
            # A refusal comes from the node's own host, so it confirms that a port which used to
            # answer is closed.
            closed = answer is Answer.REFUSED and node.has_changed and node.answered_s > -math.inf
            node.confirmed_misses += others_answered or closed

    def dead(self) -> dict[str, Answer]:
        return {
            name: node.last
            for name, node in self._nodes.items()
            if node.confirmed_misses >= MISSES_UNTIL_DEAD
            and not node.firewalled
            and self._seen_s - node.changed_s >= STILL_S
        }


def _is_suspect(node: _Node) -> bool:
    """Whether the node has begun to miss probes, and we do not yet know why."""
    return node.last is not Answer.YES and not node.firewalled and node.misses < MISSES_UNTIL_DEAD


def _is_routine(node: _Node, seen_s: float) -> bool:
    return (
        node.answered_s == node.probed_s > -math.inf and _interval_s(node, seen_s) == _OTHERWISE_S
    )


def _interval_s(node: _Node, seen_s: float) -> float:
    if node.firewalled:
        return _OTHERWISE_S
    if _is_suspect(node):
        return 0
    # A node whose readings change needs few probes, so a busy cluster costs almost nothing. The
    # readings' age is measured at the last poll, because polls of a large cluster are seconds
    # apart.
    still = seen_s - node.changed_s > _WHEN_STILL_S + 1
    return _WHEN_STILL_S if still or node.last is not Answer.YES else _OTHERWISE_S
