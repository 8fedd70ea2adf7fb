"""A file's content before any type is applied. Each node knows where it was written."""

import msgspec

from yarn_gpu.errors import BadInputError


class Scalar(msgspec.Struct, frozen=True):
    where: str
    text: str
    # Only unquoted text can mean "no value".
    quoted: bool = False

    @property
    def is_null(self) -> bool:
        return not self.quoted and self.text in ("", "~", "null", "Null", "NULL")


class Items(msgspec.Struct, frozen=True):
    where: str
    items: "list[Node]"


class Entries(msgspec.Struct, frozen=True):
    where: str
    entries: "dict[str, Node]"

    def with_entry(self, key: str, node: "Node") -> "Entries":
        # This returns a copy, because a YAML alias may share this node.
        return Entries(self.where, {**self.entries, key: node})


Node = Scalar | Items | Entries


def located(where: str, key: str, problem: str) -> BadInputError:
    shown = key if key.isprintable() else repr(key)
    return BadInputError(": ".join(_short(part) for part in (where, shown, problem) if part))


def _short(text: str) -> str:
    """Shorten a message in the middle, because it may quote a long value and ends with the fix."""
    return text if len(text) <= 1000 else f"{text[:400]}...{text[-400:]}"


def find(node: Node, key: str) -> Node:
    """Return the node at a key such as `env.HOME` or `secrets[1]`, or else its nearest parent."""
    if isinstance(node, Entries):
        for name in sorted(node.entries, key=len, reverse=True):
            if key == name or key.startswith((f"{name}.", f"{name}[")):
                return find(node.entries[name], key[len(name) :].removeprefix("."))
    if isinstance(node, Items):
        for index, item in enumerate(node.items):
            if key.startswith(f"[{index}]"):
                return find(item, key.partition("]")[2].removeprefix("."))
    return node
