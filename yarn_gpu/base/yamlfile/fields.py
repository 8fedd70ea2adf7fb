"""How a struct's fields appear in a file: their keys, units and shapes."""

import functools
import types
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin

import msgspec

from yarn_gpu.base import units
from yarn_gpu.errors import BadInputError


class Unit(msgspec.Struct, frozen=True):
    """Marks a number that is written with a unit. Its key is the field's name less `suffix`."""

    suffix: str
    parse: Callable[[str], Any]
    format: Callable[[Any], str]


SizeMib = Annotated[int, Unit("_mib", units.parse_size_mib, units.format_size)]
Seconds = Annotated[float, Unit("_s", units.parse_duration_s, units.format_duration)]


class Key(msgspec.Struct, frozen=True):
    """Annotates a field with its description for editors and, for a number, its bounds."""

    description: str
    # The lowest and the highest value that is allowed.
    bounds: tuple[int, int] | None = None


class BadKeyError(BadInputError):
    """Raise this in `__post_init__`, and the reader adds the line where `key` was written."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}")
        self.key = key
        self.problem = problem


class Shape(NamedTuple):
    """The forms in which a type may be written in a file. A form that is None is not allowed."""

    optional: bool = False
    scalar: Any = None
    unit: Unit | None = None
    sequence: Any = None  # tuple or list
    item: Any = None
    entry: Any = None  # the type of a dict's values
    struct: type[msgspec.Struct] | None = None


def shape_of(annotation: Any) -> Shape:
    origin, args = get_origin(annotation), get_args(annotation)
    if origin in (Union, types.UnionType):
        ways = [shape_of(arg) for arg in args]
        return Shape._make(next(filter(None, parts), None) for parts in zip(*ways, strict=True))
    if origin is Annotated:
        unit = next((mark for mark in args if isinstance(mark, Unit)), None)
        return shape_of(args[0])._replace(unit=unit) if unit else shape_of(args[0])
    if annotation is types.NoneType:
        return Shape(optional=True)
    if origin in (tuple, list):
        return Shape(sequence=origin, item=args[0])
    if origin is dict:
        return Shape(entry=args[1])
    if isinstance(annotation, type) and issubclass(annotation, msgspec.Struct):
        return Shape(struct=annotation)
    return Shape(scalar=annotation)


@functools.cache
def fields_by_key(struct: type[msgspec.Struct]) -> dict[str, msgspec.structs.FieldInfo]:
    fields = {}
    for field in msgspec.structs.fields(struct):
        unit = shape_of(field.type).unit
        fields[field.encode_name.removesuffix(unit.suffix if unit else "")] = field
    return fields


@functools.cache
def key_annotations(struct: type[msgspec.Struct]) -> dict[str, Key]:
    """Return the `Key` annotation of each key that has one."""
    return {
        key: mark
        for key, field in fields_by_key(struct).items()
        for mark in get_args(field.type)
        if isinstance(mark, Key)
    }


def join_key(parent: str, key: str) -> str:
    return f"{parent}.{key}" if parent and key else parent or key


def to_dict(struct: msgspec.Struct) -> dict[str, Any]:
    """Return a struct as JSON-ready keys and values, from which `load` gives an equal struct."""
    return {
        key: _plain(getattr(struct, field.name), field.type)
        for key, field in fields_by_key(type(struct)).items()
    }


def _plain(value: Any, annotation: Any) -> Any:
    shape = shape_of(annotation)
    if isinstance(value, msgspec.Struct):
        return to_dict(value)
    if isinstance(value, dict):
        return {key: _plain(entry, shape.entry) for key, entry in value.items()}
    if isinstance(value, tuple | list):
        return [_plain(item, shape.item) for item in value]
    return shape.unit.format(value) if shape.unit and value is not None else value
