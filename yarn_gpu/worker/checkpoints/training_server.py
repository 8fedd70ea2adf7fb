"""The worker's end of the training library: attached ranks, their steps and save barriers."""

import asyncio
import base64
import contextlib
import json
import math
import os
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from yarn_gpu.base.threads import in_thread
from yarn_gpu.base.waiting import wait_for_event
from yarn_gpu.protocol.save_ids import SaveKey
from yarn_gpu.storage.metrics.limits import MAX_METRICS
from yarn_gpu.storage.metrics.points import Points
from yarn_gpu.training._step_memory import StepMemory
from yarn_gpu.v1 import worker_pb2 as wire
from yarn_gpu.worker.checkpoints.save_parts import SaveParts
from yarn_gpu.worker.metrics.recorder import plain_name
from yarn_gpu.worker.processes.stack_signal import stalled_stack
from yarn_gpu.worker.ranks.monitor import Monitor
from yarn_gpu.worker.ranks.stalled_stacks import log_stacks
from yarn_gpu.worker.setup.preparation import WorkerContext

_MAX_LINE_BYTES = 1 << 20
_POLL_S = 0.02


@dataclass(eq=False)
class _Rank:
    number: int
    world_size: int
    pid: int
    stack_file: Path
    memory: StepMemory
    # The rank ignores a save barrier from before it attached.
    first_barrier: int
    has_saved: bool = False
    closed: bool = False
    # How many signs of life it has given, other than steps.
    events: int = 0
    paused_until_s: float = 0
    # The rank has said that no step follows this one.
    rests_at: int | None = None

    @property
    def step(self) -> int:
        return self.memory.read()[0]


class TrainingServer:
    """Answers the ranks' calls of the training library, and reads their steps."""

    def __init__(
        self, context: WorkerContext, start: wire.Start, saves: SaveParts, monitor: Monitor
    ) -> None:
        self.on_all_closed: Callable[[], None] = lambda: None
        self.socket = context.scratch / "training.sock"
        # What each rank is told when it attaches.
        self._facts: dict[str, Any] = {
            "step": context.restored.step if context.restored else 0,
            "resume_from": str(context.save_folder) if context.save_folder else None,
            "batch_orders": context.restored.batch_orders if context.restored else "",
            "params": context.spec.params,
            "every_steps": context.policy.every_steps,
            "keeps_best": context.policy.best is not None,
            "gpus": sum(not gpu.simulated for gpu in start.gpus),
            "cpus": min(context.slot.resources.cpus, os.cpu_count() or 1),
            "helper": context.slot.helper,
        }
        self._saves = saves
        self._recorder = monitor.recorder
        self._log = monitor.log
        self._report = context.report.library
        self._changed = context.changed
        self._server: asyncio.Server | None = None
        self._ranks: list[_Rank] = []
        self._barrier = wire.Fence()
        self._wake = asyncio.Event()
        saves.on_open = self._wake.set

    async def listen(self) -> None:
        self._server = await asyncio.start_unix_server(
            self._serve, self.socket, limit=_MAX_LINE_BYTES
        )

    def close(self) -> None:
        if self._server:
            self._server.close()
        for rank in self._ranks:
            rank.memory.close()

    async def drain(self) -> None:
        """Once the ranks are gone: returns when all that they sent has been read."""
        while not all(rank.closed for rank in self._ranks):
            await asyncio.sleep(_POLL_S)

    def apply_order(self, barrier: wire.Fence) -> None:
        if barrier != self._barrier:
            self._barrier = barrier
            self._wake.set()

    def refresh(self) -> None:
        """Read the steps. The saves are checked too, since a rank may pass one without a call."""
        ranks = self._training_ranks()
        steps = {index: rank.step for index, rank in ranks.items()}
        if ranks:
            self._report.progress.step = min(steps.values())
            served = min(max(rank.memory.read()[1], rank.first_barrier) for rank in ranks.values())
            has_stepped = any(steps.values()) or any(rank.has_saved for rank in ranks.values())
            news = (len(ranks), served, self._report.steps or has_stepped)
            if (self._report.attached, self._report.served, self._report.steps) != news:
                self._report.attached, self._report.served, self._report.steps = news
                self._changed()
        self._saves.check(steps)
        report, now_s = self._report, time.monotonic()
        total = report.progress.total_steps if report.progress.HasField("total_steps") else math.inf
        # Of two processes under one number, the later one is the one that trains.
        latest = {rank.number: (rank, steps[index]) for index, rank in sorted(ranks.items())}
        del report.pulses[:]
        for rank, step in latest.values():
            # A run that resumes from its last step takes none.
            done = rank.closed or step == rank.rests_at or (step or self._facts["step"]) >= total
            report.pulses.add(rank=rank.number, step=step, events=rank.events, done=done)
        report.in_long_phase = not self._facts["helper"] and any(
            r.paused_until_s > now_s and not r.closed for r in self._ranks
        )

    async def take_stacks(self) -> list[wire.RankStack]:
        alive = [rank for rank in self._training_ranks().values() if not rank.closed]
        mask = self._log.mask
        asked = (in_thread(stalled_stack, r.number, r.pid, r.stack_file, mask) for r in alive)
        taken = await asyncio.gather(*asked)
        log_stacks(self._log, taken)
        return [stack for stack, _ in taken]

    def _training_ranks(self) -> dict[int, _Rank]:
        """The processes that train, by their order of attaching.

        Others may attach under a rank's number too: a spawned data loader, a launching parent, or
        an earlier script of the command.
        """
        if self._facts["helper"]:
            return {}
        by_number: dict[int, dict[int, _Rank]] = defaultdict(dict)
        largest = max((rank.world_size for rank in self._ranks), default=0)
        for index, rank in enumerate(self._ranks):
            # A parent that has spawned the ranks may have a number that none of them has.
            if rank.world_size >= largest or rank.has_saved or rank.step:
                by_number[rank.number][index] = rank
        chosen: dict[int, _Rank] = {}
        for same_number in by_number.values():
            alive = {i: rank for i, rank in same_number.items() if not rank.closed} or same_number
            active = {i: rank for i, rank in alive.items() if rank.has_saved or rank.step}
            if not active:
                active = {min(alive): alive[min(alive)]}
            elif all(rank.closed for rank in same_number.values()):
                active = {max(active): active[max(active)]}
            chosen |= active
        return chosen

    async def keep_watching(self) -> None:
        """Poll the steps while a save barrier or a save is open, and otherwise sleep."""
        written = wire.Fence()
        while True:
            self._wake.clear()
            barrier = self._barrier
            if barrier != written and self._write(barrier):
                written = barrier
            self.refresh()
            unserved = self._ranks and self._report.served != barrier.number
            busy = barrier != written or unserved or self._saves.writing
            await wait_for_event(self._wake, _POLL_S if busy else None)

    def _write(self, barrier: wire.Fence) -> bool:
        announced = barrier.number if barrier.HasField("after_step") else barrier.number - 1
        written = [
            r.memory.write(barrier.number, announced, barrier.after_step, barrier.stops)
            for r in self._ranks
        ]
        if all(written) and self._report.fence != barrier.number:
            # A rank at the barrier publishes no step, so these hold until one is agreed.
            steps = (rank.step for rank in self._training_ranks().values())
            self._report.highest_step = max(steps, default=0)
            self._report.fence = barrier.number
            self._changed()
        return all(written)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        def reply(**fields: Any) -> None:
            writer.write(json.dumps(fields).encode() + b"\n")

        with (
            contextlib.closing(writer),
            contextlib.ExitStack() as at_end,
            contextlib.suppress(EOFError, ConnectionError),
        ):
            hello = json.loads(await reader.readuntil())
            index = len(self._ranks)
            path = self.socket.with_name(f"steps-{index}")
            rank = _Rank(
                hello["rank"],
                hello["world_size"],
                hello["pid"],
                Path(hello.get("stack_file", "")),
                StepMemory(str(path)),
                self._report.fence,
            )
            self._ranks.append(rank)
            at_end.callback(self._closed, rank)
            self._report.world_size = max(self._report.world_size, hello["world_size"])
            self._changed()
            reply(step_memory=str(path), **self._facts)
            key = SaveKey(False, 0, 0)
            while True:
                match json.loads(await reader.readuntil()):
                    case {"verb": "report", "total_steps": total, "metrics": metrics}:
                        if total is not None:
                            self._report.progress.total_steps = max(0, total)
                        for name, value in metrics.items():
                            self._recorder.show((rank.number, False), name, value)
                    case {"verb": "points", "series": series}:
                        for name, columns in series.items():
                            points = Points.from_bytes(base64.b64decode(columns))
                            self._recorder.add((rank.number, False), name, points)
                        await self._recorder.wait_for_room()
                    case {"verb": "move", "rank": number, "world_size": size}:
                        rank.number, rank.world_size = number, size
                        self._report.world_size = max(self._report.world_size, size)
                        self._changed()
                        reply()
                    case {"verb": "pause", "seconds": seconds}:
                        rank.events += 1
                        pause_s = math.inf if seconds is None else seconds
                        rank.paused_until_s = time.monotonic() + pause_s
                    case {"verb": "rest"}:
                        rank.rests_at = rank.step
                    case {"verb": "begin", "step": step, "repeat": repeat}:
                        key, rank.has_saved = SaveKey(False, step, repeat), True
                        reply(folder=str(await self._saves.begin(key, index, rank.number)))
                        rank.events += 1
                    case {
                        "verb": "end",
                        "metrics": metrics,
                        "stops": stops,
                        "batch_orders": orders,
                    }:
                        # Otherwise a crash would leave a gap before the step that is resumed from.
                        self._recorder.store_soon()
                        first = list(metrics)[:MAX_METRICS]
                        kept = {plain_name(name): metrics[name] for name in first}
                        await self._saves.end(key, index, kept, stops=stops, batch_orders=orders)
                        rank.events += 1
                        reply()
                    case {"verb": "abort", "cause": cause}:
                        cause = self._log.mask(cause)[:300].encode(errors="replace").decode()
                        self._saves.abort(key, index, f"rank {rank.number} raised {cause}")
                        reply()

    def _closed(self, rank: _Rank) -> None:
        rank.closed = True
        if all(each.closed for each in self._ranks):
            self.on_all_closed()
