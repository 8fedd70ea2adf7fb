"""What the users' scripts are like, and the files that they write into real folders.

A script's state is a digest of every step so far, so it ends right only if each attempt went on
from a whole save. The name of each file, or of the folder above it, has the number of its rank.
"""

import os
import re
import stat
import zlib
from dataclasses import dataclass

# How a script that does not use the library replaces its last save.
STYLES = ("in place", "renamed", "numbered")
# What a helper does: it runs until it is stopped, exits early, or dies once the others are gone.
HELPERS = ("serves", "leaves", "follows")
SCRATCH = "data-*/"
FILE, PROGRAM = stat.S_IFREG | 0o640, stat.S_IFREG | 0o750
FOLDER, LINK = stat.S_IFDIR | 0o750, stat.S_IFLNK | 0o777
_OWNER = re.compile(r"\w+/\w+-(\d+)")


@dataclass(frozen=True)
class Script:
    steps: int
    step_s: float
    uses_library: bool
    every_steps: int | None
    # Each step ends in a collective. Otherwise a rank goes on whatever becomes of its peers.
    lockstep: bool
    ignores_sigterm: bool
    # While a fault lasts it works without stepping, and so is still there when the leases end.
    lingers: bool
    # One of STYLES, if it saves by itself. In lockstep, rank 0 saves for all.
    style: str = ""
    # The signal on which it saves and exits.
    handles: str = ""
    # The folders of its saves and of its result: "work", "output" or "checkpoint"; "" for none.
    saves_in: str = "work"
    result_in: str = ""
    # One of HELPERS, if the job has a helper.
    helper: str = ""


def advance(state, step):
    return zlib.crc32(b"%d" % step, state)


def owner_of(path):
    return int(_OWNER.match(path)[1])


def is_state(path):
    """Logs and scratch files are no part of a saved state."""
    return not (path.endswith(".log") or "/data-" in path)


def read_tree(folders):
    """By paths such as "work/out-0/model.bin": each mode, with the content or the link's target."""
    tree, left = {}, list(folders.items())
    while left:
        top, folder = left.pop()
        for each in os.scandir(folder):
            path, mode = f"{top}/{each.name}", each.stat(follow_symlinks=False).st_mode
            if stat.S_ISDIR(mode):
                tree[path] = (mode, b"")
                left.append((path, each.path))
            elif stat.S_ISLNK(mode):
                tree[path] = (LINK, os.readlink(os.fsencode(each.path)))
            else:
                with open(each.path, "rb", buffering=0) as file:
                    tree[path] = (mode, file.read())
    return tree


def state_of(tree, owner):
    return frozenset(
        (path, *found) for path, found in tree.items() if owner_of(path) == owner and is_state(path)
    )


class Files:
    """One rank's files. It stamps them with the fake time, and knows what it has written."""

    def __init__(self, folders, owner, now_ns):
        self._folders, self._owner, self._now_ns = folders, owner, now_ns
        # All ranks' files, as this one found them.
        self.found = read_tree(folders)
        self.tree = {path: each for path, each in self.found.items() if owner_of(path) == owner}
        # The real paths of those that it has open.
        self.open = []
        for path in (*folders, *(path for path, (mode, _) in self.tree.items() if mode == FOLDER)):
            self._stamp(path)

    def _real(self, path):
        top, slash, rest = path.partition("/")
        return self._folders[top] + slash + rest

    def _stamp(self, path):
        os.utime(self._real(path), ns=(self._now_ns(),) * 2, follow_symlinks=False)

    def _note(self, path, mode, data):
        if path not in self.tree:
            self._stamp(os.path.dirname(path))
            if mode != LINK:
                os.chmod(self._real(path), stat.S_IMODE(mode))
        self.tree[path] = (mode, data)
        self._stamp(path)

    def write(self, path, data, mode=FILE):
        with open(self._real(path), "wb", buffering=0) as file:
            file.write(data)
        self._note(path, mode, data)

    def append(self, path, data):
        with open(self._real(path), "ab", buffering=0) as file:
            file.write(data)
        self._note(path, FILE, self.tree.get(path, (0, b""))[1] + data)

    def make_folder(self, path):
        if path not in self.tree:
            os.mkdir(self._real(path))
            self._note(path, FOLDER, b"")

    def remove(self, path):
        (os.rmdir if self.tree.pop(path)[0] == FOLDER else os.unlink)(self._real(path))
        self._stamp(os.path.dirname(path))

    def rename(self, path, target):
        os.rename(self._real(path), self._real(target))
        self.tree[target] = self.tree.pop(path)
        self._stamp(target)
        self._stamp(os.path.dirname(path))

    def set_up(self):
        """A program, a link, an empty folder and a scratch file, made at the start."""
        top = f"work/tools-{self._owner}"
        if top not in self.tree:
            self.make_folder(top)
            self.make_folder(f"{top}/empty")
            self.write(f"{top}/run: it.sh", b"true\n", PROGRAM)
            os.symlink("run: it.sh", self._real(f"{top}/run"))
            self._note(f"{top}/run", LINK, b"run: it.sh")
        self.make_folder(f"work/data-{self._owner}")
        self.write(f"work/data-{self._owner}/rows.bin", b"downloaded")

    def save(self, script, data, step):
        """It yields wherever it takes time: True if the files are whole there."""
        folder = top = f"{script.saves_in}/out-{self._owner}"
        if top not in self.tree:
            self.make_folder(top)
            yield True
        old = sorted((path for path in self.tree if path.startswith(f"{top}/")), reverse=True)
        if script.style == "numbered":
            self.make_folder(folder := f"{top}/checkpoint-{step}")
        names = ("model.bin.tmp",) if script.style == "renamed" else ("model.bin", "optimizer.bin")
        for index, path in enumerate(f"{folder}/{name}" for name in names):
            if index:
                yield False
            self.open.append(self._real(path))
            self.write(path, data[:2])
            yield False
            self.append(path, data[2:])
            self.open.clear()
        if script.style == "renamed":
            self.rename(path, path.removesuffix(".tmp"))
        elif script.style == "numbered":
            yield True
            for path in old:
                self.remove(path)

    def load(self, script, owner):
        """The step and the state of that rank's newest save. Raises ValueError if it is torn."""
        top = f"{script.saves_in}/out-{owner}/"
        saves = {
            tuple(map(int, data.split()))
            for path, (_, data) in self.found.items()
            if path.startswith(top) and path.endswith("/model.bin")
        }
        step, state = max(saves, default=(0, 0))
        return step, state
