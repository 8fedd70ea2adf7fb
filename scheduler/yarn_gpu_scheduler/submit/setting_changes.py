"""Records what a resume or an update changed, so that each attempt can show what it ran with."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from yarn_gpu.spec import JobSpec
from yarn_gpu.v1.gang_pb2 import Task

# The changes go into every message about the job, so they are bounded.
_MAX_CHANGES = 200
_MAX_CHARACTERS = 300
_SNAPSHOT_CHARACTERS = 12


def record_changes(task: Task, before: JobSpec, snapshot_before: str, attempts: int) -> None:
    """Add to the task how it differs from `before`, which its first `attempts` ran with."""
    if not attempts:
        return
    old = _settings(before, snapshot_before)
    new = _settings(JobSpec.from_proto(task.spec), task.snapshot_id)
    for key in sorted(old.keys() | new.keys()):
        if (was := old.get(key, "")) != (now := new.get(key, "")):
            task.changes.add(
                after_attempt=attempts, key=_cut(key), before=_cut(was), after=_cut(now)
            )
    del task.changes[:-_MAX_CHANGES]


def _settings(spec: JobSpec, snapshot_id: str) -> dict[str, str]:
    keys = {key: value for key, value in spec.to_dict().items() if key != "name"}
    return dict(_flattened(keys), code=snapshot_id[:_SNAPSHOT_CHARACTERS])


def _flattened(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in section.items():
        if isinstance(value, Mapping) and value:
            yield from _flattened(value, f"{prefix}{key}.")
        elif value is not None:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            yield prefix + key, text or '""'


def _cut(text: str) -> str:
    return text if len(text) <= _MAX_CHARACTERS else f"{text[:_MAX_CHARACTERS]}…"
