"""Migrates a job's record from the journal's format 3, in which all workers were alike."""

from typing import Any

_RENAMED = {
    "shuns_until_s": "avoid_nodes_until_s",
    "stops_nobody_until_s": "no_preemption_until_s",
    "setbacks": "infra_failures",
    "refusals": "ungranted_placements",
}


def migrate(old: dict[str, Any]) -> dict[str, Any]:
    """Returns the record in format 4. A key that format 3 never had is passed on as it is."""
    record = {_RENAMED.get(key, key): value for key, value in old.items()}
    # The release did not rewrite the records of earlier formats, so a key may be missing.
    size, ranks = record.pop("size"), record.pop("ranks_per_worker", 1)
    workers, asked = record.pop("workers"), record.pop("asked_workers", None)
    if asked:
        # A smaller gang is starting. Its warning now follows from its slots.
        own = f"not the {asked} asked for: no more had room"
        record["warnings"] = [warning for warning in record["warnings"] if own not in warning]
    group = {"workers": asked or workers, "size": size, "ranks_per_worker": ranks}
    group |= {key: record.pop(key) for key in ("constraints", "min_workers") if key in record}
    record["groups"] = [group]
    # Only the simulator set this, and it has no journal.
    record.pop("last_gpus", None)
    for allocation in record["allocations"]:
        allocation["slots"] = _slots(allocation.pop("nodes"), size, ranks)
        allocation["yields_to_earlier"] = allocation.pop("gives_way", False)
    for attempt in record["attempts"]:
        nodes, its_ranks = attempt.pop("nodes"), attempt.pop("ranks_per_worker", 1)
        # A resume may have changed the size since. Only the attempt's GPUs are known, and not even
        # those for a restore's stand-in, which has no nodes or took no time.
        is_stand_in = not all(nodes) or attempt["start_s"] == attempt["end_s"]
        gpus = max(map(len, attempt["gpus"]), default=0) or (size[0] if is_stand_in else 0)
        attempt["slots"] = _slots(nodes, [gpus, *size[1:]], its_ranks)
    return record


def _slots(nodes: list[str], size: list[int], ranks: int) -> list[list[Any]]:
    return [["", node, size, ranks, worker * ranks, False] for worker, node in enumerate(nodes)]
