"""The rules of a spec's `checkpoint` section."""

import re
from typing import TYPE_CHECKING

import msgspec

from yarn_gpu.base.units import parse_duration_s
from yarn_gpu.base.yamlfile.fields import BadKeyError
from yarn_gpu.spec.checks import CONTROL, check_duration, check_range, check_types

if TYPE_CHECKING:
    from yarn_gpu.spec.model import BestCheckpoint, CheckpointPolicy

MAX_KEEP = 1000
MAX_GRACE_S = 86400
# Those that a program can catch and that mean nothing else to it. By name, as numbers vary.
SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
_STEPS = re.compile(r"\s*([0-9]{1,15})\s*steps?\s*", re.IGNORECASE)
PLACE = re.compile(r"((hdfs|viewfs)://([\w.-]+(:[0-9]{1,5})?)?)?/", re.ASCII)
_MAX_TEXT_CHARS = 1024


def steps_in(every: str) -> int | None:
    match = _STEPS.fullmatch(every)
    return int(match[1]) if match else None


def check_best(best: "BestCheckpoint") -> None:
    check_types(best)
    check_text("metric", best.metric)


def check_policy(policy: "CheckpointPolicy") -> None:
    check_types(policy)
    _check_every(policy.every)
    check_range("keep", policy.keep, 1, MAX_KEEP)
    check_duration(policy, "grace", MAX_GRACE_S)
    if policy.signal is not None:
        msgspec.structs.force_setattr(policy, "signal", _signal_name(policy.signal))
    if policy.pattern is not None:
        check_text("pattern", policy.pattern)
        if policy.pattern.startswith("/") or ".." in policy.pattern.split("/"):
            raise BadKeyError("pattern", "must be relative to the checkpoint folder, without ..")
        if any("**" in part and part != "**" for part in policy.pattern.split("/")):
            raise BadKeyError("pattern", "** must stand alone between slashes; write * or **/*")
        if not policy.pattern.strip("./"):
            raise BadKeyError("pattern", "must name files, such as *.ckpt")
    if policy.dir is not None:
        check_text("dir", policy.dir)
        if not PLACE.match(policy.dir) or ".." in policy.dir.split("/"):
            raise BadKeyError(
                "dir", "must be an hdfs:// URL with a path, or an absolute path, without .."
            )


def _signal_name(written: str) -> str:
    name = "SIG" + written.strip().upper().removeprefix("SIG")
    if name not in SIGNALS:
        raise BadKeyError("signal", f"{written[:40]!r} is not one of {', '.join(SIGNALS)}")
    return name


def _check_every(every: str) -> None:
    steps = steps_in(every)
    if every.strip().isdecimal():
        number = every.strip()[:20]
        raise BadKeyError("every", f"{number} has no unit; write '{number} steps' or {number}m")
    try:
        too_often = steps == 0 if steps is not None else parse_duration_s(every[:100]) < 1
    except ValueError as error:
        raise BadKeyError("every", f"{error}, or '500 steps'") from None
    if too_often:
        raise BadKeyError("every", "must be at least 1s, or 1 step")


def check_text(key: str, text: str) -> None:
    if not 0 < len(text) <= _MAX_TEXT_CHARS or CONTROL.search(text) or not _is_utf8(text):
        raise BadKeyError(key, f"must be 1 to {_MAX_TEXT_CHARS} characters of plain text")


def _is_utf8(text: str) -> bool:
    return not re.search("[\ud800-\udfff]", text)
