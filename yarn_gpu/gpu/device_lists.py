"""Lists of this machine's GPUs, as `--device` and CUDA_VISIBLE_DEVICES give them."""

from collections.abc import Sequence

from yarn_gpu.errors import BadInputError

CUDA_VARIABLE = "CUDA_VISIBLE_DEVICES"
# This carries `--device` in a submit's local_env, and a scheduler's own GPUs to its workers.
DEVICES_VARIABLE = "YARN_GPU_DEVICES"
_PREFIXES = ("GPU-", "MIG-")


def is_mig_instance(uuid: str) -> bool:
    """Whether the device is one part of a GPU that is in Multi-Instance GPU mode."""
    return uuid.startswith("MIG-")


def named_devices(text: str, uuids: Sequence[str]) -> tuple[str, ...]:
    """Return the UUIDs that `--device` names. `uuids` is by index, with "" for a forbidden GPU."""
    found = []
    for word in text.split(","):
        if not (uuid := _find(word.strip(), uuids)):
            usable = ", ".join(str(index) for index, uuid in enumerate(uuids) if uuid)
            there = f"Name some of {usable}, or their UUIDs." if usable else "It has none."
            raise BadInputError(
                f"--device: the scheduler has no GPU {word[:60]!r}. {there}", reason="NO_SUCH_GPU"
            )
        found.append(uuid)
    return tuple(dict.fromkeys(found))


def visible_devices(text: str, uuids: Sequence[str]) -> tuple[str, ...]:
    """Read CUDA_VISIBLE_DEVICES as CUDA does: it ends at an entry that is no GPU, such as -1."""
    found = []
    for word in text.split(","):
        uuid = _find(word.strip(), uuids)
        # An unknown UUID does not end the list if it may be that of a forbidden GPU.
        if uuid is None and not (word.strip().startswith(_PREFIXES) and "" in uuids):
            break
        found += [uuid] if uuid else []
    return tuple(dict.fromkeys(found))


def _find(word: str, uuids: Sequence[str]) -> str | None:
    if word.isascii() and word.isdecimal() and len(word) < 6:
        return uuids[int(word)] if int(word) < len(uuids) else None
    matches = [uuid for uuid in uuids if word.startswith(_PREFIXES) and uuid.startswith(word)]
    return matches[0] if len(matches) == 1 else None
