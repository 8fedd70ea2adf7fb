"""The job file as a JSON Schema for editors, made from the types that read the file."""

from typing import Any, Literal, get_args, get_origin

import msgspec

from yarn_gpu.base.yamlfile.fields import Shape, fields_by_key, join_key, shape_of
from yarn_gpu.spec import JobSpec
from yarn_gpu.spec.schema_notes import MEANINGS, RANGES

Schema = dict[str, Any]

# The reader takes `0.1` and `no` as text where text is wanted, and "8" as a number.
_TYPES = {
    str: ["string", "number", "boolean"],
    int: ["integer", "string"],
    float: ["number", "string"],
    bool: ["boolean", "string"],
}
_PATTERNS = {
    int: r"^\s*[+-]?[0-9][0-9_]*(\.0)?\s*$",
    float: r"^\s*[+-]?[0-9.]+([eE][+-]?[0-9]+)?\s*$",
    bool: r"^(true|false|[Yy]es|[Nn]o|[Oo]n|[Oo]ff)$",
}
_UNIT_PATTERNS = {
    "_mib": r"^\s*[0-9.]+\s*([KMGTPkmgtp][Ii]?[Bb]?|[Bb]([Yy][Tt][Ee][Ss]?)?)\s*$",
    "_s": r"^\s*([0-9.]+\s*[A-Za-z].*|[0-9]+[:-][0-9]+:[0-9.:]+)\s*$",
}


def job_schema() -> Schema:
    """Rules between keys, such as `min_workers` being at most `workers`, are left to a dry run."""
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "yarn-gpu job file",
        "type": "object",
        **_keys_of(JobSpec, ""),
    }


def _keys_of(struct: type[msgspec.Struct], parent: str) -> Schema:
    fields = fields_by_key(struct)
    properties = {}
    for name, field in fields.items():
        key = join_key(parent, name)
        schema = {"description": MEANINGS[key]} if key in MEANINGS else {}
        properties[name] = schema | _value(shape_of(field.type), key)
        if key in RANGES:
            properties[name] |= dict(zip(("minimum", "maximum"), RANGES[key], strict=True))
    required = [name for name, field in fields.items() if field.required]
    return {
        "properties": properties,
        **({"required": required} if required else {}),
        "additionalProperties": False,
    }


def _value(shape: Shape, key: str) -> Schema:
    schema: Schema = {}
    types: list[str] = []
    if get_origin(shape.scalar) is Literal:
        return {"enum": [*get_args(shape.scalar), *[None] * shape.optional]}
    if shape.unit:
        types.append("string")
        schema["pattern"] = _UNIT_PATTERNS[shape.unit.suffix]
    elif shape.scalar:
        types += _TYPES[shape.scalar]
        if shape.scalar in _PATTERNS:
            schema["pattern"] = _PATTERNS[shape.scalar]
    if shape.sequence:
        types.append("array")
        schema["items"] = _member(shape.item, key)
    if shape.entry:
        types.append("object")
        schema["additionalProperties"] = _member(shape.entry, key)
    if shape.struct:
        types.append("object")
        schema |= _keys_of(shape.struct, key)
    # A section whose entries are all commented out is null.
    if shape.optional or not shape.scalar:
        types.append("null")
    return {"type": types, **schema}


def _member(annotation: Any, key: str) -> Schema:
    """In a list or a mapping of text, `null` is that word."""
    shape = shape_of(annotation)
    return _value(shape._replace(optional=shape.optional or shape.scalar is str), key)
