"""The `job://` sources of `runtime.files`, which name files that another job has stored."""

import re
from typing import NamedTuple

SCHEME = "job://"
FORMS = "job://JOB/outputs or job://JOB/checkpoints/NAME"
# A job's name may have slashes.
_SOURCE = re.compile(r"job://(.+?)/(?:outputs|checkpoints/([^/]+))((?:/[^/]+)*)/?", re.DOTALL)


class JobSource(NamedTuple):
    """A job's outputs or one of its checkpoints, or a file or a folder in either."""

    # Any name for a job, or SWEEP/best. A submit replaces a name by an id.
    job: str
    # This is empty for the outputs.
    checkpoint: str
    path: str

    @property
    def url(self) -> str:
        kind = f"checkpoints/{self.checkpoint}" if self.checkpoint else "outputs"
        return f"{SCHEME}{self.job}/{kind}/{self.path}".removesuffix("/")


def parse(url: str) -> JobSource | None:
    match = _SOURCE.fullmatch(url)
    return JobSource(match[1], match[2] or "", match[3].removeprefix("/")) if match else None
