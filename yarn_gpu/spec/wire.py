"""Converts a spec, or one of its sections, to a protobuf message and back.

A struct's field matches the message's field that has the same name or the same job-file key, as
`time_limit_s` matches `time_limit`. Only `command`, which is a oneof, is matched by hand. A dict
whose order matters is a repeated message, whose `name` has the key.
"""

import functools
from typing import Any, TypeVar

import msgspec
from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from yarn_gpu.base.yamlfile.fields import BadKeyError, Shape, fields_by_key, join_key, shape_of

AnyMessage = TypeVar("AnyMessage", bound=Message)
AnyStruct = TypeVar("AnyStruct", bound=msgspec.Struct)


def to_proto(section: msgspec.Struct, message_type: type[AnyMessage]) -> AnyMessage:
    descriptors, values = message_type.DESCRIPTOR.fields_by_name, {}
    for key, field in fields_by_key(type(section)).items():
        if (value := getattr(section, field.name)) is None:
            continue
        if key == "command":
            name = "shell" if isinstance(value, str) else "argv"
        else:
            name = field.name if field.name in descriptors else key
        values[name] = _encode_field(value, descriptors[name])
    return message_type(**values)


def from_proto(message: Message, struct: type[AnyStruct], key: str = "") -> AnyStruct:
    """Convert and check a message. `key` is the section's job-file key, which errors name."""
    fields = _fields_by_proto_name(struct)
    # A field that is not set takes the struct's default. If it has none, the checks refuse "".
    values: dict[str, Any] = {each.name: "" for each, _ in fields.values() if each.required}
    try:
        for descriptor, value in message.ListFields():
            if descriptor.name == "name" and "name" not in fields:
                continue  # It is this section's key in a dict.
            field, shape = fields[descriptor.name]
            values[field.name] = _decode_field(value, descriptor, shape)
        return struct(**values)
    except BadKeyError as error:
        raise BadKeyError(join_key(key, error.key), error.problem) from None


@functools.cache
def _fields_by_proto_name(
    struct: type[msgspec.Struct],
) -> dict[str, tuple[msgspec.structs.FieldInfo, Shape]]:
    return {
        name: (field, shape_of(field.type))
        for key, field in fields_by_key(struct).items()
        for name in (("shell", "argv") if key == "command" else (key, field.name))
    }


def _encode_field(value: Any, descriptor: Any) -> Any:
    if entry := _map_value(descriptor):
        return {name: _encode_value(each, entry) for name, each in value.items()}
    if descriptor.is_repeated and isinstance(value, dict):
        messages = [_encode_value(each, descriptor) for each in value.values()]
        for name, message in zip(value, messages, strict=True):
            message.name = name
        return messages
    if descriptor.is_repeated:
        return [_encode_value(each, descriptor) for each in value]
    return _encode_value(value, descriptor)


def _encode_value(value: Any, descriptor: Any) -> Any:
    if enum := descriptor.enum_type:
        return enum.values_by_name[_enum_prefix(enum) + value.upper()].number
    if descriptor.message_type is None:
        return value
    message_type = GetMessageClass(descriptor.message_type)
    if message_type is Duration:
        seconds, milliseconds = divmod(round(value * 1000), 1000)
        return Duration(seconds=seconds, nanos=milliseconds * 1_000_000)
    if isinstance(value, msgspec.Struct):
        return to_proto(value, message_type)
    # Protobuf cannot nest lists and maps, so a message with one field wraps the inner one.
    (wrapped,) = descriptor.message_type.fields
    return message_type(**{wrapped.name: _encode_field(value, wrapped)})


def _decode_field(value: Any, descriptor: Any, shape: Shape) -> Any:
    if entry := _map_value(descriptor):
        # A map has no order on the wire, so sorting makes the result repeatable.
        inner = shape_of(shape.entry)
        return {name: _decode_value(value[name], entry, inner) for name in sorted(value)}
    if descriptor.is_repeated and shape.entry:
        sections: dict[str, Any] = {}
        for each in value:
            key = join_key(descriptor.name, each.name[:200])
            if each.name in sections:
                raise BadKeyError(key, "is listed twice")
            sections[each.name] = from_proto(each, shape.entry, key)
        return sections
    if descriptor.is_repeated:
        inner = shape_of(shape.item)
        return tuple(_decode_value(each, descriptor, inner) for each in value)
    return _decode_value(value, descriptor, shape)


def _decode_value(value: Any, descriptor: Any, shape: Shape) -> Any:
    if enum := descriptor.enum_type:
        if value not in enum.values_by_number:
            problem = f"number {value} is unknown to this version of yarn-gpu"
            raise BadKeyError(descriptor.name, problem)
        return enum.values_by_number[value].name.removeprefix(_enum_prefix(enum)).lower()
    if descriptor.message_type is None:
        return value
    if isinstance(value, Duration):
        return value.seconds + value.nanos / 1e9
    if shape.struct:
        return from_proto(value, shape.struct, descriptor.name)
    (wrapped,) = descriptor.message_type.fields
    return _decode_field(getattr(value, wrapped.name), wrapped, shape)


def _map_value(descriptor: Any) -> Any:
    """Return the descriptor of a map's values, or None if the field is not a map."""
    entry = descriptor.message_type
    return entry.fields_by_name["value"] if entry and entry.GetOptions().map_entry else None


def _enum_prefix(enum: Any) -> str:
    return str(enum.values_by_number[0].name).removesuffix("UNSPECIFIED")
