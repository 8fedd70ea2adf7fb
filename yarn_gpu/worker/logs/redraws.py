"""Tells the lines that a program prints from the states of the progress bars that it draws."""

import re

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
