"""The audit log of who changed what and who was refused. Each line is one JSON object."""

import functools
import json
import logging
import os
import time
from collections import Counter
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

from google.protobuf.message import Message

from yarn_gpu.errors import BadInputError
from yarn_gpu.v1.api_pb2 import DrainNodeRequest, UpdateJobRequest
from yarn_gpu_scheduler.access.authentication import Caller

FORMAT = 1
# The limit holds for each user, and for all unknown callers together. It keeps anyone from filling
# the disk with refusals.
MAX_REFUSALS_PER_MINUTE = 120
_MAX_VALUE_CHARACTERS = 300
# Only these fields of a call are logged, so a secret cannot reach the log.
_REQUEST_FIELDS = ("job_id", "from_job_id", "sweep_id", "node", "reason", "user")
_RESPONSE_FIELDS = ("job", "token")

_log = logging.getLogger(__name__)


class Audit:
    """Appends entries to the audit log, and limits how many refusals it records."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._minute = 0
        self._refusals: Counter[str] = Counter()
        self._left_out: Counter[str] = Counter()
        try:
            self._append(b"")
        except OSError as error:
            raise BadInputError(
                f"The audit log {path} cannot be written: {error.strerror}. "
                "Create its folder, or change access.audit_file."
            ) from None

    def record(
        self,
        method: str,
        caller: Caller | None,
        peer: str,
        outcome: str,
        subject: Mapping[str, str],
    ) -> None:
        user = caller.name if caller else ""
        if outcome != "OK" and not self._may_log_refusal(user):
            return
        entry: dict[str, object] = {
            "format": FORMAT,
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "action": method.rpartition("/")[2][:_MAX_VALUE_CHARACTERS],
            "outcome": outcome,
            "caller": user or None,
            "proof": caller.proof if caller else None,
            "credential": (caller.credential or None) if caller else None,
            "peer": peer,
            **{key: value[:_MAX_VALUE_CHARACTERS] for key, value in subject.items()},
        }
        if left_out := self._left_out.pop(user, 0):
            entry["refusals_left_out"] = left_out
        line = json.dumps(entry)
        try:
            self._append(f"{line}\n".encode())
        except OSError as error:
            # A full disk must not keep an operator from cancelling the job that filled it.
            _log.error("Cannot write to %s (%s), so here it is: %s", self._path, error, line)

    def _may_log_refusal(self, user: str) -> bool:
        if self._minute != (minute := int(time.monotonic() // 60)):
            self._minute = minute
            self._refusals.clear()
        self._refusals[user] += 1
        if self._refusals[user] <= MAX_REFUSALS_PER_MINUTE:
            return True
        self._left_out[user] += 1
        return False

    def _append(self, data: bytes) -> None:
        # The file is opened for each entry, so that an operator can rotate it by renaming it.
        with open(self._path, "ab", opener=functools.partial(os.open, mode=0o600)) as file:
            file.write(data)


def subject_of_request(request: Message) -> dict[str, str]:
    values = {name: getattr(request, name, "") for name in _REQUEST_FIELDS}
    if isinstance(request, DrainNodeRequest) and request.HasField("drain_time"):
        values["drain_time"] = str(request.drain_time.seconds)
    if isinstance(request, UpdateJobRequest):
        values |= _new_values(request)
    if getattr(request, "dry_run", False):
        values["dry_run"] = "true"
    return {name: value for name, value in values.items() if value and isinstance(value, str)}


def _new_values(request: UpdateJobRequest) -> dict[str, str]:
    """Return what an update sets, with each value as `--set` takes it."""
    spec, limit = request.spec, request.spec.time_limit
    values = {
        "time_limit": f"{limit.seconds + limit.nanos / 1e9:.3f}s"
        if spec.HasField("time_limit")
        else "null",
        "priority": str(spec.priority),
        "retries": str(spec.retries),
        "name": spec.name,
        "queue": spec.queue,
    }
    return {key: value for key, value in values.items() if key in request.update_mask.paths}


def subject_of_response(response: object) -> dict[str, str]:
    """Return the ids of what a call created or changed."""
    parts = {name: getattr(response, name, None) for name in _RESPONSE_FIELDS}
    return {f"{name}_id": part.id for name, part in parts.items() if part and hasattr(part, "id")}
