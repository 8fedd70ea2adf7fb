"""Turns a YAML file into nodes. PyYAML only parses, and never guesses a value's type."""

import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import yaml

from yarn_gpu.base.text import decode
from yarn_gpu.base.yamlfile.fields import join_key
from yarn_gpu.base.yamlfile.nodes import Entries, Items, Node, Scalar, located
from yarn_gpu.errors import BadInputError

MAX_FILE_BYTES = 2**20
MAX_DEPTH = 32
MAX_NODES = 50_000  # with every alias expanded
MAX_KEY_CHARS = 1024  # as YAML itself has it for a key on one line

# YAML 1.1 would turn the last three into line breaks.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ufffe\uffff\u2028\u2029]")
_ODD_SPACE = re.compile(r"^ *+(?:-|[\w.-]+:)? *+([^\S\n\t ]|[\u200b\ufeff])", re.MULTILINE)
_HARMLESS_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "map", "seq")}


def parse_file(path: str | os.PathLike[str]) -> Node:
    name = os.fspath(path)
    try:
        with open(name, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise BadInputError(f"cannot read {name}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise located(name, "", f"the file is over the limit of {MAX_FILE_BYTES >> 20} MiB")
    try:
        text = decode(data)
    except UnicodeDecodeError as error:
        line, byte = error.object.count(b"\n", 0, error.start) + 1, error.object[error.start]
        problem = f"byte 0x{byte:02X} is not {error.encoding.upper()}; save the file as UTF-8"
        raise located(f"{name}:{line}", "", problem) from None
    return parse_text(text, lambda line: f"{name}:{line}")


def parse_text(text: str, where: Callable[[int], str]) -> Node:
    """Parse YAML text. `where` turns a line number into the location that an error names."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if match := _CONTROL.search(text):
        problem = f"control character U+{ord(match[0]):04X}; remove it, or save the file as UTF-8"
        raise located(where(text.count("\n", 0, match.start()) + 1), "", problem)
    if match := _ODD_SPACE.search(text):
        problem = f"U+{ord(match[1]):04X} is not a plain space, as YAML needs here; retype it"
        raise located(where(text.count("\n", 0, match.start()) + 1), "", problem)

    events = yaml.parse(text, _Parser)
    try:
        return _Composer(events, where).document()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text.split("\n"), where) from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise located(where(1), "", f"not valid YAML: {error}") from None


class _Parser(yaml.SafeLoader):
    """PyYAML's own parser, which unlike libyaml reads JSON's surrogate pairs.

    It is extended to allow what YAML and JSON do: tabs between tokens, and `[a?b]`.
    """

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._indenting_tabs = {tab.end() - 1 for tab in re.finditer(r"^ *\t", text, re.MULTILINE)}

    def peek(self, index: int = 0) -> str:
        # The scanner decides by `peek`, but copies values from the text, so they stay as written.
        char: str = self.buffer[self.pointer + index]
        if char == "\t" and (self.flow_level or self.pointer + index not in self._indenting_tabs):
            return " "
        return "_" if char == "?" and self.flow_level else char


def _syntax_error(
    error: yaml.MarkedYAMLError, lines: list[str], where: Callable[[int], str]
) -> BadInputError:
    context = error.context or ""
    # An unclosed quote or bracket is noticed long after the line that needs the fix.
    unclosed = any(word in context for word in ("quoted scalar", "flow", "simple key"))
    mark = error.context_mark if unclosed else error.problem_mark
    stop = error.problem_mark
    at_reference = stop and "".join(lines[stop.line : stop.line + 1])[: stop.column + 1].endswith(
        "${"
    )
    if at_reference:
        mark = stop
    index = min(mark.line, len(lines) - 1) if mark else 0
    line = lines[index]
    if re.match(r" *\t", line):
        fix = "indent with spaces, not tabs"
    elif line.lstrip().startswith("```"):
        fix = "remove the Markdown fence"
    elif any(text.lstrip().startswith("//") for text in lines[: index + 1]):
        fix = "start comments with #, not //"
    elif "depth" in (error.problem or ""):
        fix = f"the limit is {MAX_DEPTH} levels"
    elif at_reference:
        fix = "inside [...] or {...}, put quotes around a value that has ${...}"
    elif "escape" in (error.problem or ""):
        fix = "put a value that has backslashes in 'single quotes'"
    elif "simple key" in context:
        fix = "write each key as 'key: value', with a space after the colon"
    elif unclosed:
        fix = "check that each quote and bracket is closed"
    else:
        fix = "check the indentation, and quote a whole value that has ': ' or starts with a symbol"
    return located(where(index + 1), "", f"not valid YAML ({error.problem}); {fix}")


class _Composer:
    """Builds nodes from events. Unlike PyYAML's, it has limits and refuses duplicate keys."""

    def __init__(self, events: Iterator[Any], where: Callable[[int], str]) -> None:
        self._events = events
        self._where = where
        self._anchors: dict[str, tuple[Node, int]] = {}
        self._count = 0

    def document(self) -> Node:
        root: Node | None = None
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                node = self._node(next(self._events), "", 0)
                if isinstance(node, Scalar) and node.is_null:
                    continue
                if root is not None:
                    raise located(node.where, "", "a second document starts here; keep only one")
                root = node
        return Entries(self._where(1), {}) if root is None else root

    def _node(self, event: Any, key: str, depth: int) -> Node:
        where = self._where(event.start_mark.line + 1)
        if depth > MAX_DEPTH:
            raise located(where, "", f"nested more than {MAX_DEPTH} levels deep")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                problem = (
                    f"no anchor &{event.anchor} is defined above; quote text that starts with *"
                )
                raise located(where, key, problem)
            node, count = self._anchors[event.anchor]
            self._add(count, where)
            return node
        if event.tag and event.tag not in _HARMLESS_TAGS:
            problem = f"the tag {event.tag!r} is not supported; quote text that starts with !"
            raise located(where, key, problem)

        before = self._count
        self._add(1, where)
        if isinstance(event, yaml.ScalarEvent):
            node = Scalar(where, _join_surrogates(event.value), bool(event.style or event.tag))
        elif isinstance(event, yaml.SequenceStartEvent):
            items = enumerate(self._children())
            node = Items(where, [self._node(item, f"{key}[{i}]", depth + 1) for i, item in items])
        else:
            node = Entries(where, self._entries(key, depth + 1))
        if event.anchor:
            self._anchors[event.anchor] = node, self._count - before
        return node

    def _entries(self, parent: str, depth: int) -> dict[str, Node]:
        entries: dict[str, Node] = {}
        for event in self._children():
            name = self._node(event, parent, depth)
            if not isinstance(name, Scalar):
                raise located(name.where, parent, "a key must be text; quote text that has {...}")
            if len(name.text) > MAX_KEY_CHARS:
                raise located(name.where, parent, f"a key is over {MAX_KEY_CHARS} characters long")
            key = join_key(parent, name.text)
            if name.text in entries:
                raise located(
                    name.where, key, f"duplicate key, first at {entries[name.text].where}"
                )
            value = self._node(next(self._events), key, depth)
            # Messages point at the key, since a block starts on a later line.
            entries[name.text] = msgspec.structs.replace(value, where=name.where)

        if (merge := entries.pop("<<", None)) is not None:
            for source in merge.items if isinstance(merge, Items) else [merge]:
                if not isinstance(source, Entries):
                    raise located(merge.where, parent, "<< takes a mapping or a list of mappings")
                for key, value in source.entries.items():
                    entries.setdefault(key, value)
        return entries

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _add(self, count: int, where: str) -> None:
        self._count += count
        if self._count > MAX_NODES:
            raise located(where, "", f"over {MAX_NODES} keys and values, with aliases expanded")


def _join_surrogates(text: str) -> str:
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
