"""A spec's `sweep` and `after` sections."""

import builtins
import itertools
import math
from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec

from yarn_gpu.base.yamlfile.fields import BadKeyError, Key
from yarn_gpu.spec import params
from yarn_gpu.spec.checks import (
    MAX_NAME_CHARS,
    NAME_RULE,
    SURROGATE,
    check_fields,
    check_text,
    numbers_to_text,
)

MAX_SWEEP_JOBS = 1000
MAX_SWEPT_PARAMS = 32
MAX_SWEPT_CHARS = 1024
MAX_AFTER = 100

Ending = Literal["succeeded", "failed", "ended"]
ENDINGS: tuple[Ending, ...] = ("succeeded", "failed", "ended")
Direction = Annotated[
    Literal["min", "max"], Key("Whether the lowest or the highest value is best.")
]


class Ranking(msgspec.Struct, frozen=True, kw_only=True):
    """Ranks a sweep's jobs by the latest value of a metric that each has reported."""

    metric: Annotated[str, Key("A metric's name.")]
    direction: Direction

    def __post_init__(self) -> None:
        check_fields(self)
        check_text("metric", self.metric)


class Sweep(msgspec.Struct, frozen=True, kw_only=True):
    """Expands a spec into one job for each entry of `list` with each combination of `grid`."""

    grid: Annotated[dict[str, tuple[str, ...]], Key("From a param's name to its values.")] = {}
    list: Annotated[tuple[dict[str, str], ...], Key("Sets of params that go together.")] = ()
    max_running: Annotated[
        int | None, Key("How many of its jobs may run at once. Default: all.", (1, MAX_SWEEP_JOBS))
    ] = None
    best: Annotated[Ranking | None, Key("What ranks its jobs. Default: as checkpoint.best.")] = None

    def __post_init__(self) -> None:
        numbers_to_text(self, "grid", "list")
        check_fields(self)
        _check_grid(self)
        _check_list(self)
        if len(self.names) > MAX_SWEPT_PARAMS:
            problem = f"it varies {len(self.names)} params, and the limit is {MAX_SWEPT_PARAMS}"
            raise BadKeyError("", problem)
        if not self.names:
            raise BadKeyError("grid", "nothing varies; write a grid such as {lr: [0.1, 0.01]}")
        if self.size > MAX_SWEEP_JOBS:
            problem = f"it makes {self.size:,} jobs, and the limit is {MAX_SWEEP_JOBS:,}; split it"
            raise BadKeyError("grid", problem)

    @property
    def size(self) -> int:
        return max(1, len(self.list)) * math.prod(map(len, self.grid.values()))

    @property
    def names(self) -> builtins.list[str]:
        """The names of the params that the sweep sets."""
        return sorted({*self.grid, *(name for entry in self.list for name in entry)})

    def points(self) -> Iterator[dict[str, str]]:
        """Yield each job's params, in the order of the jobs."""
        # The names are sorted because a map has no order on the wire.
        names = sorted(self.grid)
        for entry in self.list or ({},):
            for values in itertools.product(*(self.grid[name] for name in names)):
                yield entry | dict(zip(names, values, strict=True))


class After(msgspec.Struct, frozen=True, kw_only=True):
    """Lists the jobs and sweeps that must end, and how, before this job joins the queue."""

    succeeded: Annotated[str | tuple[str, ...], Key("Ids or names that must all succeed.")] = ()
    failed: Annotated[str | tuple[str, ...], Key("Ids or names that must all fail.")] = ()
    ended: Annotated[str | tuple[str, ...], Key("Ids or names that must all end, in any way.")] = ()

    def __post_init__(self) -> None:
        numbers_to_text(self, *ENDINGS)
        check_fields(self)
        for ending in ENDINGS:
            if isinstance(one := getattr(self, ending), str):
                msgspec.structs.force_setattr(self, ending, (one,))
        for count, (ending, job) in enumerate(self.conditions(), 1):
            if not job.strip() or len(job) > 2 * MAX_NAME_CHARS:
                raise BadKeyError(ending, "must name a job or a sweep, by its id or its name")
            check_text(ending, job)
            if count > MAX_AFTER:
                raise BadKeyError(ending, f"a job can wait for at most {MAX_AFTER} jobs or sweeps")

    def conditions(self) -> Iterator[tuple[Ending, str]]:
        return ((ending, job) for ending in ENDINGS for job in getattr(self, ending))


def _check_grid(sweep: Sweep) -> None:
    for name, values in sweep.grid.items():
        _check_name("grid", name)
        key, seen = f"grid.{name}", set()
        if not values:
            raise BadKeyError(key, "has no values; write a list such as [0.1, 0.01]")
        for value in values:
            _check_value(key, value)
            if value in seen:
                raise BadKeyError(key, f"{value!r} is listed twice; to repeat a run, sweep a seed")
            seen.add(value)


def _check_list(sweep: Sweep) -> None:
    seen: dict[frozenset[tuple[str, str]], int] = {}
    for index, entry in enumerate(sweep.list):
        key = f"list[{index}]"
        for name, value in entry.items():
            _check_name(key, name)
            _check_value(f"{key}.{name}", value)
            if name in sweep.grid:
                raise BadKeyError(f"{key}.{name}", "is also under 'grid'; keep only one")
        if (first := seen.setdefault(frozenset(entry.items()), index)) != index:
            raise BadKeyError(key, f"is the same as list[{first}]; to repeat a run, sweep a seed")


def _check_name(key: str, name: str) -> None:
    if not params.NAME.fullmatch(name):
        raise BadKeyError(key, f"{name[:200]!r} is not a param's name; {NAME_RULE}")


def _check_value(key: str, value: str) -> None:
    if len(value) > MAX_SWEPT_CHARS:
        raise BadKeyError(key, f"a value is over {MAX_SWEPT_CHARS} characters; move it to a file")
    if "\0" in value or SURROGATE.search(value):
        raise BadKeyError(key, "a value has a NUL character, or is not valid UTF-8")
