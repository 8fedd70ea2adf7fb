"""Why a job waits, and where and when it may start, as text for people."""

from collections import Counter
from collections.abc import Iterator, Sequence

from yarn_gpu.base.output import local_time
from yarn_gpu.base.units import counted, format_duration, some
from yarn_gpu.cli.render.workers import resources
from yarn_gpu.protocol.plain import state_name
from yarn_gpu.v1.api_pb2 import ExplainJobResponse

_NODES_SHOWN = 8


def of_job(why: ExplainJobResponse) -> list[str]:
    if why.position:
        return _waiting(f"Job {why.job_id} is waiting", why)
    state = state_name(why.state)
    if state == "PENDING":
        headline = f"Job {why.job_id} is waiting to join the queue ({why.reason})."
        return [headline, *why.message.splitlines()]
    reason = f" ({why.reason})" if why.reason not in ("", state) else ""
    return [
        f"Job {why.job_id} is not waiting: it is {state}{reason}{_on(why.nodes)}.",
        *why.message.splitlines(),
        *_roles(why),
    ]


def of_spec(why: ExplainJobResponse) -> list[str]:
    warnings = [f"Warning: {warning}" for warning in why.warnings]
    if why.position:
        return [*_waiting("The job would wait", why), *warnings]
    if why.reason:
        fate = "be cancelled" if state_name(why.state) == "CANCELLED" else "wait to join the queue"
        return [f"The job would {fate} ({why.reason}).", *why.message.splitlines(), *warnings]
    return [f"The job would start now{_on(why.nodes)}.", *_roles(why), *warnings]


def _waiting(subject: str, why: ExplainJobResponse) -> list[str]:
    headline = f"{subject} at position {why.position} ({why.reason})."
    return [headline, *why.message.splitlines(), _estimate(why), *_roles(why)]


def _roles(why: ExplainJobResponse) -> Iterator[str]:
    first = 0
    for group in why.groups:
        if group.role:
            each = f"{counted(group.workers, 'worker')}, each with {resources(group.resources)}"
            yield f"  {group.role}: {each}{_on(why.nodes[first : first + group.workers])}"
        first += group.workers


def _estimate(why: ExplainJobResponse) -> str:
    if not why.HasField("start_time"):
        return f"Estimated start: unknown. {why.no_estimate}".rstrip()
    left_s = why.start_in.seconds
    guess = " This is a guess from the run times of finished jobs." if why.start_is_guess else ""
    if left_s <= 0:
        return f"Estimated start: now{_on(why.nodes)}.{guess}"
    # A long wait is rounded to minutes, because the estimate is not more exact than that.
    rounded_s = left_s if left_s < 120 else round(left_s / 60) * 60
    moment = local_time(why.start_time.seconds)
    return f"Estimated start: {moment}, in {format_duration(rounded_s)}{_on(why.nodes)}.{guess}"


def _on(nodes: Sequence[str]) -> str:
    names = [
        node if workers == 1 else f"{node} ({workers} workers)"
        for node, workers in Counter(nodes).items()
    ]
    return f", on {some(names, _NODES_SHOWN)}" if names else ""
