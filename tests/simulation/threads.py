"""`threading` and `concurrent.futures` for the clock's greenlets."""

import concurrent.futures
import functools

from greenlet import getcurrent


class Condition:
    """Also serves as a lock, which is reentrant."""

    def __init__(self, clock):
        self._clock = clock
        self._owner, self._depth = None, 0
        self._waiting, self._entering = [], []

    def __enter__(self):
        while self._depth and self._owner is not getcurrent():
            self._clock.wait_among(self._entering)
        self._owner = getcurrent()
        self._depth += 1

    def __exit__(self, *_):
        self._depth -= 1
        if not self._depth:
            self._clock.wake(self._entering)

    def wait(self, timeout=None):
        depth, self._depth = self._depth, 1
        self.__exit__()
        self._clock.wait_among(self._waiting, timeout)
        self.__enter__()
        self._depth = depth

    def wait_for(self, predicate, timeout=None):
        end_s = None if timeout is None else self._clock.now_s + timeout
        while not (result := predicate()) and (end_s is None or self._clock.now_s < end_s):
            self.wait(None if end_s is None else end_s - self._clock.now_s + 1e-6)
        return result

    def notify_all(self):
        self._clock.wake(self._waiting)


class Event:
    def __init__(self, clock):
        self._condition, self._is_set = Condition(clock), False

    def is_set(self):
        return self._is_set

    def set(self):
        self._is_set = True
        self._condition.notify_all()

    def clear(self):
        self._is_set = False

    def wait(self, timeout=None):
        with self._condition:
            return self._condition.wait_for(self.is_set, timeout)


def start_thread(clock, function, *args, **kwargs):
    future = concurrent.futures.Future()
    future._condition = Condition(clock)
    future.set_running_or_notify_cancel()
    clock.start_thread(future, functools.partial(function, *args, **kwargs))
    return future


class Executor(concurrent.futures.Executor):
    """It has a thread for every call."""

    def __init__(self, clock):
        self._clock, self._futures = clock, []

    def submit(self, function, /, *args):
        self._futures.append(start_thread(self._clock, function, *args))
        return self._futures[-1]

    def __exit__(self, _kind, error, _traceback):
        """As with real threads, an error of one call leaves none of the others running."""
        if isinstance(error, Exception):
            wait(self._clock, self._futures, "ALL_COMPLETED", None)


def wait(clock, futures, return_when, timeout):
    """It gives a list, since the order of a set would differ from run to run."""
    futures, condition = list(futures), Condition(clock)

    def is_over():
        done = [future for future in futures if future.done()]
        if done and return_when == "FIRST_COMPLETED":
            return True
        failed = return_when == "FIRST_EXCEPTION" and any(each.exception() for each in done)
        return failed or len(done) == len(futures)

    for future in futures:
        future.add_done_callback(lambda _: condition.notify_all())
    with condition:
        condition.wait_for(is_over, timeout)
    return [future for future in futures if future.done()]
