"""Checks a spec's `metrics`, `output_dir` and `scratch`."""

import posixpath
import re
from typing import TYPE_CHECKING

from yarn_gpu.base.yamlfile.fields import BadKeyError
from yarn_gpu.spec.checks import check_text

if TYPE_CHECKING:
    from yarn_gpu.spec.model import JobSpec

MAX_PATTERNS = 20
MAX_PATTERN_CHARS = 500
_MAX_SCRATCH_PATTERNS = 200
# The scheduler compiles patterns to check them, and each range beyond Latin-1 takes milliseconds.
_MAX_WIDE_RANGES = 8
_WIDE_RANGE = re.compile(r"-(?:\\?[^\x00-\xff]|\\[uUN])")


def check_results(spec: "JobSpec") -> None:
    if len(spec.metrics) > MAX_PATTERNS:
        problem = f"has {len(spec.metrics)} patterns, and the limit is {MAX_PATTERNS}"
        raise BadKeyError("metrics", problem)
    if sum(len(_WIDE_RANGE.findall(pattern)) for pattern in spec.metrics) > _MAX_WIDE_RANGES:
        problem = f"has over {_MAX_WIDE_RANGES} ranges of characters beyond Latin-1; use \\w or ."
        raise BadKeyError("metrics", problem)
    for index, pattern in enumerate(spec.metrics):
        _check_pattern(f"metrics[{index}]", pattern)
    if spec.output_dir is not None:
        check_text("output_dir", spec.output_dir)
        path = posixpath.normpath(spec.output_dir)
        if path == "." or path.startswith(("/", "~")) or ".." in spec.output_dir.split("/"):
            problem = "must be a folder inside workdir, such as results, without .."
            raise BadKeyError("output_dir", problem)
    if len(spec.scratch) > _MAX_SCRATCH_PATTERNS:
        problem = f"has {len(spec.scratch)} patterns, and the limit is {_MAX_SCRATCH_PATTERNS}"
        raise BadKeyError("scratch", problem)
    for index, pattern in enumerate(spec.scratch):
        _check_scratch(f"scratch[{index}]", pattern)


def _check_scratch(key: str, pattern: str) -> None:
    check_text(key, pattern)
    path = pattern.removeprefix("!")
    if "\n" in pattern.strip("\n") or pattern.startswith("#"):
        raise BadKeyError(key, "must be one pattern, such as data/. Write a list for several")
    if path.startswith(("~/", "$")) or {".", ".."} & set(path.split("/")):
        problem = (
            "would match nothing. Patterns start at workdir, as in .gitignore: data/ or /data/"
        )
        raise BadKeyError(key, problem)


def _check_pattern(key: str, pattern: str) -> None:
    if len(pattern) > MAX_PATTERN_CHARS:
        raise BadKeyError(key, f"is over the limit of {MAX_PATTERN_CHARS} characters")
    try:
        groups = re.compile(pattern).groupindex
    except (re.error, OverflowError, RecursionError, ValueError) as error:
        raise BadKeyError(key, f"is not one of Python's regular expressions: {error}") from None
    if not groups:
        raise BadKeyError(key, r"has no named group; write one such as 'loss = (?P<loss>\S+)'")
