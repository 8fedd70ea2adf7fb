"""Limits on an environment, which is copied to the disk of every node that runs the job."""

MAX_BYTES = 32 * 2**30  # of its uncompressed archive
MAX_FILES = 500_000  # folders and links included
MAX_NAME_CHARS = 1024


def shown(size_bytes: int) -> str:
    power, unit = next((p, u) for p, u in _UNITS if size_bytes >= 2**p or u == "KiB")
    return f"{size_bytes / 2**power:.1f}".removesuffix(".0") + f" {unit}"


_UNITS = ((30, "GiB"), (20, "MiB"), (10, "KiB"))
