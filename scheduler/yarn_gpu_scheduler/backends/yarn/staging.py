"""Removes what skein has uploaded for our applications, where skein itself could not.

skein's master deletes ~/.skein/APPLICATION as it ends. The folder stays if HDFS takes no changes at
that moment, or if the master is lost.
"""

import logging
import re
import threading
import time
from collections.abc import Callable, Iterable

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.storage.store import OutageError, Store, TooLargeError
from yarn_gpu_scheduler.hadoop.resource_manager import ResourceManager, YarnApplication

_log = logging.getLogger(__name__)
_EVERY_S = 10.0
# skein uploads before it submits, and a ResourceManager that is recovering knows no application.
UNKNOWN_FOR_S = 600.0
_APPLICATION_ID = re.compile(r"application_[0-9]+_[0-9]+")
# skein writes an application's description, which has its tags, last. It writes this script early.
_DESCRIPTION = ".skein.proto"
_WORKER_SCRIPT = "node0.sh"


class StagingCleaner:
    """Cleans a user's staging folders whenever one of their applications has started or ended."""

    def __init__(
        self, resource_manager: ResourceManager, tag: str, staging_of: Callable[[str], Store]
    ) -> None:
        """`staging_of` gives a user's ~/.skein."""
        self._resource_manager = resource_manager
        self._tag = tag.lower()
        self._staging_of = staging_of
        self._lock = threading.Lock()
        self._users_to_visit: set[str] = set()
        # The user of each unfinished application.
        self._running: dict[str, str] = {}
        # By user, the folders that are not ours.
        self._foreign: dict[str, set[str]] = {}
        # By application, when YARN first said that it does not know it.
        self._unknown_since_s: dict[str, float] = {}
        self._closed = threading.Event()
        # A standby lists no applications, and so it removes nothing.
        self._has_listed = False

    @property
    def running(self) -> list[str]:
        """The ids that were last noted as running."""
        return list(self._running)

    def start(self) -> None:
        threading.Thread(target=self._keep_cleaning, daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def visit(self, user: str) -> None:
        with self._lock:
            self._users_to_visit.add(user)

    def note_running(self, applications: Iterable[YarnApplication]) -> None:
        running = {application.id: application.user for application in applications}
        with self._lock:
            self._users_to_visit |= {user for _, user in running.items() ^ self._running.items()}
            self._running, self._has_listed = running, True
            for name in running:
                self._unknown_since_s.pop(name, None)

    def clean(self) -> None:
        with self._lock:
            users, self._users_to_visit = self._users_to_visit, set()
        for user in sorted(users):
            try:
                self._clean(user)
            except OutageError:
                self.visit(user)
            except (OSError, YarnGpuError) as error:
                _log.warning("Cannot clean up skein's uploads for %s: %s", user, error)

    def _keep_cleaning(self) -> None:
        while not self._closed.wait(_EVERY_S):
            if self._has_listed:
                self.clean()

    def _clean(self, user: str) -> None:
        store = self._staging_of(user)
        names = set(filter(_APPLICATION_ID.fullmatch, store.names("")))
        foreign = self._foreign[user] = self._foreign.get(user, set()) & names
        for name in sorted(names - foreign - self._running.keys()):
            since_s = self._unknown_since_s.get(name)
            if since_s is not None and time.monotonic() - since_s < UNKNOWN_FOR_S:
                self.visit(user)
                continue
            application = self._look_up(name)
            if application is None and since_s is None:
                self._unknown_since_s[name] = time.monotonic()
                self.visit(user)
                continue
            if not (self._tag in application.tags if application else self._is_ours(store, name)):
                foreign.add(name)
            elif application and not application.has_ended:
                self.visit(user)
            else:
                store.remove(name)
            self._unknown_since_s.pop(name, None)

    def _look_up(self, name: str) -> YarnApplication | None:
        try:
            return self._resource_manager.application(name)
        except YarnGpuError as error:
            raise OutageError(str(error)) from error

    def _is_ours(self, store: Store, name: str) -> bool:
        """Judge a folder by its content, since another YARN may share this HDFS."""
        try:
            if _DESCRIPTION in store.names(name):
                return self._tag.encode() in store.read(f"{name}/{_DESCRIPTION}")
            return b"yarn_gpu.worker" in store.read(f"{name}/{_WORKER_SCRIPT}")
        except (FileNotFoundError, NotADirectoryError, PermissionError, TooLargeError):
            return False
