"""Finds programs on a job's PATH, and writes the scripts that wrap them. Calls block."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path


def find_program(name: str, env: Mapping[str, str], workdir: Path) -> str | None:
    """A relative entry of PATH starts at the working folder, as it will for the ranks."""
    folders = (str(workdir / entry) for entry in os.get_exec_path(env))
    return shutil.which(name, path=os.pathsep.join(folders))


def write_script(file: Path, text: str) -> None:
    file.write_bytes(os.fsencode(text))
    file.chmod(0o700)
