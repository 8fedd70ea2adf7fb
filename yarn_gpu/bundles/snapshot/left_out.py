"""A snapshot's note of the paths that were left out, which a worker uses to explain a failure."""

import json
import posixpath
import tarfile
from collections import Counter
from collections.abc import Mapping

# This is well below what `archives` allows for one member's headers.
_MAX_BYTES = 32 * 1024


def add_note(member: tarfile.TarInfo, left_out: Mapping[str, str]) -> None:
    """Put the note in a member's header. If it is too long, each rule and folder keeps a share."""
    seen: Counter[tuple[str, str]] = Counter()
    ranked = []
    for name, cause in sorted(left_out.items()):
        seen[group := (posixpath.dirname(name), cause)] += 1
        ranked.append((seen[group], name.count("/"), name, cause))
    names_by_cause: dict[str, list[str]] = {}
    size_bytes = 0
    for *_, name, cause in sorted(ranked):
        size_bytes += len(json.dumps([name] if cause in names_by_cause else [name, cause])) + 4
        if size_bytes > _MAX_BYTES:
            break
        names_by_cause.setdefault(cause, []).append(name)
    # tar ignores the header "comment".
    member.pax_headers = {"comment": json.dumps(names_by_cause)}


def read_note(comment: str) -> dict[str, str]:
    """Return why each path was left out. Another program's archive may have any comment."""
    try:
        names_by_cause = json.loads(comment or "{}")
        return {str(name): cause for cause, names in names_by_cause.items() for name in names}
    except (ValueError, AttributeError, TypeError, RecursionError):
        return {}
