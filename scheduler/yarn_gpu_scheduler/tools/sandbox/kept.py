"""A sandbox's jobs and their files, which are set aside at `down` and moved back at `up`."""

import time
from pathlib import Path

import msgspec

from yarn_gpu.base.files import private_folder, write_private
from yarn_gpu_scheduler.state import dashboard_address
from yarn_gpu_scheduler.state.identity import IDENTITY, Identity
from yarn_gpu_scheduler.tools.sandbox.folders import Layout

NO_HADOOP = "no-hadoop"
_MARKER = "data.json"


class Marker(msgspec.Struct, frozen=True):
    """Says which sandboxes can use the data beside it."""

    # Sandboxes of one kind can read each other's data. Each kind has a folder under `kept`.
    kind: str
    # Job folders are known by their whole URL, so the NameNode must come back at this address.
    hdfs_url: str = ""


def mark_in_use(layout: Layout, marker: Marker) -> None:
    """Mark the sandbox's data as worth keeping at the next `down`."""
    write_private(layout.root / _MARKER, msgspec.json.encode(marker))


def stash(layout: Layout, unmarked: Marker | None) -> None:
    """Move the data of a stopped sandbox to `kept`. It can be repeated after a crash.

    `unmarked` describes the data of release 0.1.0, which wrote no marker.
    """
    if (marker := _read_marker(layout.root) or unmarked) is None:
        return
    mark_in_use(layout, marker)
    folder = private_folder(private_folder(layout.kept) / marker.kind)
    hdfs = (layout.data / "dfs", *layout.data.glob("datanode*"))
    for path in (layout.scheduler_state, layout.postgres, *hdfs):
        if path.exists():
            if (target := folder / path.name).exists():
                target.rename(folder / f"replaced-{time.time_ns()}-{path.name}")
            path.rename(target)
    (layout.root / _MARKER).replace(folder / _MARKER)


def unstash(layout: Layout, kind: str) -> Marker | None:
    """Move kept data of this kind back into the sandbox, and return its marker if there was any."""
    folder = layout.kept / kind
    if (marker := _read_marker(folder)) is None:
        return None
    (folder / _MARKER).replace(layout.root / _MARKER)
    for path in (*folder.glob("dfs"), *folder.glob("datanode*")):
        layout.data.mkdir(parents=True, exist_ok=True)
        path.rename(layout.data / path.name)
    if (database := folder / layout.postgres.name).exists():
        database.rename(layout.postgres)
    if (state := folder / layout.scheduler_state.name).exists():
        _forget_addresses(state.rename(layout.scheduler_state))
    return marker


def kinds(layout: Layout) -> list[str]:
    return sorted(path.parent.name for path in layout.kept.glob(f"*/{_MARKER}"))


def _read_marker(folder: Path) -> Marker | None:
    try:
        return msgspec.json.decode((folder / _MARKER).read_bytes(), type=Marker)
    except FileNotFoundError:
        return None


def _forget_addresses(state: Path) -> None:
    """Drop the old ports and token. Another program may have the ports, and have seen the token."""
    (state / dashboard_address.FILE).unlink(missing_ok=True)
    if (path := state / IDENTITY).exists():
        identity = Identity.load(path)
        identity.port = 0
        identity.replace_operator_token()
        identity.save(path)
