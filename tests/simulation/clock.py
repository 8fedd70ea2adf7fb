"""One thread and one clock for every process of a simulated cluster.

Each process is an asyncio event loop of its own, so that it can be paused or killed between any two
callbacks. Its threads are greenlets, which take turns wherever a real thread would block.
"""

import asyncio
import functools
import heapq
import itertools
import os
from collections import deque

from greenlet import GreenletExit, getcurrent, greenlet

EPOCH_S = 1_800_000_000
# The periods of the product's heartbeats, ticks and polls.
_PERIODS_S = (0.25, 0.5, 1.0)
# How often a worker looks whether a script is between two saves.
_LOOK_PERIOD_S = 0.05


class Killed(BaseException):
    """Unwinds the code that was running when its process died."""


class _Call:
    __slots__ = ("args", "function", "process")

    def __init__(self, process, function, args):
        self.process, self.function, self.args = process, function, args

    def cancel(self):
        self.function = None


class Clock:
    def __init__(self, rng, tick_s):
        """Periodic timers fire `tick_s` apart at least, as on a busy machine. That saves time."""
        self.rng, self.tick_s = rng, tick_s
        self.now_s = 0.0
        # Whose code is running; None for the model's own.
        self.process = None
        self.processes = []
        self.stopped = False
        # By host, how far its wall clock has been stepped.
        self.steps_s = {}
        self._folder = self._home = os.getcwd()
        self._stamps = itertools.count()
        self.ready = deque()
        self._timers = []
        self._order = itertools.count()
        self._root = getcurrent()

    def after(self, delay_s, function, *args, process=None):
        call = _Call(process, function, args)
        heapq.heappush(self._timers, (self.now_s + delay_s, next(self._order), call))
        return call

    def run(self):
        """Run until `stopped` is set, or nothing is left to do."""
        ready, timers = self.ready, self._timers
        try:
            while not self.stopped and (ready or timers):
                if ready:
                    call = ready.popleft()
                else:
                    self.now_s, _, call = heapq.heappop(timers)
                if call.function is None:
                    continue
                process = call.process
                if process is not None and process.halted:
                    process.backlog.append(call)
                    continue
                if process is not self.process:
                    self.process = process
                    asyncio._set_running_loop(process)
                    if process is not None and process.folder not in (None, self._folder):
                        self._enter(process.folder)
                call.function(*call.args)
        finally:
            self.process = None
            asyncio._set_running_loop(None)

    def _enter(self, folder):
        os.chdir(folder)
        self._folder = folder

    def wall_s(self, host):
        return EPOCH_S + self.now_s + self.steps_s.get(host, 0)

    def wall_ns(self, host):
        """Return a time for a file. No two are equal."""
        return int(self.wall_s(host) * 1e6) * 1000 - 1000 + next(self._stamps) % 1000

    def block(self, seconds):
        """In a thread, let the others run meanwhile. A dead process gets no further."""
        if self.process.dead:
            raise Killed
        if (thread := getcurrent()) is not self._root:
            self.after(seconds, thread.switch, process=self.process)
            self._root.switch()

    def wait_among(self, waiting, timeout_s=None):
        """Block a thread until `wake` is called with that list."""
        if self.process.dead:
            raise Killed
        assert getcurrent() is not self._root, "An event loop must not wait for a thread."
        call = _Call(self.process, getcurrent().switch, ())
        waiting.append(call)
        if timeout_s is not None:
            heapq.heappush(self._timers, (self.now_s + timeout_s, next(self._order), call))
        self._root.switch()
        call.cancel()

    def wake(self, waiting):
        self.ready.extend(waiting)
        waiting.clear()

    def start_thread(self, future, work):
        process = self.process

        def run():
            try:
                settle = functools.partial(future.set_result, work())
            except Exception as error:
                settle = functools.partial(future.set_exception, error)
            except Killed:
                return
            finally:
                del process.threads[thread]
            if not future.cancelled():
                settle()

        thread = greenlet(run, self._root)
        process.threads[thread] = None
        process.call_soon(thread.switch)

    def close(self):
        """Unwind what is left, or the garbage collector would do so in the next seed."""
        self._timers.clear()
        for process in self.processes:
            process.dead = True
        for process in self.processes:
            self.process = process
            self._enter(process.folder or self._folder)
            for thread in list(process.threads):
                thread.throw(GreenletExit)
            process.halted = False
            self.ready.extend(process.backlog)
        self.process = None
        while tasks := [task for p in self.processes for task in p.tasks if not task.done()]:
            for task in tasks:
                task.cancel()
            self.stopped = False
            self.run_out()
        self._enter(self._home)

    def run_out(self):
        while self.ready:
            self._timers.clear()
            call = self.ready.popleft()
            if call.process is not None and call.function is not None:
                self.process = call.process
                asyncio._set_running_loop(call.process)
                self._enter(call.process.folder or self._folder)
                call.function(*call.args)
        self.process = None
        asyncio._set_running_loop(None)


class Process(asyncio.AbstractEventLoop):
    def __init__(self, clock, name, host):
        self.clock, self.name, self.host = clock, name, host
        self.dead = self.halted = False
        # Its working folder, if it has one.
        self.folder = None
        self.backlog, self.tasks, self.threads = [], [], {}
        self.signal_handlers = {}
        self.on_exit = []
        self._halted_by = set()
        # No two monotonic clocks agree. This stands for the boot of its host too.
        self.offset_s = clock.rng.randrange(1, 100_000)
        clock.processes.append(self)

    def kill(self):
        if not self.dead:
            self.dead = self.halted = True
            for function in self.on_exit:
                function()

    def pause(self, seconds):
        self.halt(cause := object())
        self.clock.after(seconds, self.resume, cause)

    def halt(self, cause):
        self.halted = True
        self._halted_by.add(cause)

    def resume(self, cause):
        self._halted_by.discard(cause)
        if not (self.dead or self._halted_by):
            self.halted = False
            self.clock.ready.extend(self.backlog)
            self.backlog.clear()

    def time(self):
        return self.clock.now_s + self.offset_s

    def call_soon(self, callback, *args, context=None):
        self.clock.ready.append(call := _Call(self, callback, args))
        return call

    call_soon_threadsafe = call_soon

    def call_later(self, delay, callback, *args, context=None):
        if round(delay, 7) in _PERIODS_S:
            delay = max(delay, self.clock.tick_s)
        elif round(delay, 7) == _LOOK_PERIOD_S:
            delay = max(delay, self.clock.tick_s / 6)
        return self.clock.after(max(delay, 0) + 1e-6, callback, *args, process=self)

    def call_at(self, when, callback, *args, context=None):
        return self.call_later(when - self.time(), callback, *args)

    def create_future(self):
        return asyncio.Future(loop=self)

    def run_in_executor(self, executor, func, *args):
        self.clock.start_thread(future := self.create_future(), functools.partial(func, *args))
        return future

    def create_task(self, coro, **options):
        self.tasks.append(task := asyncio.Task(coro, loop=self))
        return task

    def add_signal_handler(self, sig, callback, *args):
        self.signal_handlers[sig] = functools.partial(callback, *args)

    def get_debug(self):
        return False

    def is_closed(self):
        return False

    def call_exception_handler(self, context):
        """Ignore the garbage collector's complaints, which come at no fixed time."""
