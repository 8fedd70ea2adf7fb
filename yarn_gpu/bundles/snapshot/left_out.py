"""A snapshot's note of what was left out of it, by which a worker explains a failure."""

import json
import posixpath
import tarfile
from collections import Counter
from collections.abc import Mapping

# tar ignores this header, and so do older workers.
_HEADER = "comment"
# Well below what a reader allows for one member's headers.
_MAX_BYTES = 32 * 1024


def add_note(member: tarfile.TarInfo, left_out: Mapping[str, str]) -> None:
    """If not all fit, thousands of files under one rule must not crowd out the others."""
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
    member.pax_headers = {_HEADER: json.dumps(names_by_cause)}


def read_note(member: tarfile.TarInfo) -> dict[str, str]:
    """Why each path was left out. Another program's archive may have any comment."""
    try:
        names_by_cause = json.loads(member.pax_headers.get(_HEADER, "{}"))
        return {str(name): cause for cause, names in names_by_cause.items() for name in names}
    except (ValueError, AttributeError, TypeError, RecursionError):
        return {}
