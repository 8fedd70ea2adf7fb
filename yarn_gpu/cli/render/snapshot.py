"""What a dry run says of the snapshot: what is shipped, and what is left out."""

import stat
from collections import defaultdict

from yarn_gpu.base.units import counted, format_bytes
from yarn_gpu.bundles.snapshot import Listing
from yarn_gpu.bundles.snapshot.walking import Entry

_MAX_LINES = 50


def document(listing: Listing) -> dict[str, object]:
    return {
        "size_bytes": sum(entry.size for entry in listing.entries),
        "shipped": [entry.name for entry in _files(listing)],
        "left_out": dict(sorted(listing.left_out.items())),
        "outside_links": dict(sorted(listing.outside_links.items())),
    }


def lines(listing: Listing) -> list[str]:
    files = _files(listing)
    rows = [f"{file.name} -> {file.target}" if file.target else file.name for file in files]
    if len(rows) > _MAX_LINES:
        by_top = defaultdict(list)
        for file in files:
            by_top["".join(file.name.partition("/")[:2])].append(file)
        rows = [
            f"{top} ({_amount(inside)})" if top.endswith("/") else top
            for top, inside in by_top.items()
        ]
    left_out = [f"{name} {cause}" for name, cause in sorted(listing.left_out.items())]
    return [*_section(f"Shipped ({_amount(files)}):", rows), *_section("Left out:", left_out)]


def _files(listing: Listing) -> list[Entry]:
    return [entry for entry in listing.entries if not stat.S_ISDIR(entry.mode)]


def _amount(files: list[Entry]) -> str:
    return f"{counted(len(files), 'file')}, {format_bytes(sum(file.size for file in files))}"


def _section(title: str, rows: list[str]) -> list[str]:
    if len(rows) > _MAX_LINES:
        rows = [*rows[:_MAX_LINES], f"and {len(rows) - _MAX_LINES:,} more, which --json lists"]
    return [title, *(f"  {row}" for row in rows or ["nothing"])]
