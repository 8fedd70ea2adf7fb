"""Suggests what the user meant by a misspelt word or key."""

from collections.abc import Iterable, Iterator

import msgspec

from yarn_gpu.base.yamlfile.fields import fields_by_key, join_key, shape_of
from yarn_gpu.base.yamlfile.nodes import Entries, Node


def closest(word: str, known: Iterable[str]) -> str | None:
    """Return the known word of which `word` is probably a misspelling."""
    import difflib  # only errors need it

    by_fold = {_fold(name): name for name in sorted(known)}
    word = _fold(word)[:200]
    if matches := difflib.get_close_matches(word, by_fold, n=1, cutoff=0.7):
        return by_fold[matches[0]]
    # difflib misses slips in short words, and abbreviations.
    for fold, name in by_fold.items():
        slips = sum(a != b for a, b in zip(word, fold, strict=False))
        if len(word) == len(fold) > 1 and (slips == 1 or sorted(word) == sorted(fold)):
            return name
        if min(len(word), len(fold)) > 2 and (fold.startswith(word) or word.startswith(fold)):
            return name
    return None


def unknown_key(
    name: str,
    parent: str,
    struct: type[msgspec.Struct],
    root: Node,
    root_type: type[msgspec.Struct],
) -> str:
    """Return the message for a key that `struct` lacks. The key may belong on another level."""
    siblings = fields_by_key(struct)
    elsewhere: dict[str, str] = {}
    for leaf, key in _keys(root, root_type, ""):
        elsewhere.setdefault(leaf, key)
    if name in elsewhere.values() and "." in name:
        outer, _, inner = name.partition(".")
        return f"unknown key; write it as '{outer}: {{{inner}: ...}}'"
    if name in elsewhere:
        meant = elsewhere[name]
    elif match := closest(name, siblings):
        meant = join_key(parent, match)
    elif match := closest(name, elsewhere):
        meant = elsewhere[match]
    else:
        return f"unknown key; the keys here are {', '.join(siblings)}"
    level = " at the top level" if parent and "." not in meant else ""
    return f"unknown key; did you mean {meant!r}{level}?"


def _keys(node: Node | None, annotation: object, parent: str) -> Iterator[tuple[str, str]]:
    """Yield each key that the type allows or the file defines, as its last part and in full."""
    shape = shape_of(annotation)
    written = node.entries if isinstance(node, Entries) else {}
    if shape.struct:
        children = {key: field.type for key, field in fields_by_key(shape.struct).items()}
    else:
        children = dict.fromkeys(written if shape.entry else (), shape.entry)
    for name in children:
        yield name, join_key(parent, name)
    for name, child in children.items():
        yield from _keys(written.get(name), child, join_key(parent, name))


def _fold(word: str) -> str:
    return word.lower().replace("-", "_")
