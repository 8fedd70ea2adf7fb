"""Asks git what a repository tracks and what it ignores."""

import contextlib
import os
import subprocess
from collections.abc import Iterator

from yarn_gpu.errors import BadInputError

# The repository may be someone else's, so nothing that its configuration names may be run.
_OPTIONS = ("--no-pager", "-c", "core.fsmonitor=", "-c", f"core.hooksPath={os.devnull}")
_VARIABLES = {
    # A partial clone would otherwise fetch missing objects, with a program of its choice.
    "GIT_ALLOW_PROTOCOL": "",
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_FLUSH": "1",
    "LC_ALL": "C",
}
_CHECK_IGNORE = ("check-ignore", "--no-index", "--stdin", "-z", "--verbose", "--non-matching")


class Repository:
    """Says what one git repository tracks and ignores. Paths are absolute, and below `top`."""

    def __init__(self, top: str, tracked: bytes, checker: "subprocess.Popen[bytes]") -> None:
        self.top = top
        self._prefix = os.path.join(top, "")
        self._checker = checker
        self._tracked: set[str] = set()
        for name in os.fsdecode(tracked).split("\0"):
            while name and name not in self._tracked:
                self._tracked.add(name)
                name = name.rpartition("/")[0]

    def tracks(self, path: str) -> bool:
        """Return whether git tracks this file, or anything in this folder."""
        return path.removeprefix(self._prefix) in self._tracked

    def ignoring_rule(self, path: str) -> str | None:
        """Return the file and line of the pattern that ignores `path` or a folder above it."""
        questions, answers = self._checker.stdin, self._checker.stdout
        assert questions
        assert answers
        # With "./" in front, git does not take a leading colon for syntax.
        with contextlib.suppress(BrokenPipeError):
            questions.write(os.fsencode(f"./{path.removeprefix(self._prefix)}\0"))
        answer = b""
        while answer.count(b"\0") < 4:
            if not (piece := answers.read(4096)):
                raise BadInputError(f"git could not tell whether it ignores {path}. Submit again.")
            answer += piece
        source, line, pattern, *_ = os.fsdecode(answer).split("\0")
        if not pattern or pattern.startswith("!"):
            return None
        return f"{os.path.join(self.top, source)}:{line}"


@contextlib.contextmanager
def repository_at(folder: str) -> Iterator[Repository | None]:
    """Open the repository, worktree or submodule whose top is `folder`, or give None."""
    if not os.path.exists(f"{folder}/.git"):
        yield None
        return
    # git would not search for another user's repository, but it reads one that is named.
    git = ["git", *_OPTIONS, f"--git-dir={folder}/.git", f"--work-tree={folder}"]
    # A submit from a hook has variables that point at the hook's repository and index.
    env = {
        name: value
        for name, value in os.environ.items()
        if name.startswith("GIT_CONFIG") or not name.startswith("GIT_")
    }
    env |= _VARIABLES
    try:
        listed = subprocess.run(
            [*git, "ls-files", "-z"],
            cwd=folder,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
    except FileNotFoundError:
        raise BadInputError(
            f"{folder} is a git repository, and git is needed to tell which of its files to ship. "
            "Install git, or submit from a copy of the folder that has no .git."
        ) from None
    said = " ".join(listed.stderr.decode(errors="replace").split())
    if "not a git repository" in said or "invalid gitfile format" in said:
        # This happens in a copy of a worktree, whose .git points at a folder that is not here.
        yield None
        return
    if listed.returncode:
        raise BadInputError(
            f"git cannot list the files of {folder}: {said[-500:]}. Repair the repository, or "
            "submit from a copy of the folder that has no .git."
        )
    with subprocess.Popen(
        [*git, *_CHECK_IGNORE],
        bufsize=0,
        cwd=folder,
        env=env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as checker:
        try:
            yield Repository(folder, listed.stdout, checker)
        finally:
            # A process that another thread has forked may hold its input open.
            checker.kill()
