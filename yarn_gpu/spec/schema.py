"""Builds the job file's JSON Schema, for editors, from the fields of `JobSpec`."""

from typing import Any, Literal, get_args, get_origin

import msgspec

from yarn_gpu.base.yamlfile.fields import Shape, fields_by_key, key_annotations, shape_of
from yarn_gpu.spec import JobSpec

Schema = dict[str, Any]

# The job file's reader takes `0.1` and `no` as text where text is wanted, and "8" as a number.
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
    """Return the schema. It leaves rules between keys, as for `min_workers`, to a dry run."""
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "yarn-gpu job file",
        "type": "object",
        **_keys_of(JobSpec),
        "anyOf": [{"required": ["command"]}, {"required": ["roles"]}],
    }


def _keys_of(struct: type[msgspec.Struct]) -> Schema:
    fields = fields_by_key(struct)
    properties = {}
    for key, field in fields.items():
        annotation, shape = key_annotations(struct)[key], shape_of(field.type)
        properties[key] = {"description": annotation.description} | _value(shape)
        # A value with a unit is text, to which JSON Schema cannot apply bounds.
        if annotation.bounds and not shape.unit:
            properties[key] |= dict(zip(("minimum", "maximum"), annotation.bounds, strict=True))
    required = [name for name, field in fields.items() if field.required]
    return {
        "properties": properties,
        **({"required": required} if required else {}),
        "additionalProperties": False,
    }


def _value(shape: Shape) -> Schema:
    schema: Schema = {}
    types: list[str] = []
    if get_origin(shape.scalar) is Literal:
        choices = list(get_args(shape.scalar))
        return {"enum": [*choices, None] if shape.optional else choices}
    if shape.unit:
        types.append("string")
        schema["pattern"] = _UNIT_PATTERNS[shape.unit.suffix]
    elif shape.scalar:
        types += _TYPES[shape.scalar]
        if shape.scalar in _PATTERNS:
            schema["pattern"] = _PATTERNS[shape.scalar]
    if shape.sequence:
        types.append("array")
        schema["items"] = _member(shape.item)
    if shape.entry:
        types.append("object")
        schema["additionalProperties"] = _member(shape.entry)
    if shape.struct:
        types.append("object")
        schema |= _keys_of(shape.struct)
    # A section whose entries are all commented out is null.
    if shape.optional or not shape.scalar:
        types.append("null")
    return {"type": types, **schema}


def _member(annotation: Any) -> Schema:
    """Return the schema of a list's item or a mapping's value, where `null` is valid text."""
    shape = shape_of(annotation)
    return _value(shape._replace(optional=shape.optional or shape.scalar is str))
