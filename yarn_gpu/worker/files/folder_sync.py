"""Stores one worker's kept folders in the job folder, again and again. Calls block.

Several listings may be stored at once, each from a thread of its own, so that a checkpoint never
waits for a large upload that it does not need.
"""

import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import quote

from msgspec.structs import replace

from yarn_gpu.storage.entries import Entry, Kind, top_of
from yarn_gpu.storage.listings import Header, ListingName, Listings, content_folder, latest, resolve
from yarn_gpu.storage.uploads import SMALL_BYTES, Source, Uploaded, Uploader, batches
from yarn_gpu.v1.checkpoint_pb2 import ListingId
from yarn_gpu.worker.files import names
from yarn_gpu.worker.files.copies import Copies
from yarn_gpu.worker.files.folders import Folders, Found, State

# While files upload, a listing is written again and again. Each version is an edition.
_EDITION_EVERY_S = 1.0
# Someone may still be downloading content that a running job has just replaced.
_GARBAGE_AGE_S = 120.0
# Linux stamps files with a coarse clock. After this long, another write gets another time.
_CLOCK_TICK_S = 0.02


@dataclass
class PendingListing:
    """The state of the folders at one time, while its files and its listing are being stored."""

    id: ListingId
    state: State
    copies: Copies
    # Set once a listing has its small files, or the upload has failed.
    has_listing: threading.Event
    # The store's error, if that came before such a listing.
    error: OSError | None = None


class Stored(NamedTuple):
    """A listing that has been written."""

    id: ListingId
    entries: list[Entry]
    # Of local files. The listing has such a file as it was stored before, if it was.
    errors: dict[str, OSError]
    warnings: Sequence[str] = ()


class FolderSync:
    """Uploads the files that have changed, writes listings, and removes content that none needs."""

    def __init__(
        self,
        listings: Listings,
        uploader: Uploader,
        folders: Folders,
        owner: ListingId,
        restored: Mapping[str, tuple[Found, Entry]],
    ) -> None:
        """`owner` has the attempt and the worker."""
        self._store = listings.store
        self._listings = listings
        self._uploader = uploader
        self._folders = folders
        self._system = uploader.system
        self._attempt = owner.attempt
        self._worker = owner.worker
        self._lock = self._system.condition()
        # By path, the last version that is in the store, and the one that is being uploaded.
        self._stored = dict(restored)
        self._uploading: dict[str, tuple[Found, Future[Uploaded]]] = {}
        # By path, the number of the listing that stored it.
        self._stored_at: dict[str, int] = {}
        # Stored files that an upload in progress may turn out to equal, as after a rename.
        self._reusable: dict[Future[Uploaded], list[Entry]] = {}
        self._numbers, self._editions, self._names = (itertools.count(1) for _ in range(3))
        self._pending_count = 0
        # Our listings with the content of each, and the newest in full.
        self._written: dict[ListingName, set[str]] = {}
        self._newest: tuple[ListingName, Header, list[Entry]] | None = None
        self._in_checkpoints: list[ListingId] = []
        # Content that we uploaded, and since when no listing has needed it.
        self._content: dict[str, float | None] = {}

    def unstored(self, state: State) -> list[str]:
        with self._lock:
            return [path for path, found in state.items() if self._lacks(path, found)]

    def _lacks(self, path: str, found: Found) -> bool:
        return found.is_file and self._stored.get(path, (None,))[0] != found

    def begin(self, state: State, copies: Copies | None = None) -> PendingListing:
        """Give the state its number in the order of listings. Follow with `store` or `end`."""
        with self._lock:
            self._pending_count += 1
            number = next(self._numbers)
        listing = ListingId(attempt=self._attempt, worker=self._worker, number=number)
        copies = copies or Copies(state, self._folders.file)
        return PendingListing(listing, state, copies, self._system.event())

    def end(self, pending: PendingListing) -> None:
        pending.has_listing.set()
        with self._lock:
            self._pending_count -= 1
            self._lock.notify_all()

    def store(
        self,
        pending: PendingListing,
        header: Header,
        skip: Sequence[str] = (),
        *,
        for_checkpoint: bool = False,
    ) -> Stored:
        """Upload what is new, except `skip`, and write the listing. Raises an error of the store.

        A listing that is `for_checkpoint` is the master's to prune.
        """
        try:
            if for_checkpoint:
                self._in_checkpoints.append(pending.id)
            return self._store_pending(pending, header, set(skip))
        except OSError as error:
            if not pending.has_listing.is_set():
                pending.error = error
            raise
        finally:
            self.end(pending)

    def _store_pending(self, pending: PendingListing, header: Header, skip: set[str]) -> Stored:
        with self._lock:
            entries, uploads = self._plan(pending, skip)
        errors: dict[str, OSError] = {}
        count, due_s = 0, self._system.monotonic_s() + _EDITION_EVERY_S
        while uploads:
            for upload in self._system.wait(uploads, FIRST_COMPLETED, _EDITION_EVERY_S):
                results = upload.result()
                for path, uploaded_as in uploads.pop(upload):
                    if isinstance(result := results[uploaded_as], OSError):
                        errors[path] = result
                    else:
                        entries[path] = self._note_stored(path, pending, result)
                self._reusable.pop(upload, None)
            left = [path for paths in uploads.values() for path, _ in paths]
            has_copies_left = any(path in pending.copies.made for path in left)
            is_awaited = not (pending.has_listing.is_set() or has_copies_left)
            now_s = self._system.monotonic_s()
            is_due = now_s >= due_s or (is_awaited and count == 0 and bool(pending.copies.made))
            if uploads and is_due:
                edition = replace(header, files_left=len(left) + len(errors) + len(skip))
                self._write(pending, edition, entries)
                # Editions become ever rarer, so that a long upload costs few of them.
                count += 1
                due_s = self._system.monotonic_s() + _EDITION_EVERY_S * 2**count
                if is_awaited:
                    pending.has_listing.set()
        listed = self._write(pending, replace(header, files_left=len(errors) + len(skip)), entries)
        return Stored(pending.id, listed, errors, header.warnings)

    def _plan(
        self, pending: PendingListing, skip: set[str]
    ) -> tuple[dict[str, Entry], dict[Future[Uploaded], list[tuple[str, str]]]]:
        """The entries so far, and for each upload the paths that wait for it with their sources."""
        entries: dict[str, Entry] = {}
        uploads: dict[Future[Uploaded], list[tuple[str, str]]] = {}
        groups: dict[tuple[str, bool], list[Source]] = {}
        # Hard links, and links that were followed, are one file.
        first_paths: dict[tuple[int, int, int], str] = {}
        same_files: dict[str, list[str]] = {}
        self._uploading = {p: each for p, each in self._uploading.items() if not each[1].done()}
        for path, found in pending.state.items():
            known = self._stored.get(path)
            if known and (known[0] == found or (found.is_file and known[1].kind == Kind.FILE)):
                entries[path] = known[1]
            elif not found.is_file:
                entries[path] = found.entry(path, self._folders.origin(path, found))
            if not self._lacks(path, found) or path in skip:
                continue
            running = self._uploading.get(path)
            if running and running[0] == found and path not in pending.copies.made:
                uploads.setdefault(running[1], []).append((path, path))
                continue
            identity = (found.inode, found.size_bytes, found.modified_ns)
            if found.size_bytes >= SMALL_BYTES and first_paths.setdefault(identity, path) != path:
                same_files.setdefault(first_paths[identity], []).append(path)
                continue
            # Files that the job rewrites get packs of their own, which are soon garbage as a whole.
            groups.setdefault((top_of(path), bool(known)), []).append(pending.copies.source(path))
        large = [e for _, e in self._stored.values() if e.size_bytes >= SMALL_BYTES]
        self._stored = {path: each for path, each in self._stored.items() if path in pending.state}
        self._stored_at = {path: at for path, at in self._stored_at.items() if path in self._stored}
        planned = (
            batch
            for sources in groups.values()
            for batch in batches(sorted(sources, key=lambda source: source.entry.path))
        )
        # The smallest go first, so that a stop which cuts the uploads short loses the fewest files.
        for batch in sorted(planned, key=lambda batch: max(s.entry.size_bytes for s in batch)):
            upload = self._uploader.submit(functools.partial(self._upload, batch, large), batch)
            uploads[upload] = []
            size_bytes = batch[0].entry.size_bytes
            self._reusable[upload] = [entry for entry in large if entry.size_bytes == size_bytes]
            for path in (source.entry.path for source in batch):
                self._uploading[path] = (pending.state[path], upload)
                uploads[upload] += [(each, path) for each in (path, *same_files.get(path, ()))]
        return entries, uploads

    def _upload(self, batch: list[Source], large: list[Entry]) -> Uploaded:
        first = batch[0].entry
        newest_s = max(source.entry.modified_ns for source in batch) / 1e9
        if newest_s > self._system.wall_s() - _CLOCK_TICK_S:
            self._system.sleep(_CLOCK_TICK_S)
        # The file may only have been renamed, touched or saved again unchanged.
        try:
            if same := self._uploader.find_same(batch[0], large):
                return {first.path: same}
        except OSError as error:
            return {first.path: error}
        label = "pack" if len(batch) > 1 else quote(os.fsencode(names.name_of(first.path)))[:80]
        name = f"{content_folder(self._attempt, self._worker)}/{next(self._names)}-{label}"
        with self._lock:
            self._content[name] = None
        return self._uploader.upload(self._store, "", name, batch)

    def _note_stored(self, path: str, pending: PendingListing, content: Entry) -> Entry:
        """Two listings may each upload a file, and finish in either order.

        The master prunes content that the newer listings lack, so no listing may go back to it.
        """
        found = pending.state[path]
        with self._lock:
            if not self._lacks(path, found):
                return self._stored[path][1]
            origin = self._folders.origin(path, found)
            before = self._stored.get(path, (None, Entry("")))[1]
            # A new link to a file changes its status, but is no write.
            if (before.sha256, before.modified_ns) == (content.sha256, found.modified_ns):
                origin = before.origin
            entry = replace(
                found.entry(path, origin),
                sha256=content.sha256,
                stored_path=content.stored_path,
                offset=content.offset,
            )
            if pending.id.number >= self._stored_at.get(path, 0):
                self._stored[path], self._stored_at[path] = (found, entry), pending.id.number
            return entry

    def _write(
        self, pending: PendingListing, header: Header, by_path: dict[str, Entry]
    ) -> list[Entry]:
        entries = [by_path[path] for path in sorted(by_path)]
        with self._lock:
            is_same = not (entries or header.warnings or header.files_left)
            if self._newest:
                _, newest_header, newest_entries = self._newest
                is_same = replace(newest_header, stored={}) == header and newest_entries == entries
            # An earlier listing that is still pending could otherwise be taken for this one.
            if is_same and self._pending_count == 1:
                return entries
        self._write_as(pending.id.number, header, entries)
        return entries

    def _write_as(self, number: int, header: Header, entries: list[Entry]) -> None:
        name = ListingName(self._attempt, self._worker, number, next(self._editions))
        reusable = [entry for each in list(self._reusable.values()) for entry in each]
        self._listings.write(name, header, entries, reusable)
        with self._lock:
            self._written[name] = set().union(*header.stored.values())
            if self._newest is None or name > self._newest[0]:
                self._newest = (name, header, entries)

    def repeat_as(self, listing: ListingId) -> None:
        """Write the newest listing again under the number of an earlier one."""
        with self._lock:
            # Otherwise that listing's own upload could write a later edition.
            self._lock.wait_for(lambda: not self._pending_count)
        if self._newest and self._newest[0].number > listing.number:
            self._write_as(listing.number, *self._newest[1:])

    def _leave_to_master(self) -> None:
        """Forget the listings of earlier checkpoints and their content, which the master prunes."""
        ids = sorted(self._in_checkpoints, key=lambda each: each.number)
        stored = [resolve(each, self._written) for each in ids]
        # The last one may get another edition, and a later checkpoint may still take the newest.
        ours = {*stored[-1:], *latest(self._written)}
        for name in set(stored) - ours:
            for path in self._written.pop(name) if name else ():
                self._content.pop(path, None)
        self._in_checkpoints = [id_ for id_, name in zip(ids, stored, strict=True) if name in ours]

    def collect_garbage(self, *, at_end: bool = False) -> None:
        """Remove our listings that were replaced, and then the content that only they needed."""
        now_s = self._system.monotonic_s()
        with self._lock:
            if not self._lock.wait_for(lambda: not self._pending_count, None if at_end else 0):
                return
            self._leave_to_master()
            needed = {resolve(each, self._written) for each in self._in_checkpoints}
            needed.update(latest(self._written))
            replaced = [name for name in self._written if name not in needed]
            content = {entry.stored_path for _, entry in self._stored.values()}
            content.update(*(self._written[name] for name in needed if name))
            for path, since_s in self._content.items():
                self._content[path] = None if path in content else since_s or now_s
            age_s = 0 if at_end else _GARBAGE_AGE_S
            garbage = [p for p, at_s in self._content.items() if at_s and now_s - at_s >= age_s]
        # What cannot be removed now is tried again, and in the end goes with the job folder.
        with contextlib.suppress(OSError):
            for name in replaced:
                self._store.remove(name.path)
                with self._lock:
                    self._written.pop(name, None)
            for path in garbage:
                self._store.remove(path)
                with self._lock:
                    self._content.pop(path, None)
