"""Checks a spec's `checkpoint` and `runtime` sections."""

import re
from typing import TYPE_CHECKING

import msgspec

from yarn_gpu.base.units import parse_duration_s
from yarn_gpu.base.yamlfile.fields import BadKeyError
from yarn_gpu.spec import job_sources
from yarn_gpu.spec.checks import check_count, check_fields, check_text

if TYPE_CHECKING:
    from yarn_gpu.spec.model import CheckpointPolicy, Runtime

# A program can catch these signals, and they have no other meaning to it. They are given by name,
# because their numbers differ between systems.
SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
_STEPS = re.compile(r"\s*([0-9]{1,15})\s*steps?\s*", re.IGNORECASE)
_LOCATION = re.compile(r"((hdfs|viewfs)://([\w.-]+(:[0-9]{1,5})?)?)?/", re.ASCII)

KINDS = ("venv", "conda", "requirements", "installed")
MAX_EXTRAS = 100
ENVIRONMENT_ID = re.compile(r"[0-9a-f]{64}")
# YARN leaves any other kind of archive packed, without a warning.
_ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".zip", ".jar")
# The pattern is strict because YARN puts an image's name into a shell script without quoting it.
_IMAGE = re.compile(
    r"([a-zA-Z0-9][a-zA-Z0-9.-]*(:[0-9]{1,5})?/)?[a-z0-9][a-z0-9_./-]*(:\w[\w.-]*)?", re.ASCII
)
_MAX_NAME_BYTES = 255


def steps_in(every: str) -> int | None:
    match = _STEPS.fullmatch(every)
    return int(match[1]) if match else None


def check_policy(policy: "CheckpointPolicy") -> None:
    check_fields(policy)
    _check_every(policy.every)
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
        if not _LOCATION.match(policy.dir) or ".." in policy.dir.split("/"):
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


def check_runtime(runtime: "Runtime") -> None:
    check_fields(runtime)
    for key in (*KINDS, "python", "image"):
        if (text := getattr(runtime, key)) is not None:
            check_text(key, text)
    kinds = [key for key in KINDS if getattr(runtime, key)]
    if len(kinds) > 1:
        raise BadKeyError(kinds[1], f"a job has one environment; remove this or {kinds[0]}")
    if runtime.remote_source:
        _check_archive(kinds[0], runtime.remote_source)
    if runtime.requirements and "://" in runtime.requirements:
        raise BadKeyError("requirements", "must be a file of this machine, where it is installed")
    if runtime.python and not runtime.requirements:
        raise BadKeyError("python", "is only for `requirements`; an environment has its own")
    if runtime.installed and not (runtime.installed[0] == "/" and ":" not in runtime.installed):
        raise BadKeyError("installed", "must be an absolute path on the nodes, with no colon")
    if runtime.image and not _IMAGE.fullmatch(runtime.image):
        problem = "is not an image's name that YARN takes; write [REGISTRY/]name[:TAG]"
        raise BadKeyError("image", f"{runtime.image[:200]!r} {problem}")
    if runtime.environment_id is not None and not ENVIRONMENT_ID.fullmatch(runtime.environment_id):
        raise BadKeyError("environment_id", "is filled in by `yarn-gpu submit`; remove it")
    _check_extras(runtime)


def _check_extras(runtime: "Runtime") -> None:
    for key, check in (("files", _check_source), ("archives", _check_archive)):
        extras: dict[str, str] = getattr(runtime, key)
        check_count(key, extras, "entries", MAX_EXTRAS)
        for name, location in extras.items():
            check_text(key, name)
            if "/" in name or name in (".", "..") or len(name.encode()) > _MAX_NAME_BYTES:
                raise BadKeyError(key, f"{name[:200]!r} must be a file's name, with no folder")
            check(f"{key}.{name}", location)
    if both := sorted(runtime.files.keys() & runtime.archives.keys()):
        raise BadKeyError(f"archives.{both[0]}", "is also under 'files'; keep only one")


def _check_source(key: str, location: str) -> None:
    check_text(key, location)
    has_dots = {".", ".."} & set(location.split("/"))
    if location.startswith("job:"):
        if has_dots or not job_sources.parse(location):
            raise BadKeyError(key, f"must be {job_sources.FORMS}, with or without a path after it")
    elif has_dots or not _LOCATION.match(location) or _LOCATION.fullmatch(location):
        rule = "must be an hdfs:// or job:// URL, or an absolute path on the nodes, without .."
        raise BadKeyError(key, f"{rule}; files of your own go in workdir")


def _check_archive(key: str, location: str) -> None:
    check_text(key, location)
    if not _LOCATION.match(location) or {".", ".."} & set(location.split("/")):
        rule = "must be a file's hdfs:// URL, or its absolute path on the nodes, without .."
        raise BadKeyError(key, f"{rule}; files of your own go in workdir")
    if not location.lower().endswith(_ARCHIVE_SUFFIXES):
        raise BadKeyError(key, f"YARN unpacks only {', '.join(_ARCHIVE_SUFFIXES)}; use one of them")
