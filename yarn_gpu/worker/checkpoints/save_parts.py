"""This worker's part of each save, from its ranks' first file until the master publishes it."""

import asyncio
import logging
import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

from yarn_gpu.base.threads import in_thread
from yarn_gpu.protocol.leases import ATTACH_WAIT_S
from yarn_gpu.protocol.save_ids import SaveKey, id_of, key_of
from yarn_gpu.storage.store import is_unreachable
from yarn_gpu.training._overwrites import VERSIONS_SUFFIX
from yarn_gpu.v1 import worker_pb2 as wire
from yarn_gpu.worker.checkpoints.captures import Captures
from yarn_gpu.worker.checkpoints.job_files import JobFiles, explained
from yarn_gpu.worker.files.folder_sync import PendingListing
from yarn_gpu.worker.setup.preparation import WorkerContext

_log = logging.getLogger(__name__)
# With this many saves unpublished a rank waits, or a slow store would fill the node's disk.
_MAX_OPEN = 2
# A rank that has saved waits for its worker's other ranks, and then for a scan of the kept folders.
# Otherwise the files of its next step would be restored with this one. These are the longest waits
# for a rank that takes part in saves, for one that has yet to show whether it does, and for a scan.
_SAVER_WAIT_S, _NEWCOMER_WAIT_S, _SCAN_WAIT_S = 30.0, 1.0, 2.0
_POLL_S = 0.005


@dataclass
class _Save:
    folder: Path
    part: wire.SavePart
    opened_s: float
    # The ranks that have entered, by their order of attaching, each with its number in the job.
    entered: dict[int, int] = field(default_factory=dict)
    left: set[int] = field(default_factory=set)
    metrics: dict[int, dict[str, float]] = field(default_factory=dict)
    # The kept folders as they were when the ranks left.
    pending: Future[PendingListing | None] | None = None
    uploading: bool = False


class SaveParts:
    """Follows the ranks into and out of each save, and uploads its files once all have left."""

    def __init__(self, context: WorkerContext, files: JobFiles, captures: Captures) -> None:
        self.on_open: Callable[[], None] = lambda: None
        self.released = asyncio.Event()
        self._files = files
        self._start_thread = context.system.start_thread
        self._now_s = context.system.monotonic_s
        self._captures = captures
        self._report = context.report
        self._changed = context.changed
        self._saves: dict[SaveKey, _Save] = {}
        # A script may enter `checkpoint()` on rank 0 alone. Its other ranks then go on to the next
        # step, where at a stop they wait for rank 0 for ever. So note who enters, and who passes.
        self._non_savers: set[int] = set()
        self._savers: set[int] = set()
        self._lone_saver = self._stopping = False
        # A helper's ranks never save, so its part has only its kept folders and waits for nobody.
        self._everyone_attached = context.slot.helper
        self._is_helper = context.slot.helper
        self._ranks_ended: bool | None = None
        self._settled = asyncio.Event()
        self._steps: Mapping[int, int] = {}
        self._last_saved_step: int | None = None
        self._uploads: set[asyncio.Task[None]] = set()

    @property
    def writing(self) -> bool:
        return not all(save.uploading for save in self._saves.values())

    @property
    def is_at_last_save(self) -> bool:
        """No rank has finished a step since the last save."""
        last = self._last_saved_step
        return last is not None and max(self._steps.values(), default=0) <= last

    def apply_order(self, order: wire.WorkerOrder) -> None:
        for key in map(key_of, order.open_saves):
            self._open(key)
        for key in map(key_of, (*order.published_saves, *order.failed_saves)):
            if save := self._saves.pop(key, None):
                settle = self._captures.settled if key.capture else self._files.save_settled
                settle(save.part.id, order)
                self._settled.set()
                self._update_report()
        self._lone_saver, self._stopping = order.lone_saver, order.fence.stops
        self._everyone_attached = order.all_attached or self._is_helper
        if order.release:
            self.released.set()

    def ranks_ended(self, *, well: bool) -> None:
        if self._ranks_ended is None:
            self._ranks_ended = well
            self.on_open()

    async def begin(self, key: SaveKey, rank: int, number: int) -> Path:
        while key not in self._saves and len(self._saves) >= _MAX_OPEN:
            self._settled.clear()
            await self._settled.wait()
        save = self._open(key)
        if save.uploading:
            save.part.error = f"rank {number} entered checkpoint() after it was given up"
            self._update_report()
            return _new_folder(f"late-{key.step}-{key.repeat}")
        save.entered[rank] = number
        self._savers.add(rank)
        save.part.entered = len(save.entered)
        self._update_report()
        return save.folder

    async def end(
        self,
        key: SaveKey,
        rank: int,
        metrics: dict[str, float],
        *,
        stops: bool,
        batch_orders: str = "",
    ) -> None:
        if (save := self._saves.get(key)) and rank in save.entered:
            save.left.add(rank)
            save.metrics[save.entered[rank]] = metrics
            save.part.stops |= stops
            if save.entered[rank] == min(save.entered.values()):
                save.part.batch_orders = batch_orders
            self._last_saved_step = key.step
            self._update_report()
            self.on_open()
            await self._note_folders(key, save)
        if stops:
            await self.released.wait()

    async def _note_folders(self, key: SaveKey, save: _Save) -> None:
        began_s = self._now_s()
        while not save.pending and self._now_s() < began_s + self._wait_for_others_s(key, save):
            await asyncio.sleep(_POLL_S)
        # A rank that is still saving has them noted when it leaves.
        if save.pending or save.entered.keys() <= save.left:
            scanning = asyncio.wrap_future(self._pending_listing(save))
            await asyncio.wait([scanning], timeout=_SCAN_WAIT_S)

    def _wait_for_others_s(self, key: SaveKey, save: _Save) -> float:
        others = self._steps.keys() - save.left - self._non_savers
        is_coming = any(rank in self._savers or self._steps[rank] < key.step for rank in others)
        if is_coming or not self._everyone_attached:
            return _SAVER_WAIT_S
        return _NEWCOMER_WAIT_S if others else 0

    def _pending_listing(self, save: _Save) -> Future[PendingListing | None]:
        save.pending = save.pending or self._start_thread(self._files.begin_save)
        return save.pending

    def abort(self, key: SaveKey, rank: int, cause: str) -> None:
        if save := self._saves.get(key):
            save.left.add(rank)
            save.part.error = save.part.error or cause
            self.on_open()

    def check(self, steps: Mapping[int, int]) -> None:
        """Start the upload of each save that no rank will add to. `steps` has every rank's."""
        self._steps = steps
        for key, save in self._saves.items():
            if save.uploading:
                continue
            awaited = [rank for rank, step in steps.items() if self._awaits(key, save, rank, step)]
            # A rank that has not attached yet may still have files to add.
            if not key.capture and (awaited or not self._everyone_attached):
                if self._ranks_ended is not None:
                    if not self._ranks_ended or save.entered.keys() - save.left:
                        save.part.error = save.part.error or "a rank ended before it had saved"
                elif self._everyone_attached or self._now_s() < save.opened_s + ATTACH_WAIT_S:
                    continue
                else:
                    save.part.error = "not every rank of the job has called attach()"
            if not key.capture:
                self._non_savers |= {r for r in steps if steps[r] > key.step} - self._savers
                self._enter_upload(save)
            save.uploading = True
            task = asyncio.create_task(self._upload(key, save))
            self._uploads.add(task)
            task.add_done_callback(self._uploads.discard)

    def _awaits(self, key: SaveKey, save: _Save, rank: int, step: int) -> bool:
        if rank in save.entered:
            return rank not in save.left
        if step == key.step and rank not in self._savers:
            return not (self._lone_saver or (self._stopping and rank in self._non_savers))
        return step <= key.step

    def _open(self, key: SaveKey) -> _Save:
        if key not in self._saves:
            name = f"{'capture' if key.capture else 'step'}-{key.step}-{key.repeat}"
            part = wire.SavePart(id=id_of(key), phase=wire.SAVE_PHASE_WRITING)
            self._saves[key] = _Save(_new_folder(name), part, self._now_s())
            self.on_open()
        return self._saves[key]

    def _enter_upload(self, save: _Save) -> None:
        save.part.phase = wire.SAVE_PHASE_UPLOADING
        self._update_report()

    async def _upload(self, key: SaveKey, save: _Save) -> None:
        part = wire.SavePart(id=save.part.id)
        try:
            if key.capture:
                await self._captures.capture(part, lambda: self._enter_upload(save))
            elif not save.part.error:
                beside = self._pending_listing(save)
                await in_thread(self._files.upload_save, save.folder, part, beside)
        except Exception as error:
            if not isinstance(error, OSError):
                _log.exception("A save failed")
            part = wire.SavePart(error=explained(error), outage=is_unreachable(error))
        for number in sorted(save.metrics, reverse=True):
            part.metrics.update(save.metrics[number])
        save.part.MergeFrom(part)
        save.part.phase = wire.SAVE_PHASE_DONE
        self._update_report()
        await in_thread(shutil.rmtree, save.folder, ignore_errors=True)
        await in_thread(shutil.rmtree, f"{save.folder}{VERSIONS_SUFFIX}", ignore_errors=True)
        await in_thread(self._files.local_copies.tidy)

    def _update_report(self) -> None:
        del self._report.saves[:]
        self._report.saves.extend(save.part for save in self._saves.values())
        self._changed()


def _new_folder(name: str) -> Path:
    folder = Path("saves", name).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder
