"""Protocol messages as plain data for JSON.

The descriptors drive this, so a new field appears unaided. Unlike protobuf's own JSON, every key
is always present, 64-bit numbers are numbers, and enum values lose their prefix.
"""

import math
from typing import Any

from google.protobuf.descriptor import EnumDescriptor, FieldDescriptor
from google.protobuf.message import Message

from yarn_gpu.v1 import job_pb2


def to_plain(message: Message) -> dict[str, Any]:
    fields: Any = message.DESCRIPTOR.fields
    return {field.name: _field(message, field) for field in fields}


def state_name(state: int) -> str:
    return enum_name(job_pb2.JobState.DESCRIPTOR, state) or "UNKNOWN"


def end_reason_name(end_reason: int) -> str | None:
    return enum_name(job_pb2.EndReason.DESCRIPTOR, end_reason)


def enum_name(enum: EnumDescriptor, number: int) -> str | None:
    """Return a value's name without its prefix: None for 0, and UNKNOWN_n for a newer value."""
    if number == 0:
        return None
    if number not in enum.values_by_number:
        return f"UNKNOWN_{number}"
    prefix = enum.values_by_number[0].name.removesuffix("UNSPECIFIED")
    name: str = enum.values_by_number[number].name
    return name.removeprefix(prefix)


def _field(message: Message, field: FieldDescriptor) -> Any:
    value = getattr(message, field.name)
    if field.message_type and field.message_type.GetOptions().map_entry:
        entry = field.message_type.fields_by_name["value"]
        return {key: _value(value[key], entry) for key in sorted(value)}
    if field.is_repeated:
        return [_value(item, field) for item in value]
    if field.has_presence and not message.HasField(field.name):
        return None
    return _value(value, field)


def _value(value: Any, field: FieldDescriptor) -> Any:
    if field.enum_type:
        return enum_name(field.enum_type, value)
    if field.message_type is None:
        if isinstance(value, float) and not math.isfinite(value):
            return None  # JSON has no NaN
        return value.hex() if isinstance(value, bytes) else value
    match field.message_type.full_name:
        case "google.protobuf.Timestamp":
            return value.ToJsonString()
        case "google.protobuf.Duration":
            return value.seconds + value.nanos / 1e9
        case "yarn_gpu.v1.JobSpec":
            # This is imported here because it is slow, and only jobs need it.
            from yarn_gpu.spec import JobSpec

            return JobSpec.from_proto(value).to_dict()
    return to_plain(value)
