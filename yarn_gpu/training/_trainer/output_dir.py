"""Gets a resumed script past its own check that the output folder is empty or has a checkpoint.

The examples of transformers make that check before they build their Trainer. Logs or a saved model
that came back with the working folder would fail it, so such a folder gets a link to the job's
checkpoint until training starts. This module imports no framework, since it runs while
transformers is half imported.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
from pathlib import Path
from types import ModuleType

from yarn_gpu.training._calls import restored_calls

_FILE = "output-dir"


def install(_: ModuleType) -> None:
    """Called once a job with `checkpoint.adapter: auto` has imported `get_last_checkpoint`."""
    link_restored_checkpoints()


def record_output_dir(output_dir: str, folder: Path) -> None:
    """Record it by its relative path, since the working folder moves between attempts."""
    path = Path(output_dir).resolve()
    with contextlib.suppress(ValueError):
        path = path.relative_to(Path.cwd())
    (folder / _FILE).write_bytes(os.fsencode(path))


def trainers_checkpoint(folder: Path) -> Path | None:
    """The Trainer's own `checkpoint-STEP` in a folder that the adapter saved."""
    return next(folder.glob("checkpoint-*"), None)


@functools.lru_cache(maxsize=None)
def link_restored_checkpoints() -> None:
    for folder in restored_calls():
        checkpoint = trainers_checkpoint(folder)
        if checkpoint is None or not (folder / _FILE).exists():
            continue
        output_dir = Path(os.fsdecode((folder / _FILE).read_bytes())).absolute()
        # The folder may be read-only or gone, and another rank may be doing the same.
        with contextlib.suppress(OSError):
            names = os.listdir(output_dir)
            if names and not any(path.is_dir() for path in output_dir.glob("checkpoint-*")):
                link = output_dir / checkpoint.name
                # A link from an earlier attempt is broken.
                if not link.exists():
                    link.unlink(missing_ok=True)
                link.symlink_to(checkpoint)
                atexit.register(remove_link, str(output_dir), checkpoint)


def remove_link(output_dir: str, checkpoint: Path) -> None:
    link = Path(output_dir, checkpoint.name)
    with contextlib.suppress(OSError):
        if os.readlink(link) == str(checkpoint):
            link.unlink()
