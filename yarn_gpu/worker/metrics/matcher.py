"""Runs a job's patterns on lines of its output, in a process of its own, since a pattern may take
for ever and holds the interpreter meanwhile. It needs only the standard library.

A request is a line of JSON, `[patterns, lines]`. The reply is `[found, slow]`: for each line the
groups that matched, and the patterns that took too long.
"""

import json
import re
import signal
import sys

# The CPU time for one pattern on one line. Up to twice this may pass before it is noticed.
TIMEOUT_S = 0.5
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,40}[mK]")


def match(pattern: str, lines: list[str], found: list[dict[str, str]]) -> None:
    """Raises TimeoutError."""
    search, index, noticed = re.compile(pattern).search, 0, -1

    def check(*_: object) -> None:
        nonlocal noticed
        if noticed == index:
            raise TimeoutError
        noticed = index

    signal.signal(signal.SIGVTALRM, check)
    signal.setitimer(signal.ITIMER_VIRTUAL, TIMEOUT_S, TIMEOUT_S)
    try:
        for index, line in enumerate(lines):
            if matched := search(line):
                found[index].update({k: v for k, v in matched.groupdict().items() if v})
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def main() -> None:
    for request in sys.stdin.buffer:
        patterns, lines = json.loads(request)
        lines = [_COLOUR.sub("", line) for line in lines]
        found: list[dict[str, str]] = [{} for _ in lines]
        slow = []
        for pattern in patterns:
            try:
                match(pattern, lines, found)
            except TimeoutError:
                slow.append(pattern)
        print(json.dumps([found, slow]), flush=True)


if __name__ == "__main__":
    main()
