"""Updates the absolute paths that a job has written into small text files. Calls block.

Many programs note their newest save in a file such as `last_checkpoint`. The working and output
folders lie in the container, so those paths lead nowhere in the next attempt.
"""

import bisect
import os
import re
from collections.abc import Mapping

from yarn_gpu.storage.entries import OUTPUT, WORK, Entry, Kind
from yarn_gpu.worker.files import names
from yarn_gpu.worker.files.folders import Folders

_MAX_BYTES = 1 << 20
_TEXT_SUFFIXES = ("", ".txt", ".json", ".yaml", ".yml")
# A container's folder is named so by YARN and by the local backend.
_OLD_PATH = re.compile(
    rb"""(?<![^\s"'=\[,])/[^\s"']*/(?:container_\w+|worker-\d+)/(work|outputs)/([^\s"',\]]+)"""
)


def update_pointers(tree: Mapping[str, Entry], folders: Folders) -> None:
    """Only a path that leads to one of the restored files or folders is changed."""
    paths = sorted(tree)

    def moved(match: re.Match[bytes]) -> bytes:
        top = WORK if match[1] == b"work" else OUTPUT
        file = folders.file(f"{top}/{os.fsdecode(match[2])}")
        # TensorFlow notes only the start of its files' names.
        kept = folders.kept_path(file)
        index = bisect.bisect_left(paths, kept)
        return os.fsencode(file) if paths[index:] and paths[index].startswith(kept) else match[0]

    for path, entry in tree.items():
        is_text = os.path.splitext(path)[1] in _TEXT_SUFFIXES and not names.is_log(path)
        if entry.kind == Kind.FILE and is_text and entry.size_bytes <= _MAX_BYTES:
            file = folders.local(path)
            if file.is_symlink() or not os.access(file, os.R_OK | os.W_OK):
                continue
            text = file.read_bytes()
            may_have_one = b"\0" not in text and (b"/work/" in text or b"/outputs/" in text)
            if may_have_one and (updated := _OLD_PATH.sub(moved, text)) != text:
                file.write_bytes(updated)
                os.utime(file, ns=(entry.modified_ns, entry.modified_ns))
