"""Checks a spec's `runtime` section."""

import re
from typing import TYPE_CHECKING

from yarn_gpu.base.yamlfile.fields import BadKeyError
from yarn_gpu.spec.checkpoint_checks import LOCATION
from yarn_gpu.spec.checks import check_fields, check_text

if TYPE_CHECKING:
    from yarn_gpu.spec.model import Runtime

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
    for key, check in (("files", _check_location), ("archives", _check_archive)):
        extras: dict[str, str] = getattr(runtime, key)
        if len(extras) > MAX_EXTRAS:
            raise BadKeyError(key, f"has {len(extras)} entries, and the limit is {MAX_EXTRAS}")
        for name, location in extras.items():
            check_text(key, name)
            if "/" in name or name in (".", "..") or len(name.encode()) > _MAX_NAME_BYTES:
                raise BadKeyError(key, f"{name[:200]!r} must be a file's name, with no folder")
            check(f"{key}.{name}", location)
    if both := sorted(runtime.files.keys() & runtime.archives.keys()):
        raise BadKeyError(f"archives.{both[0]}", "is also under 'files'; keep only one")


def _check_location(key: str, location: str) -> None:
    check_text(key, location)
    if (
        not LOCATION.match(location)
        or location.endswith("/")
        or {".", ".."} & set(location.split("/"))
    ):
        rule = "must be a file's hdfs:// URL, or its absolute path on the nodes, without .."
        raise BadKeyError(key, f"{rule}; files of your own go in workdir")


def _check_archive(key: str, location: str) -> None:
    _check_location(key, location)
    if not location.lower().endswith(_ARCHIVE_SUFFIXES):
        raise BadKeyError(key, f"YARN unpacks only {', '.join(_ARCHIVE_SUFFIXES)}; use one of them")
