"""Tells a dead NodeManager from one that only the scheduler cannot reach. Pure.

There are two witnesses. Our probe is one. The other is a node's pulse: the readings that it sends
to the ResourceManager, which change every few seconds while it lives. Both must have stopped.
"""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from enum import Enum

# A node takes its readings every 3 s, and they reach us two polls later.
STILL_S = 6.0
STRIKES = 3
# The most probes in one round.
ROUND = 200
_WITNESSES = 3
_FEWEST_ROUTINE = 10
_WHEN_STILL_S = 3.0
_OTHERWISE_S = 60.0
# After a longer gap in the ResourceManager's replies, a still pulse says nothing.
_BLIND_S = 10.0


class Answer(Enum):
    """The most telling first."""

    YES = "yes"
    REFUSED = "refuses connections"
    NONE = "does not answer"


@dataclass
class _Node:
    pulse: Hashable
    changed_s: float
    beats: bool = False
    probed_s: float = -math.inf
    answered_s: float = -math.inf
    last: Answer = Answer.YES
    # Misses since its pulse last changed, and those of them that cannot be our own fault.
    misses: int = 0
    strikes: int = 0
    # How often its pulse has changed after a miss, since it last answered.
    contradictions: int = 0

    @property
    def hidden(self) -> bool:
        """Once may be the last heartbeat before a death. Twice is a firewall."""
        return self.contradictions >= 2


class Liveness:
    def __init__(self) -> None:
        self._nodes: dict[str, _Node] = {}
        self._seen_s = -math.inf

    def see(self, pulses: Mapping[str, Hashable], now_s: float) -> None:
        """Take in the nodes that the ResourceManager holds to be running."""
        was_blind, self._seen_s = now_s - self._seen_s > _BLIND_S, now_s
        self._nodes = {
            name: self._nodes.get(name) or _Node(pulse, now_s) for name, pulse in pulses.items()
        }
        for name, node in self._nodes.items():
            if node.pulse != pulses[name]:
                node.contradictions += bool(node.misses)
                node.pulse, node.changed_s, node.beats = pulses[name], now_s, True
                node.misses = node.strikes = 0
            elif was_blind and node.strikes < STRIKES:
                node.strikes = 0

    def due(self, now_s: float) -> list[str]:
        """The nodes to probe next, all at once."""
        if now_s - self._seen_s > _BLIND_S:
            return []
        nodes = self._nodes
        ranked = sorted(
            (not _is_suspect(node), node.probed_s, name)
            for name, node in nodes.items()
            if now_s - node.probed_s >= _interval_s(node, self._seen_s)
        )
        due = [name for _, _, name in ranked[: ROUND - _WITNESSES]]
        # Spread over the minute, since hundreds at once would hold up the scheduler's calls.
        routine = [name for name in due if _is_routine(nodes[name], self._seen_s)]
        later = set(routine[_FEWEST_ROUTINE + int(len(nodes) / _OTHERWISE_S) :])
        due = [name for name in due if name not in later]
        if not due:
            return []
        well = (name for name, node in nodes.items() if node.answered_s == node.probed_s)
        witnesses = sorted(well, key=lambda name: -nodes[name].answered_s)[:_WITNESSES]
        return list(dict.fromkeys([*due, *witnesses]))

    def record(self, answers: Mapping[str, Answer], now_s: float) -> None:
        # If nobody answers, the fault is more likely between us and all of them.
        witnessed = Answer.YES in answers.values()
        for name, answer in answers.items():
            if (node := self._nodes.get(name)) is None:
                continue
            node.probed_s, node.last = now_s, answer
            if answer is Answer.YES:
                node.answered_s, node.misses, node.strikes, node.contradictions = now_s, 0, 0, 0
                continue
            node.misses += 1
            # Its own host says that the port which used to answer is closed.
            closed = answer is Answer.REFUSED and node.beats and node.answered_s > -math.inf
            node.strikes += witnessed or closed

    def dead(self) -> dict[str, Answer]:
        return {
            name: node.last
            for name, node in self._nodes.items()
            if node.strikes >= STRIKES
            and not node.hidden
            and self._seen_s - node.changed_s >= STILL_S
        }


def _is_suspect(node: _Node) -> bool:
    """It has just begun to miss probes, so its case is still open."""
    return node.last is not Answer.YES and not node.hidden and node.misses < STRIKES


def _is_routine(node: _Node, seen_s: float) -> bool:
    return (
        node.answered_s == node.probed_s > -math.inf and _interval_s(node, seen_s) == _OTHERWISE_S
    )


def _interval_s(node: _Node, seen_s: float) -> float:
    if node.hidden:
        return _OTHERWISE_S
    if _is_suspect(node):
        return 0
    # A node whose pulse beats needs no probe, so a busy cluster costs almost nothing.
    # It is still only if we have seen it so. Polls of a large cluster are seconds apart.
    still = seen_s - node.changed_s > _WHEN_STILL_S + 1
    return _WHEN_STILL_S if still or node.last is not Answer.YES else _OTHERWISE_S
