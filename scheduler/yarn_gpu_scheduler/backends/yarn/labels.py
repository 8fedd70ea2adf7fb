"""Which allocation an application serves, once that is no longer the one in its tag.

YARN lets no tag change. The journal knows the answer, but a restore can take that back. So each new
label is also noted as an empty subfolder of the application's folder under ~/.skein, which is
removed when the application ends.
"""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.storage.store import Store
from yarn_gpu_scheduler.hadoop.resource_manager import YarnApplication

_FOLDER = "labels"


@dataclass
class _Application:
    user: str
    # None until the notes of an earlier scheduler have been read.
    label: str | None = None
    notes: int = 0
    is_listed: bool = False


class Labels:
    """Writes, reads and remembers the applications' labels. Any thread may call it."""

    def __init__(self, staging_of: Callable[[str, str], Store]) -> None:
        """`staging_of` gives a path under a user's ~/.skein."""
        self._staging_of = staging_of
        self._lock = threading.Lock()
        self._applications: dict[str, _Application] = {}

    def launched(self, application_id: str, user: str) -> None:
        with self._lock:
            self._applications.setdefault(application_id, _Application(user)).label = ""

    def note_running(self, running: Iterable[YarnApplication]) -> None:
        with self._lock:
            known = self._applications
            # The list may be older than a launch.
            self._applications = {name: each for name, each in known.items() if not each.is_listed}
            for each in running:
                self._applications[each.id] = known.get(each.id) or _Application(each.user)
                self._applications[each.id].is_listed = True

    def known(self, application_id: str) -> str:
        """Return the label, as far as this process knows it, or "". It does not block."""
        application = self._applications.get(application_id)
        return (application and application.label) or ""

    def write(self, application_id: str, label: str) -> None:
        application = self._applications.get(application_id)
        if application is None or application.label is None:
            raise YarnGpuError(f"{application_id} has been missing from YARN's list.")
        application.notes += 1
        path = f"{application_id}/{_FOLDER}/{application.notes:06}.{label}"
        self._staging_of(application.user, path).make_folder(0o700)
        application.label = label

    def read(self, application_id: str) -> str:
        application = self._applications.get(application_id)
        if application and application.label is None:
            try:
                notes = self._staging_of(application.user, application_id).names(_FOLDER)
            except (PermissionError, YarnGpuError):
                # The scheduler may no longer act for that user, which must not hold up the others.
                notes = []
            application.label = notes[-1].partition(".")[2] if notes else ""
        return self.known(application_id)
