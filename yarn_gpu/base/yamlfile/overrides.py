"""Apply `--set KEY=VALUE` to a file's nodes."""

import contextlib
import re
from collections.abc import Sequence

import msgspec

from yarn_gpu.base.yamlfile.fields import Shape, fields_by_key, join_key, shape_of
from yarn_gpu.base.yamlfile.nodes import Entries, Items, Node, Scalar, located
from yarn_gpu.base.yamlfile.parse import parse_text
from yarn_gpu.base.yamlfile.suggest import unknown_key
from yarn_gpu.errors import BadInputError


def apply_overrides(root: Node, struct: type[msgspec.Struct], overrides: Sequence[str]) -> Node:
    """Apply each `KEY=VALUE` in order. Each replaces the whole value at its key."""
    for override in overrides:
        where = f"--set {override if override.isprintable() else repr(override)}"
        key, equals, text = override.partition("=")
        if not equals or not key.strip():
            raise located(where, "", "expected KEY=VALUE, such as resources.gpus=2")
        path, shape = _resolve(key.strip(), root, struct, where)
        root = _put(root, path, _value(text, shape, where))
    return root


def _resolve(
    key: str, root: Node, struct: type[msgspec.Struct], where: str
) -> tuple[list[str], Shape]:
    """Split a dotted key as the types dictate, and find the shape of its value."""
    path: list[str] = []
    shape = shape_of(struct)
    while key:
        parent = ".".join(path)
        name, _, rest = key.partition(".")
        if shape.struct:
            field = fields_by_key(shape.struct).get(name)
            if field is None:
                problem = unknown_key(name, parent, shape.struct, root, struct)
                raise located(where, join_key(parent, name), problem)
            shape = shape_of(field.type)
        elif shape.entry:
            shape = shape_of(shape.entry)
            if not (shape.struct or shape.entry):
                name, rest = key, ""  # the last name may have dots of its own
        else:
            raise located(where, parent, f"has no keys inside it; write {parent}=VALUE")
        path.append(name)
        key = rest
    return path, shape


def _value(text: str, shape: Shape, where: str) -> Node:
    if not shape.scalar:
        word = Scalar(where, text.strip())
        return word if word.is_null else parse_text(text, lambda _: where)
    if shape.sequence and re.match(r"\[\[?\s", text):
        # This is either a list with spaces in its brackets, or shell text such as `[ -f x ]`.
        with contextlib.suppress(BadInputError):
            node = parse_text(text, lambda _: where)
            if isinstance(node, Items) and len(node.items) > 1:
                return node
    elif shape.sequence and text.startswith("["):
        return parse_text(text, lambda _: where)
    clears = shape.optional and text == "null"
    return Scalar(where, text, quoted=shape.scalar is str and not clears)


def _put(node: Node | None, path: list[str], value: Node) -> Node:
    if not path:
        return value
    if node is None or (isinstance(node, Scalar) and node.is_null):
        node = Entries(value.where, {})
    if not isinstance(node, Entries):
        return node  # the file is wrong here, and converting it will say so
    return node.with_entry(path[0], _put(node.entries.get(path[0]), path[1:], value))
