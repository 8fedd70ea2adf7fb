"""A real pseudo-terminal, with the test as its user."""

import contextlib
import os
import select
import subprocess
import sys
import termios

from harness import until

# The command gets the terminal as its own, as it would from a login shell.
_LOGIN = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"


class Terminal:
    def __init__(self, cluster, *args, cwd=None):
        self._master, self._slave = os.openpty()
        self.resize(30, 100)
        self._modes = termios.tcgetattr(self._slave)
        self.unread = b""
        self.process = subprocess.Popen(
            [sys.executable, "-IS", "-c", _LOGIN, cluster.program, *map(str, args)],
            env={**cluster.env, "TERM": "vt100"},
            cwd=cwd,
            stdin=self._slave,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._master)
        os.close(self._slave)

    @property
    def is_restored(self):
        return termios.tcgetattr(self._slave) == self._modes

    def resize(self, rows, columns):
        termios.tcsetwinsize(self._master, (rows, columns))

    def type(self, text):
        os.write(self._master, text.encode())

    def _read(self):
        with contextlib.suppress(OSError):
            while select.select([self._master], [], [], 0)[0]:
                self.unread += os.read(self._master, 1 << 16)
        return self.unread

    def expect(self, text):
        """Wait for the text, and discard all output up to its end."""
        until(lambda: text.encode() in self._read(), 90, lambda: self.unread)
        self.unread = self.unread.partition(text.encode())[2]

    def exit_code(self):
        until(lambda: (self._read(), self.process.poll())[1] is not None, 90, lambda: self.unread)
        return self.process.returncode
