"""Converts a file's nodes to the values that a struct's types ask for."""

import re
from typing import Any, Literal, TypeVar, get_args, get_origin

import msgspec

from yarn_gpu.base.yamlfile.fields import BadKeyError, Shape, fields_by_key, join_key, shape_of
from yarn_gpu.base.yamlfile.nodes import Entries, Items, Node, Scalar, find, located
from yarn_gpu.base.yamlfile.suggest import closest, unknown_key
from yarn_gpu.errors import BadInputError

S = TypeVar("S", bound=msgspec.Struct)

_INT = re.compile(r"[+-]?[0-9]{1,30}(_[0-9]{3}){0,9}(\.0)?")
_FLOAT = re.compile(r"[+-]?([0-9]{1,30}(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]{1,2})?")
_BOOLS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def convert(root: Node, struct: type[S]) -> S:
    result: S = _Converter(root, struct).value(root, struct, "")
    return result


class _Converter:
    """Converts the nodes of one file. It keeps the root, to suggest where a wrong key belongs."""

    def __init__(self, root: Node, root_type: type[msgspec.Struct]) -> None:
        self._root = root
        self._root_type = root_type

    def value(self, node: Node, annotation: Any, key: str) -> Any:
        shape = shape_of(annotation)
        if isinstance(node, Scalar) and node.is_null:
            # A section whose keys are all commented out is still there.
            if shape.optional and (node.text or not shape.struct):
                return None
            if not shape.scalar:  # such as `env:` with every entry commented out
                node = Items(node.where, []) if shape.sequence else Entries(node.where, {})
            elif not node.text:
                empty = ', or "" for empty text' if shape.scalar is str else ""
                raise located(node.where, key, f"has no value; write {_expected(shape)}{empty}")

        if isinstance(node, Scalar) and shape.scalar:
            try:
                # msgspec checks any `Meta` constraints.
                return msgspec.convert(_scalar(node.text, shape), annotation)
            except (ValueError, msgspec.ValidationError) as error:
                raise located(node.where, key, str(error)) from None
        if isinstance(node, Items) and shape.sequence:
            return shape.sequence(
                self.value(item, shape.item, f"{key}[{index}]")
                for index, item in enumerate(node.items)
            )
        if isinstance(node, Entries) and shape.entry:
            return {
                name: self.value(entry, shape.entry, join_key(key, name))
                for name, entry in node.entries.items()
            }
        if isinstance(node, Entries) and shape.struct:
            return self._struct(node, shape.struct, key)

        found = {Scalar: "text", Items: "a list", Entries: "a mapping"}[type(node)]
        fix = "; put quotes around it if it is text" if shape.scalar is str else ""
        raise located(node.where, key, f"expected {_expected(shape)}, not {found}{fix}")

    def _struct(self, node: Entries, struct: type[msgspec.Struct], parent: str) -> msgspec.Struct:
        fields = fields_by_key(struct)
        values = {}
        for name, entry in node.entries.items():
            # A program that reads YAML 1.1 takes the key `on` for true, and writes it back so.
            if name.lower() == "true" and "on" in fields:
                name = "on"
            key = join_key(parent, name)
            if name not in fields:
                problem = unknown_key(name, parent, struct, self._root, self._root_type)
                raise located(entry.where, key, problem)
            if isinstance(entry, Scalar) and entry.is_null:
                _check_null(entry, shape_of(fields[name].type), key)
            values[fields[name].name] = self.value(entry, fields[name].type, key)
        for name, field in fields.items():
            if field.required and field.name not in values:
                raise located(node.where, join_key(parent, name), "this key is required")

        try:
            return struct(**values)
        except BadKeyError as error:
            name, problem = error.key, error.problem
        except (ValueError, BadInputError) as error:
            problem = str(error)
            # An error that names no key is attributed to the first key that its text mentions.
            keys = {field.name: key for key, field in fields.items()} | {key: key for key in fields}
            name = next((keys[word] for word in re.findall(r"\w+", problem) if word in keys), "")
        raise located(find(node, name).where, join_key(parent, name), problem)


def _check_null(node: Scalar, shape: Shape, key: str) -> None:
    """Refuse `null` for a required text, where it could mean the default or the word "null"."""
    if shape.scalar is str and not shape.optional:
        text = f', or write "{node.text}" for that text' if node.text else ""
        raise located(node.where, key, f"has no value; give one or remove the key{text}")


def _scalar(text: str, shape: Shape) -> object:
    if shape.unit:
        return shape.unit.parse(text)
    if shape.scalar is str:
        return text
    word = text.strip().lower()
    if shape.scalar is int and _INT.fullmatch(word):
        return int(word.removesuffix(".0"))
    if shape.scalar is float and _FLOAT.fullmatch(word):
        return float(word)
    if shape.scalar is bool and word in _BOOLS:
        return _BOOLS[word]
    choices = {str(choice).lower(): choice for choice in get_args(shape.scalar)}
    if word in choices:
        return choices[word]
    meant = closest(word, choices)
    fix = f"; did you mean {choices[meant]!r}?" if meant else ""
    raise ValueError(f"expected {_expected(shape)}, not {text!r}{fix}")


def _expected(shape: Shape) -> str:
    ways = []
    if shape.unit:
        ways.append("a number with a unit")
    elif get_origin(shape.scalar) is Literal:
        ways.append("one of " + ", ".join(map(str, get_args(shape.scalar))))
    elif shape.scalar:
        names = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}
        ways.append(names[shape.scalar])
    if shape.sequence:
        ways.append("a list such as [a, b]")
    if shape.entry or shape.struct:
        ways.append("a mapping ('key: value', with a space after the colon)")
    return " or ".join(ways)
