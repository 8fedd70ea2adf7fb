"""The sections of the scheduler's configuration that are about operating it."""

from typing import Literal

import msgspec

from yarn_gpu.base.yamlfile import BadKeyError, Seconds
from yarn_gpu.errors import BadInputError
from yarn_gpu.protocol.rpc.endpoint import split_address

# This is long enough for a job's last processes to be gone. It also catches `90m` meant as months.
_MIN_KEPT_S = 24 * 3600


class Monitoring(msgspec.Struct, frozen=True, kw_only=True):
    listen: str | None = None
    log_format: Literal["text", "json"] = "text"

    def __post_init__(self) -> None:
        if self.listen is not None:
            try:
                split_address(self.listen)
            except BadInputError:
                raise BadKeyError("listen", "must be HOST:PORT. Try 127.0.0.1:7391.") from None


class Retention(msgspec.Struct, frozen=True, kw_only=True):
    jobs_s: Seconds | None = None
    environments_s: Seconds | None = None
    dry_run: bool = False

    def __post_init__(self) -> None:
        for key, kept_s in (("jobs", self.jobs_s), ("environments", self.environments_s)):
            if kept_s is not None and kept_s < _MIN_KEPT_S:
                raise BadKeyError(key, "must be at least 1d. Leave it out to keep them for ever.")
