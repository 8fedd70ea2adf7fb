"""Decides when a gang saves, and follows each save until it is published. Pure.

A script that uses the training library saves at a step that all ranks agree on, through a save
barrier (the protocol's `Fence`). A plain command saves by itself, so its ranks are paused between
two saves and its files are stored as they are. That is called a capture.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from yarn_gpu.base.units import format_duration
from yarn_gpu.master.gang import events as ev
from yarn_gpu.master.gang.eta import EtaEstimator
from yarn_gpu.master.gang.pauses import PauseCoordinator
from yarn_gpu.protocol.leases import ATTACH_WAIT_S
from yarn_gpu.protocol.save_ids import SaveKey, id_of, key_of
from yarn_gpu.storage.checkpoints.manifests import summary
from yarn_gpu.storage.metrics.limits import MAX_METRICS
from yarn_gpu.v1 import worker_pb2 as wire
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint
from yarn_gpu.v1.gang_pb2 import Training
from yarn_gpu.v1.spec_pb2 import JobSpec

# The latest report of each worker.
Reports = Sequence[wire.WorkerReport]

_MAX_WARNINGS = 5
# A save that is still going after this long counts toward the default grace at once.
_SLOW_SAVE_S = 30
# A stop waits this long for the first step of a script that has attached, or else signals it.
_FIRST_STEP_S = 10.0
# A script that is this many steps past an agreed save has ignored it.
_IGNORED_AFTER_STEPS = 3
# The owner is told once a file has kept a capture waiting this long.
_BLOCKED_S = 180.0


@dataclass(eq=False)
class _OpenSave:
    began_s: float
    # The number of the last request to save that this save answers.
    request: int = 0
    measured: bool = True
    # Logs alone do not make the first checkpoint of a job that has finished.
    needs_new_state: bool = False


class SaveCoordinator:
    """Starts saves when they are due or a stop needs one, and publishes them in order."""

    def __init__(self, spec: JobSpec, every_s: float | None, members: int) -> None:
        """The first `members` workers train. The others are helpers, which only add their files."""
        policy = spec.checkpoint
        self._members = members
        self.training = Training()
        # The part of each worker's order that is about saving.
        self.order = wire.WorkerOrder()
        self.uses_library = False
        self.last_error = ""
        self.last_was_outage = False
        # The last save failed because a worker was lost.
        self.lost_worker = False
        self._needs_last_capture = spec.HasField("checkpoint")
        self.publishing: SaveKey | None = None
        self._every_s = every_s or math.inf
        self._has_pattern_or_signal = bool(policy.pattern) or policy.signal not in ("", "SIGTERM")
        self._resumed_from_library = False
        self._wanted_s: float | None = None
        self._due_s = math.inf
        self._requested = 0
        self._latest = _OpenSave(0)
        self._stop_s: float | None = None
        # From this time, ranks that have not entered the stop's save are taken to have no files.
        self._give_up_s = math.inf
        self._abandoned = self._dropped = False
        self._awaits_agreed_save = False
        self._captures = 0
        self._pauses = PauseCoordinator(self.order.pause)
        # The capture for which the ranks are paused.
        self._paused_for: SaveKey | None = None
        self._blocked_at_s = self._signal_at_s = self._hurry_at_s = math.inf
        self._has_library_saves = self._ignores_saves = self._wrote_checkpoint_dir = False
        self._ranks_ended = self._restored_only_folders = False
        self._open: dict[SaveKey, _OpenSave] = {}
        self._settled: dict[SaveKey, bool] = {}
        # Saves that failed because a worker was lost. That worker may wake up and report its part,
        # which must not reopen the save: the other workers have deleted theirs by then.
        self._without_worker: set[SaveKey] = set()
        self._failures: dict[SaveKey, ev.Published] = {}
        self._unfinished: dict[SaveKey, str] = {}
        self._eta = EtaEstimator()

    @property
    def idle(self) -> bool:
        return not self._open

    def start(self, restored: Checkpoint, now_s: float) -> None:
        self._due_s = now_s + self._every_s
        # If the library made the checkpoint, no capture of stray files may take its place.
        self._resumed_from_library = restored.HasField("step") and not self._has_pattern_or_signal
        if restored.name:
            self._restored_only_folders = not (restored.files or restored.HasField("step"))
            self.training.resumed_from = restored.name
            self.training.checkpoint.CopyFrom(summary(restored))

    def opening_notes(self) -> list[str]:
        notes = list(self.training.warnings)
        if name := self.training.resumed_from:
            notes.append(f"Resuming from checkpoint {name}.")
        if self._restored_only_folders:
            notes.append("Its files are back in the working folder, for the command to load.")
        return notes

    def stop_message(self) -> str:
        name = self.training.checkpoint.name
        if name != self.training.resumed_from:
            return f"It stopped, and its last checkpoint is {name}."
        return "It stopped with nothing new saved."

    def final_error(self) -> str:
        """Why the files of ranks that have all finished are not stored, or "" if they are."""
        if not self.idle:
            return "Its last save stalled."
        if self._dropped or (self._needs_last_capture and not self.uses_library):
            return "Its last save was cut short."
        return self.last_error

    def abandon(self) -> None:
        """Publish nothing more. A manifest that is being written is still waited for."""
        self._abandoned = True
        self._dropped |= any(key != self.publishing for key in self._open)
        self._open = {key: save for key, save in self._open.items() if key == self.publishing}

    def request(self, number: int) -> None:
        self._requested = max(self._requested, number)

    def stop(self, grace_s: float, now_s: float) -> None:
        self._stop_s = now_s
        self._give_up_s = now_s + 0.75 * grace_s
        self._signal_at_s = now_s + min(_FIRST_STEP_S, grace_s / 4)
        # The second half of the grace is left for the program's signal handler and the upload.
        self._hurry_at_s = now_s + grace_s / 2

    def postpone(self, delay_s: float) -> None:
        """Leave out time in which the store held the gang up, so that it counts toward no save."""
        self._give_up_s += delay_s
        if self._stop_s is not None:
            self._stop_s += delay_s
        for save in {self._latest, *self._open.values()}:
            save.began_s += delay_s

    def warn(self, message: str) -> None:
        self.training.warnings.append(message)
        del self.training.warnings[:-_MAX_WARNINGS]

    def grace_ran_out(self, now_s: float) -> None:
        if self.order.release and self.idle:
            return
        self.warn("The grace ran out before it had saved and exited. Raise checkpoint.grace.")
        if self.uses_library and self._stop_s is not None:
            # The job needs at least this long to save, so its default grace grows.
            self._measure(now_s - self._stop_s)
            self.abandon()
        self._stop_s = None

    def ask(self, reports: Reports, now_s: float) -> None:
        """Begin a save if one is due. This is called only while the ranks run."""
        barrier = self.order.fence
        libraries = [report.library for report in reports[: self._members]]
        stops = self._stop_s is not None
        wanted = stops or now_s >= self._due_s or self._requested > self._latest.request
        # A script may ignore the signal that came before its first step, and then save as usual.
        if self._paused_for or (self.order.signal and not self.uses_library):
            return
        if not self.uses_library:
            may_step = any(library.attached for library in libraries) and not self._ignores_saves
            if not (stops and may_step and now_s < self._signal_at_s):
                self._ask_plain(reports, now_s, wanted=wanted)
        elif self._pauses.is_wanted:
            # The script took its first step while we waited for a capture.
            self._pauses.end()
            self._due_s = now_s
        elif barrier.number and not barrier.HasField("after_step"):
            if all(library.fence == barrier.number for library in libraries):
                barrier.after_step = max(library.highest_step for library in libraries)
        elif not self.order.all_attached:
            if wanted:
                self._miss_ranks(libraries, now_s)
        elif any(library.attached and library.served != barrier.number for library in libraries):
            pass  # A rank that has yet to reach the last barrier's save would miss it.
        elif wanted and not barrier.stops:
            self._begin_save(now_s)
            self._awaits_agreed_save = True
            barrier.CopyFrom(wire.Fence(number=barrier.number + 1, stops=stops))
        elif self._due_s == math.inf and self.idle:
            # The script may ignore this save, and then nothing else would restart the clock.
            self._due_s = now_s + self._every_s

    def _ask_plain(self, reports: Reports, now_s: float, *, wanted: bool) -> None:
        """Pause a plain command. Then capture its folders, or signal it if it has to stop."""
        stops = self._stop_s is not None
        if stops and not self.order.pause.stops:
            self._pauses.begin(stops=True)
        elif not self._pauses.is_wanted:
            if not (wanted and self.idle) or self._resumed_from_library:
                return
            self._pauses.begin(stops=False)
            self._begin_save(now_s)
            self._blocked_at_s = now_s + _BLOCKED_S
        # Helpers run on through a stop, since the others may need them in order to save.
        pauses = [report.pause for report in (reports[: self._members] if stops else reports)]
        if self._pauses.are_all_paused(pauses, hurry=now_s >= self._hurry_at_s):
            self.order.signal = stops
            self._paused_for = None if stops else self._capture(now_s)
        elif now_s >= self._blocked_at_s and not stops:
            self._explain_wait(next((each.obstacle for each in pauses if each.obstacle), ""))

    def _explain_wait(self, obstacle: str) -> None:
        self._blocked_at_s = math.inf
        cause = obstacle or "its files keep changing"
        message = (
            f"No checkpoint could be made for {format_duration(_BLOCKED_S)}, since {cause}. "
            "If the job does not need that to resume, list it under `scratch`."
        )
        self.warn(message)
        self.training.save_answered, self.training.save_error = self._requested, message

    def _miss_ranks(self, libraries: Sequence[wire.LibraryReport], now_s: float) -> None:
        if self._wanted_s is None:
            self._wanted_s = now_s
        elif now_s >= self._wanted_s + ATTACH_WAIT_S:
            self._wanted_s = math.inf
            attached = sum(library.attached for library in libraries)
            everyone = max(library.world_size for library in libraries)
            self.warn(f"It cannot save: {attached} of {everyone} ranks have called attach().")

    def capture_at_exit(self, now_s: float, *, completed: bool) -> None:
        self._ranks_ended = True
        # A script may count its steps with the library, and yet keep its own state.
        keeps_own = self._wrote_checkpoint_dir and not (
            self._has_library_saves or self._resumed_from_library
        )
        is_plain = keeps_own or not self.uses_library
        if is_plain and not self._abandoned and (completed or not self._resumed_from_library):
            self._needs_last_capture = False
            has_one = bool(self.training.checkpoint.name)
            self._open[self._capture(now_s)].needs_new_state = completed and not has_one

    def _capture(self, now_s: float) -> SaveKey:
        self._begin_save(now_s)
        self._captures += 1
        # Only a capture for a stop includes the time that the program needs to save.
        measured = self._stop_s is not None
        key = SaveKey(True, 0, self._captures)
        self._open[key] = _OpenSave(self._latest.began_s, self._requested, measured)
        return key

    def _begin_save(self, now_s: float) -> None:
        self._latest = _OpenSave(now_s if self._stop_s is None else self._stop_s, self._requested)
        self._due_s = math.inf

    def follow(self, reports: Reports, lost: Sequence[bool], now_s: float) -> ev.Publish | None:
        """Take in the workers' reports. Saves are published in order, one at a time."""
        by_worker = [{key_of(part.id): part for part in report.saves} for report in reports]
        mentioned = set[SaveKey]().union(*by_worker)
        new = mentioned - self._open.keys() - self._settled.keys()
        self._dropped |= self._abandoned and bool(new)
        if any(not key.capture for key in new):
            self._has_library_saves = self.uses_library = True
        if key := self._paused_for:
            phases = (own.get(key, wire.SavePart()).phase for own in by_worker)
            if all(phase > wire.SAVE_PHASE_WRITING for phase in phases):
                self._paused_for = None
                self._pauses.end()
        for key in () if self._abandoned else sorted(new):
            barrier = self.order.fence
            agreed = (
                self._awaits_agreed_save
                and barrier.HasField("after_step")
                and key.step > barrier.after_step
            )
            self._open[key] = self._latest if agreed else _OpenSave(now_s - self._eta.step_s)
            self._awaits_agreed_save &= not agreed
        needed = mentioned | self._without_worker
        self._settled = {key: good for key, good in self._settled.items() if key in needed}
        publish = None
        for key in sorted(self._open):
            parts = [own.get(key, wire.SavePart()) for own in by_worker]
            if any(part.stops for part in parts):
                alone = sum(part.entered for part in parts) == 1
                self.order.lone_saver = alone and now_s >= self._give_up_s
                self.order.release |= all(s.phase > wire.SAVE_PHASE_WRITING for s in parts)
            slow_s = (now_s - self._open[key].began_s) // _SLOW_SAVE_S * _SLOW_SAVE_S
            if slow_s > self.training.save_time.seconds:
                self._measure(slow_s)
            if self.publishing is None and key == min(self._open):
                publish = self._publish(key, parts, lost)
        self._write_order()
        return publish

    def _publish(
        self, key: SaveKey, parts: list[wire.SavePart], lost: Sequence[bool]
    ) -> ev.Publish | None:
        waiting = [index for index, s in enumerate(parts) if s.phase != wire.SAVE_PHASE_DONE]
        if not all(lost[index] for index in waiting):
            return None
        self.lost_worker = bool(waiting)
        if waiting:
            self._without_worker.add(key)
        errors = [f"worker {index} was lost" for index in waiting]
        errors += [f"on worker {index}, {s.error}" for index, s in enumerate(parts) if s.error]
        if errors:
            self._failures[key] = ev.Published(None, errors[0], any(s.outage for s in parts))
        self.publishing = key
        is_wanted = not errors and (not key.capture or self._is_checkpoint(key, parts))
        return ev.Publish(id_of(key), tuple(parts) if is_wanted else ())

    def _is_checkpoint(self, key: SaveKey, parts: list[wire.SavePart]) -> bool:
        """Whether a capture has a state that is fit to resume from, and new."""
        if self._has_library_saves:
            # The capture began before the script's first step, and a library save has overtaken it.
            return False
        if unfinished := next((part.unfinished for part in parts if part.unfinished), ""):
            self._unfinished[key] = unfinished
            return False
        # What a job puts in its checkpoint folder is meant to come back, whatever its name.
        if self._open[key].needs_new_state and not self._wrote_checkpoint_dir:
            return any(part.state_changed for part in parts)
        return any(part.changed for part in parts)

    def published(self, result: ev.Published, now_s: float) -> None:
        key, self.publishing = self.publishing, None
        if key is None:
            return
        save, result = self._open.pop(key), self._failures.pop(key, result)
        checkpoint, error = result.checkpoint, result.error
        self._settled[key] = checkpoint is not None
        if unfinished := self._unfinished.pop(key, ""):
            if not (self._ranks_ended and key.repeat == self._captures):
                self._due_s = now_s
                return
            self.warn(f"Its last files are no checkpoint, since {unfinished}.")
        if checkpoint:
            self.training.checkpoint.CopyFrom(summary(checkpoint))
            self.order.left_out[:] = checkpoint.left_out
            if save.measured:
                self._measure(now_s - save.began_s)
        elif not (error or key.capture):
            error = "no rank wrote a file into the folder"
        what = "Storing its checkpoint" if key.capture else f"The save at step {key.step}"
        if not (key.capture and self._has_library_saves):
            self.last_error = f"{what} failed: {error}." if error else ""
            self.last_was_outage = result.outage
            if error:
                self.warn(self.last_error)
        if save.request > self.training.save_answered:
            self.training.save_answered, self.training.save_error = save.request, self.last_error
        self._due_s = now_s + self._every_s

    def _measure(self, seconds: float) -> None:
        self.training.save_time.FromMilliseconds(max(1, round(seconds * 1000)))

    def follow_progress(self, reports: Reports, now_s: float) -> None:
        self._add_up_files(reports)
        for report in reversed(reports[self._members :]):
            # A helper's metrics are shown, but its steps are not those of the training.
            if metrics := report.library.progress.metrics:
                self.training.progress.metrics.update(metrics)
        libraries = [report.library for report in reports[: self._members]]
        attached = [library.progress for library in libraries if library.attached]
        # A worker's patterns give it progress without the library.
        known = [each.progress for each in libraries if each.attached or each.HasField("progress")]
        progress = self.training.progress
        for own in reversed(known):
            progress.MergeFrom(own)
        for name in sorted(progress.metrics)[MAX_METRICS:]:
            del progress.metrics[name]
        if not known:
            return
        step = min(own.step for own in attached) if attached else max(own.step for own in known)
        progress.step = step or self.training.checkpoint.step
        self._eta.follow(step, now_s)
        self._eta.estimate(progress)
        if not attached:
            return
        barrier = self.order.fence
        if barrier.HasField("after_step") and step >= barrier.after_step + _IGNORED_AFTER_STEPS:
            self._ignores_saves |= self._wrote_checkpoint_dir
        # A script may attach only to log, and is then stopped and saved like any other command.
        has_steps = any(library.steps for library in libraries)
        is_driven = (has_steps or self._resumed_from_library) and not self._ignores_saves
        self.uses_library = self._has_library_saves or (is_driven and not self.order.signal)
        everyone = max(library.world_size for library in libraries)
        self.order.all_attached = sum(library.attached for library in libraries) >= everyone

    def _add_up_files(self, reports: Reports) -> None:
        self._wrote_checkpoint_dir = any(report.wrote_checkpoint_dir for report in reports)
        if any(report.kept_files.count for report in reports):
            total = self.training.kept_files
            total.count = sum(report.kept_files.count for report in reports)
            total.size_bytes = sum(report.kept_files.size_bytes for report in reports)
            total.unstored_bytes = sum(report.kept_files.unstored_bytes for report in reports)
        else:
            self.training.ClearField("kept_files")

    def _write_order(self) -> None:
        order = self.order
        del order.open_saves[:], order.published_saves[:], order.failed_saves[:]
        order.open_saves.extend(map(id_of, sorted(self._open)))
        for key, good in sorted(self._settled.items()):
            (order.published_saves if good else order.failed_saves).append(id_of(key))
