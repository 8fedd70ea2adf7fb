"""The settings on which the schedulers of one database should agree."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from yarn_gpu.base import yamlfile
from yarn_gpu_scheduler.config.file import Config

# If schedulers differed in one of these, a failover would leave running jobs or clients behind.
_ESSENTIAL = ("backend", "job_root", "tls")
# These describe one host, and so do a principal and any key that names a file.
_OWN = ("state_dir", "state_url", "listen", "advertise", "dashboard", "monitoring")


def digests(config: Config) -> dict[str, str]:
    """Return a digest of each shared key's value. The values themselves may hold secrets."""
    values = _shared(yamlfile.to_dict(config)) | {"job_root": config.job_folders}
    return {
        key: hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
        for key, value in values.items()
        if key not in _OWN
    }


def differing(ours: Mapping[str, str], theirs: Mapping[str, str]) -> list[str]:
    """Return the keys whose values differ. A key that only a newer release has is ignored."""
    return sorted(key for key in ours.keys() & theirs.keys() if ours[key] != theirs[key])


def conflicting(ours: Mapping[str, str], theirs: Mapping[str, str]) -> list[str]:
    """Return the differences that keep one scheduler from taking over from the other."""
    return [key for key in differing(ours, theirs) if key in _ESSENTIAL]


def _shared(section: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _shared(value) if isinstance(value, dict) else value
        for key, value in section.items()
        if key != "principal" and not key.endswith("_file")
    }
