import click

from yarn_gpu.base import output
from yarn_gpu.base.units import format_duration
from yarn_gpu.cli.connection import Invocation, with_invocation
from yarn_gpu.client.client import PAGE_SIZE
from yarn_gpu.protocol.plain import to_plain
from yarn_gpu.v1.api_pb2 import JobCounts, ListQueuesRequest, ListQueuesResponse, Queue, UserShare
from yarn_gpu.v1.api_pb2_grpc import SchedulerServiceStub

_USE = ("GPUS", "RUNNING", "WAITING")
_LIMITS = ("GUARANTEE", "CAP", "USER CAP", "DEFAULT TIME", "MAX TIME")


@click.command("queues")
@with_invocation
def command(cli: Invocation) -> None:
    """Show each queue's guarantee, cap and use, and each user's share."""
    cli.start_new_scheduler()
    call = cli.client.stub(SchedulerServiceStub).ListQueues
    first, *rest = cli.client.pages(call, ListQueuesRequest(page_size=PAGE_SIZE), timeout_s=60)
    first.users.extend(user for page in rest for user in page.users)
    if cli.as_json:
        plain = to_plain(first)
        output.json_document({key: plain[key] for key in plain if key != "next_page_token"})
        return
    output.show(output.table([("QUEUE", *_LIMITS, *_USE), *map(_queue_row, first.queues)]))
    if first.users:
        heading = ("USER", "WEIGHT", "SHARE", "RECENT USE", "GPU-HOURS", *_USE)
        output.show(["", *output.table([heading, *map(_user_row, first.users)])])
        cli.note(_explanation(first))


def _queue_row(queue: Queue) -> tuple[str, ...]:
    caps = [
        str(getattr(queue, key)) if queue.HasField(key) else "-"
        for key in ("max_gpus", "max_gpus_per_user")
    ]
    times = [
        format_duration(limit.ToMilliseconds() / 1000) if limit.ByteSize() else "-"
        for limit in (queue.default_time_limit, queue.max_time_limit)
    ]
    name = f"{queue.name} (removed)" if queue.removed else queue.name
    return (name, str(queue.guaranteed_gpus or "-"), *caps, *times, *_use(queue.use))


def _user_row(user: UserShare) -> tuple[str, ...]:
    shares = (f"{user.share:.0%}", f"{user.recent_share:.0%}", f"{user.recent_gpu_hours:.2f}")
    return (user.user, f"{user.weight:g}", *shares, *_use(user.use))


def _use(use: JobCounts) -> tuple[str, ...]:
    return tuple(map(str, (use.allocated_gpus, use.running_jobs, use.waiting_jobs)))


def _explanation(response: ListQueuesResponse) -> str:
    half_life = format_duration(response.half_life.ToMilliseconds() / 1000)
    order = f"Under the policy {response.policy}, shares do not change the order of jobs."
    if response.policy == "fair-share":
        order = "The user with the fewest GPU-hours for their weight goes first."
    return f"GPU-hours count half after each {half_life}. {order}"
