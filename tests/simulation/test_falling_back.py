"""The promises hold for scripts that cannot load some of their checkpoints, among other faults."""

import asyncio
import zlib
from dataclasses import replace

import msgspec
import pytest

from simulation.ranks import Rank
from simulation.users import Users
from simulation.world import simulate
from yarn_gpu.spec import CheckpointPolicy

pytestmark = pytest.mark.slow


def test_the_promises_hold_while_jobs_fall_back(monkeypatch):
    train, draw = Rank._train, Users._draw

    def draw_sliced(users, name, queues):
        """So that every job saves and resumes several times."""
        spec = draw(users, name, queues)
        script = replace(users.scripts[name], steps=10, step_s=2, uses_library=True, every_steps=1)
        users.scripts[name] = replace(script, style="", handles="")
        policy = CheckpointPolicy(every="1 steps", keep=2, grace_s=25)
        return msgspec.structs.replace(spec, time_slice_s=12, checkpoint=policy)

    async def load_and_train(rank):
        restored = rank.context.restored
        # About half of the checkpoints are unusable, and always the same ones.
        if restored and zlib.crc32(restored.name.encode()) % 2:
            await asyncio.sleep(0.5)
            rank.gang.at_fault = True
            rank.die(1, "UnpicklingError")
        else:
            await train(rank)

    monkeypatch.setattr(Rank, "_train", load_and_train)
    monkeypatch.setattr(Users, "_draw", draw_sliced)
    assert sum(simulate(seed).counts["job falls back"] for seed in range(20)) >= 10
