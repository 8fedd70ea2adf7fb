"""Files that a command is told to write: checked first, and replaced whole or not at all."""

import importlib.util
import os
from collections.abc import Mapping
from pathlib import Path

from yarn_gpu.errors import BadInputError, YarnGpuError

_PICTURES = (".png", ".svg", ".pdf")


def check(flag: str, path: Path, taken: Mapping[str, Path | None]) -> None:
    """Refuse before the work is done. `taken` names the files that this must not replace."""
    real = Path(os.path.realpath(path))
    for name, other in taken.items():
        if other and real == Path(os.path.realpath(other)):
            raise BadInputError(f"{flag} {path} is the same file as {name}. Name another.")
    if _is_stream(path):
        return
    if not real.parent.is_dir():
        raise BadInputError(f"{flag} {path}: there is no folder {real.parent}. Create it first.")
    if not all(os.access(each, os.W_OK) for each in (real.parent, real) if each.exists()):
        raise BadInputError(f"{flag} {path}: you may not write there. Name another place.")


def check_picture(flag: str, path: Path, taken: Mapping[str, Path | None]) -> None:
    if path.suffix.lower() not in _PICTURES:
        raise BadInputError(f"{flag} {path}: end the name with one of {', '.join(_PICTURES)}.")
    check(flag, path, taken)
    if not importlib.util.find_spec("matplotlib"):
        raise YarnGpuError(
            f"{flag} needs matplotlib. Run `pip install matplotlib`, or install yarn-gpu with its "
            "`plot` extra.",
            reason="NO_MATPLOTLIB",
        )


def write(path: Path, data: bytes) -> None:
    if _is_stream(path):
        path.write_bytes(data)
        return
    real = Path(os.path.realpath(path))
    partial = real.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        with partial.open("xb") as file:
            if real.exists():
                partial.chmod(real.stat().st_mode)
            file.write(data)
        partial.replace(real)
    finally:
        partial.unlink(missing_ok=True)


def _is_stream(path: Path) -> bool:
    """Return whether the path is a pipe or a device, which a rename would destroy."""
    return path.exists() and not path.is_file()
