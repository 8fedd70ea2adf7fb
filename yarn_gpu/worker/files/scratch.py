"""Which files of the working folder are never stored."""

import os
from collections.abc import Collection, Sequence

from yarn_gpu.bundles.snapshot.gitignore import last_match, rules_of

_CACHES = {
    "__pycache__",
    ".cache",
    ".ipynb_checkpoints",
    ".mypy_cache",
    ".pytest_cache",
    ".ruff_cache",
    ".venv",
}
_BYTECODE = (".pyc", ".pyo")
# A folder that has one of these is a virtualenv, a conda environment or a cache.
_MARKS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")


class Scratch:
    """Applies the job's `scratch` patterns, which add to the defaults or with `!` undo one."""

    def __init__(self, patterns: Sequence[str], own_paths: Collection[str] = ()) -> None:
        """`own_paths` are left out whatever the patterns say."""
        self._rules = rules_of(patterns)
        self._own_paths = own_paths

    def covers(self, path: str, file: str, *, is_folder: bool) -> bool:
        """`path` starts at the working folder, and `file` is the same as an absolute path."""
        if path in self._own_paths:
            return True
        if self._rules and (rule := last_match(self._rules, f"/{path}", is_folder=is_folder)):
            return not rule.negated
        if not is_folder:
            return path.endswith(_BYTECODE)
        is_named = path.rpartition("/")[2] in _CACHES
        return is_named or any(os.access(f"{file}/{mark}", os.F_OK) for mark in _MARKS)
