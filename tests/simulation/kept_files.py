"""Promises 8 and 9: what is stored and what comes back, compared with what the scripts wrote."""

import stat
from collections import defaultdict

from simulation.scripts import owner_of, state_of
from simulation.storage import MemoryStore
from yarn_gpu.storage.checkpoints.files import entries_of
from yarn_gpu.storage.documents import from_fields
from yarn_gpu.storage.downloads import Reader
from yarn_gpu.storage.entries import DamagedError, Kind
from yarn_gpu.storage.output_files import OutputFiles
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint


class KeptFiles:
    def __init__(self, world):
        self._world = world
        # By job and rank: each state of its files between two saves, and the steps that had it.
        self._existed = defaultdict(lambda: defaultdict(set))

    def note_state(self, rank, *, is_saved=True):
        step = (rank.step or rank.first_step) if is_saved else None
        states = self._existed[rank.gang.job_id, rank.index]
        states[state_of(rank.files.tree, rank.index)].add(step)

    def check_restored(self, rank):
        """Each worker gets the files of every rank, with their names, types and modes."""
        found, restored = rank.files.found, rank.context.restored
        who = rank.container.process.name
        if not restored:
            # A rank that started earlier on this node shares the checkpoint folder.
            stale = [path for path in found if not path.startswith("checkpoint/")]
            self._world.promises.require(not stale, "9", f"{who} starts afresh with {stale}")
            return
        self._world.count("files restored" if found else "nothing restored", who)
        if restored.HasField("step") and self._world.promises.quota_may_fail_jobs:
            # The kept folders never fail a save of the library's for want of room.
            return
        for owner in sorted({*map(owner_of, found), *range(restored.workers)}):
            state = state_of(found, owner)
            steps = self._existed[rank.gang.job_id, owner].get(state, ())
            # A helper takes no steps.
            is_helper = rank.script.helper and owner >= rank.gang.size
            if restored.HasField("step") and not is_helper:
                # A rank that the job has lost since has left its files behind.
                existed = restored.step in steps or (owner >= restored.workers and steps)
            else:
                existed = steps or not state
            what = f"{who} got {sorted(state)} of rank {owner} with {restored.name}"
            self._world.promises.require(existed, "9", f"{what}, which never existed")

    def check_stored(self, job, gang, checkpoint):
        """Check a job that has succeeded with `gang`. `checkpoint` is its newest, or None."""
        try:
            stored = self._stored(gang.ranks[0].context.task.folder, checkpoint)
        except DamagedError as error:
            self._world.fail("8", f"{job.id} succeeded, but {error}")
            return
        for rank in (*gang.ranks, *gang.helpers):
            for path, (mode, data) in rank.files.tree.items():
                top, _, name = path.partition("/")
                name = path if top == "checkpoint" else name
                wanted = None if "/data-" in path else (stat.S_IMODE(mode), data)
                if stat.S_ISREG(mode) and stored.get(name) != wanted:
                    what = f"{job.id} succeeded with {path} as {stored.get(name)}, not {wanted}"
                    self._world.fail("8", what)

    def _stored(self, folder, checkpoint):
        """Read the stored files as `outputs --download` and `checkpoints --download` do."""

        def opener(url):
            return MemoryStore(self._world.storage, url, is_direct=True)

        entries = {each.path: each.entry for each in OutputFiles(opener(folder)).listing()[0]}
        if checkpoint and "step" not in checkpoint:
            for entry in entries_of(from_fields(checkpoint, Checkpoint())):
                entries[f"checkpoint/{entry.path}"] = entry
        reader = Reader(opener, folder)
        return {
            path: (entry.mode, b"".join(reader.read(entry)))
            for path, entry in entries.items()
            if entry.kind == Kind.FILE
        }
