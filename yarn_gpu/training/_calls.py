"""The bookkeeping for a script that calls `train` or `fit` once or several times.

A resumed script runs from its top, so it makes all its calls again. A checkpoint therefore has the
files of the call that was running, and under `finished-calls/N` those that each earlier call ended
with. An adapter uses it like this:

    with training_call() as call:          # around `train` or `fit`
        if call is None: ...               # run the script's call untouched
        ...load call.resume_from, if any
        if call.start(step, total): ...    # on every rank; False means: train nothing
        if call.save_is_due(step, validated=..., last=...):    # after each step
            with call.checkpoint(finished=last) as folder: ...
        call.end()

Steps are the framework's own. `Call` turns them into the job's, which keep rising across calls.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from yarn_gpu.training import _run
from yarn_gpu.training._origin import is_from_another_job, nothing_to_train
from yarn_gpu.training._placement import find_placement
from yarn_gpu.training._worker_link import SOCKET_VARIABLE

# The worker sets these: a folder that lasts for the attempt; and, if a library checkpoint was
# restored, its step.
FOLDER_VARIABLE = "YARN_GPU_ADAPTER_DIR"
STEP_VARIABLE = "YARN_GPU_RESUME_STEP"
RECORD_FILE = "call.json"
_FINISHED = "finished-calls"
# This file exists once a stop has fallen on a call's last step, so that the next call must stop.
_STOP_OWED = "stop-owed"
# How many calls have begun, or None before this process's first.
_calls_begun: int | None = None


class _Record(NamedTuple):
    """What a checkpoint says of its call. The defaults describe one that has no record."""

    call: int = 0
    # Added to the framework's step, this gives the job's step.
    offset: int = 0
    # The job's step.
    step: int = 0
    # The framework's last step, as it was planned.
    total: int | None = None
    finished: bool = False


def resume_folder() -> Path | None:
    """The library checkpoint that was restored. Unlike `Run.resume_from`, it needs no attaching."""
    folder = os.environ.get("YARN_GPU_RESUME_FROM")
    is_plain = SOCKET_VARIABLE in os.environ and STEP_VARIABLE not in os.environ
    return Path(folder).absolute() if folder and not is_plain else None


def restored_calls() -> list[Path]:
    """The folder of each call in the restored checkpoint, in the order of the calls."""
    folder = resume_folder()
    if folder is None:
        return []
    return [*sorted((folder / _FINISHED).glob("*"), key=lambda path: int(path.name)), folder]


@contextlib.contextmanager
def training_call() -> Iterator[Call | None]:
    """Gives None for a call that an earlier attempt went past with no result, as by an exception
    that the script caught. That one must run untouched, and neither count steps nor save."""
    global _calls_begun
    work_dir = Path(os.environ.get(FOLDER_VARIABLE) or _work_dir_outside_a_job())
    # The count goes on in the next program of a command such as `python a.py && python b.py`.
    counter = work_dir / f"calls-{find_placement().rank}-{os.environ.get('LOCAL_RANK', 0)}"
    if _calls_begun is None:
        _calls_begun = int(counter.read_text()) if counter.exists() else 0
    call = Call(_calls_begun, work_dir)
    _calls_begun += 1
    yield None if call.superseded and not call.resume_from else call
    _write(counter, str(_calls_begun))


@functools.lru_cache(maxsize=None)
def _work_dir_outside_a_job() -> str:
    root = Path(os.environ.get("YARN_GPU_CHECKPOINT_DIR") or "checkpoints").absolute()
    root.mkdir(parents=True, exist_ok=True)
    folder = tempfile.mkdtemp(prefix=".calls-", dir=root)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


class Call:
    """One call of `train` or `fit`. It can be pickled for ranks that the framework spawns, and what
    later calls need to know of it is kept in files."""

    def __init__(self, index: int, work_dir: Path) -> None:
        self.index = index
        self._work_dir = work_dir
        self._restored = resume_folder()
        self._restored_call = _read(self._restored).call if self._restored else -1
        #: A later call had begun when the checkpoint was saved.
        self.superseded = index < self._restored_call
        #: The folder that this call saved into, or None if it starts afresh.
        self.resume_from = self._restored_files(index)
        #: The call goes on from where another job left it, as by `--from`.
        self.from_another_job = index == self._restored_call and is_from_another_job()
        self._record = _read(self.resume_from) if self.resume_from else _Record(index)
        self._stop_owed = False

    @property
    def run(self) -> _run.Run:
        return _run.attach()

    @property
    def is_stopping(self) -> bool:
        """Whether the save that is due ends the attempt."""
        return self.run._stopping

    @property
    def scratch(self) -> Path:
        """A folder for this call, not made yet, whose files can be hard-linked into a save."""
        return self._work_dir / f"scratch-{self.index}"

    def start(self, step: int, total: int | None) -> bool:
        """On every rank, once the framework has loaded `resume_from` and is at `step`.

        `total` is its last step, if known. False means that the call has ended before, and must
        leave the script with the loaded state and train nothing.
        """
        run, record = self.run, self._record
        if self.superseded:
            return False
        if self.index and not self.resume_from:
            earlier = (_read(folder).step for _, folder in self._finished_calls())
            record = record._replace(offset=max([run.step, *earlier]) - step)
        # A call that stopped early stays stopped, unless it has been given more steps since.
        extended = total is not None and record.total is not None and total > record.total
        over = (record.finished and not extended) or (total is not None and step >= total)
        if over and self.from_another_job:
            raise RuntimeError(nothing_to_train(step, total))
        self._record = record._replace(total=total)
        self._stop_owed = (self._work_dir / _STOP_OWED).exists()
        run.total_steps = None if total is None else record.offset + total
        run._report()
        return not over

    def mark_unfinished(self) -> None:
        """Call this before `start` if the call has more to train, though its total is no higher."""
        self._record = self._record._replace(finished=False)

    def log(self, step: int, metrics: dict[str, Any]) -> None:
        """A metric of the framework's that is named `step` stays a metric."""
        if not self.superseded:
            self.run._log(metrics, self._jobs_step(step))

    def save_is_due(self, step: int, *, validated: bool, last: bool) -> bool:
        """Call it after each step.

        It is always true of the `last`, which is saved as `finished`.
        """
        run = self.run
        # With its total, `step_done` would forget a stop that falls on the last step.
        total, run.total_steps = run.total_steps, None
        try:
            due = run.step_done(self._jobs_step(step))
        finally:
            run.total_steps = total
        stops = run._stopping or self._stop_owed
        # The script may be about to end, so a stop at the last step waits for the next call.
        run._stopping = stops and not last
        if stops and last:
            (self._work_dir / _STOP_OWED).touch()
        # A score can choose the best checkpoint only if the weights that earned it are saved.
        return due or stops or last or (validated and run._keeps_best)

    @contextlib.contextmanager
    def checkpoint(self, *, finished: bool) -> Iterator[Path]:
        """As `Run.checkpoint`. A call must end with a save that is `finished`."""
        with self.run.checkpoint() as folder:
            yield folder
            record = self._record._replace(step=self.run.step, finished=finished)
            _write(folder / RECORD_FILE, json.dumps(record._asdict()), drafts=self._work_dir)
            if finished:
                link_tree(folder, self._work_dir / _FINISHED / str(self.index), skip=[_FINISHED])
            for index, files in self._finished_calls():
                link_tree(files, folder / _FINISHED / str(index), skip=[_FINISHED])

    def still_working(self) -> None:
        """Call it after each evaluation batch, so that only a hung evaluation is a stall."""
        self.run._report_if_due()
        self.run._pause_until(self.run._pause_until_s)

    def end(self) -> None:
        """Tells the worker to expect no more steps, so that the time that follows is no stall."""
        self.run._report()
        self.run._worker.expect_no_steps()

    def _jobs_step(self, step: int) -> int:
        """The job's step never falls, even if a framework starts over with a smaller batch."""
        return max(self.run.step, self._record.offset + step)

    def _restored_files(self, index: int) -> Path | None:
        if self._restored is None or index == self._restored_call:
            return self._restored
        folder = self._restored / _FINISHED / str(index)
        return folder if folder.is_dir() else None

    def _finished_calls(self) -> Iterator[tuple[int, Path]]:
        for index in range(self.index):
            own = self._work_dir / _FINISHED / str(index)
            folder = own if own.is_dir() else self._restored_files(index)
            if folder:
                yield index, folder


def link_tree(source: Path, target: Path, skip: Iterable[str] = ()) -> None:
    """Copy a folder as hard links, which the worker need not upload again.

    Several ranks may do this at once, and each finds at least the files that it wrote itself.
    """
    target.mkdir(parents=True, exist_ok=True)
    for name in set(os.listdir(source)).difference(skip):
        with contextlib.suppress(FileExistsError, FileNotFoundError):
            if (source / name).is_dir():
                link_tree(source / name, target / name)
            else:
                os.link(source / name, target / name)


def _read(folder: Path) -> _Record:
    file = folder / RECORD_FILE
    return _Record(**json.loads(file.read_text())) if file.exists() else _Record()


def _write(file: Path, text: str, drafts: Path | None = None) -> None:
    """Write the file in one step, since another rank may be reading it or linking to it."""
    draft = (drafts or file.parent) / f"draft-{os.getpid()}"
    draft.write_text(text)
    draft.replace(file)
