"""Puts a rank's lines in order with the redraws of its progress bar, for the job's patterns.

A bar and the lines beside it often come through different pipes, so they do not arrive in the
order in which they were written. And a bar is redrawn only now and then, so it may show an old
step. But to print a line, tqdm wipes the bar, prints, and draws the bar again with the current
step. So each wipe is paired with a line, and that line is passed on after the redraw.

The shim reads both pipes in turn. A line therefore arrives in the two reads before the one that has
its wipe, or in the read after its redraw, and nothing needs to be held for longer than that.
"""

import asyncio
import re
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

# If nothing more arrives for so long, what is held is passed on as it is.
_HOLD_S = 1.0
_BLANK = re.compile(r"(?:\s|\x1b\[[0-9;]{0,40}[A-Za-z])*")
# To draw a bar inside another, tqdm goes down a row, draws it, and comes back with this.
_CURSOR_UP = "\x1b[A"


def is_wipe(state: str) -> bool:
    return bool(state and _BLANK.fullmatch(state))


def is_inner(state: str) -> bool:
    return state.endswith(_CURSOR_UP)


class Redraws:
    """Splits one stream into printed lines and states of progress bars."""

    def __init__(self) -> None:
        # What the unfinished row shows, if that has been given out as a state of a bar.
        self._shown: str | None = None
        self._is_below_bar = False

    def split(self, text: str) -> list[tuple[str, bool]]:
        """The new parts of `text`, each with whether it is a state of a bar rather than a line.

        `text` begins with the unfinished row of the last call, from its last carriage return on.
        """
        *rows, unfinished = text.split("\n")
        if self._shown is None and "\r" not in text and _CURSOR_UP not in text:
            # Most output has no bar, and one read can hold tens of thousands of lines.
            self._is_below_bar &= not rows
            return [(row, False) for row in rows if not _BLANK.fullmatch(row)]
        parts = [part for row in rows for part in self._row(row, is_finished=True)]
        return parts + self._row(unfinished, is_finished=False)

    def _row(self, row: str, *, is_finished: bool) -> list[tuple[str, bool]]:
        *states, last = row.rstrip("\r").split("\r")
        shown, self._shown = self._shown, None
        if is_inner(last) or last == shown:
            is_drawn = True
        elif is_finished:
            # Text that follows the outer bar's wipe and ends with a line end was printed.
            is_drawn = bool(states) and (
                is_wipe(last) or is_inner(states[-1]) or not is_wipe(states[-1])
            )
        elif self._is_below_bar and not any(states):
            # Only what comes next will show whether this is an inner bar.
            return []
        else:
            is_drawn = bool(states) or shown is not None
        parts = [(state, True) for state in states if state]
        if last and (is_drawn or is_finished):
            parts.append((last, is_drawn))
        if is_drawn and not is_finished:
            self._shown = last
        if is_finished or last:
            self._is_below_bar = is_finished and is_drawn
        is_repeat = bool(parts) and parts[0][0] == shown
        return _without_blanks(parts[1:] if is_repeat else parts)


def _without_blanks(parts: list[tuple[str, bool]]) -> list[tuple[str, bool]]:
    """Of the parts that show nothing, only the wipes of the outer bar matter."""
    following = [text for text, _ in parts[1:]] + [""]
    return [
        (text, is_drawn)
        for (text, is_drawn), after in zip(parts, following, strict=False)
        if not is_wipe(text)
        or (is_drawn and not is_inner(text) and not after.startswith(_CURSOR_UP))
    ]


@dataclass
class _Wipe:
    lines: list[str] = field(default_factory=list)
    inner_redraws: list[str] = field(default_factory=list)
    redraw: str | None = None


class BarOrder:
    """Holds a rank's lines briefly, so that each follows the redraw that shows its step."""

    def __init__(self, hear: Callable[[str, bool], None]) -> None:
        """`hear` gets each text, and whether it is a state of the bar rather than a line."""
        self._hear = hear
        self._bar_stream = ""
        self._streams: dict[str, Redraws] = defaultdict(Redraws)
        # The bar's output, from the first wipe that lacks its line or its redraw.
        self._held: deque[_Wipe | tuple[str, bool]] = deque()
        # Lines of the other stream whose wipes may be yet to come.
        self._early: list[str] = []
        self._lines_in_last_read = 0
        self._timer: asyncio.TimerHandle | None = None

    def write(self, stream: str, text: str) -> None:
        """`text` begins with the stream's unfinished line from the last call."""
        parts = self._streams[stream].split(text)
        if stream != self._bar_stream and any(is_drawn for _, is_drawn in parts):
            self.flush()
            self._bar_stream = stream
        if not self._bar_stream:
            for line, _ in parts:
                self._hear(line, False)
        elif stream == self._bar_stream:
            self._add_bar(parts)
        elif parts:
            self._add_lines([line for line, _ in parts])
        self._release(everything=False)
        if (self._held or self._early) and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_HOLD_S, self.flush)

    def flush(self) -> None:
        self._release(everything=True)
        self._place_early(None)
        self._stop_timer()

    def _add_bar(self, parts: list[tuple[str, bool]]) -> None:
        opened = self._open_wipe
        # The line of an earlier wipe would have arrived by now.
        while self._held and self._held[0] is not opened:
            self._pass_on(self._held.popleft())
        for text, is_drawn in parts:
            wipe = self._open_wipe
            if is_drawn and is_wipe(text):
                if wipe is None:
                    self._held.append(_Wipe())
            elif wipe is None:
                self._held.append((text, is_drawn))
            elif is_drawn and is_inner(text):
                wipe.inner_redraws.append(text)
            elif is_drawn:
                wipe.redraw = text
            else:
                wipe.lines.append(text)
        self._place_early(self._pair() or opened)

    def _add_lines(self, lines: list[str]) -> None:
        stale = max(0, len(self._early) - self._lines_in_last_read)
        recent, self._early = self._early[stale:], self._early[:stale]
        self._place_early(self._open_wipe)
        self._early, self._lines_in_last_read = recent + lines, len(lines)
        self._pair()

    @property
    def _open_wipe(self) -> _Wipe | None:
        last = self._held[-1] if self._held else None
        return last if isinstance(last, _Wipe) and last.redraw is None else None

    def _pair(self) -> _Wipe | None:
        """Give each wipe that has no line the next early one. Returns the last that got one."""
        empty = (each for each in self._held if isinstance(each, _Wipe) and not each.lines)
        pairs = list(zip(empty, self._early, strict=False))
        for wipe, line in pairs:
            wipe.lines.append(line)
        del self._early[: len(pairs)]
        return pairs[-1][0] if pairs else None

    def _place_early(self, wipe: _Wipe | None) -> None:
        """Place the lines that have no wipe of their own, such as those of a plain `print`."""
        lines, self._early = self._early, []
        if wipe:
            wipe.lines += lines
        else:
            for line in lines:
                self._pass_on((line, False))

    def _release(self, *, everything: bool) -> None:
        while self._held:
            first = self._held[0]
            if isinstance(first, _Wipe) and not (everything or (first.lines and first.redraw)):
                return
            self._pass_on(self._held.popleft())

    def _pass_on(self, item: _Wipe | tuple[str, bool]) -> None:
        # The time to hold counts from when the last thing was passed on.
        self._stop_timer()
        if not isinstance(item, _Wipe):
            self._hear(*item)
            return
        for state in filter(None, (*item.inner_redraws, item.redraw)):
            self._hear(state, True)
        for line in item.lines:
            self._hear(line, False)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
