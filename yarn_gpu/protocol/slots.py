"""What masters and workers read from a task's slots."""

from yarn_gpu.v1.gang_pb2 import Slot, Task


def members_of(task: Task) -> list[Slot]:
    """Returns the slots that are not a helper's. They come first, and their ranks are the world."""
    return [slot for slot in task.slots if not slot.helper]


def world_size_of(task: Task) -> int:
    return sum(slot.ranks for slot in members_of(task))


def worker_name(worker: int, slot: Slot) -> str:
    role = f" ({slot.role})" if slot.role else ""
    return f"Worker {worker}{role} on {slot.node}"
