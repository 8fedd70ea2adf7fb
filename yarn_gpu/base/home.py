"""Where yarn-gpu keeps a user's own files on this machine."""

import os
from pathlib import Path


def home() -> Path:
    """Return the folder for this user's state. It may not exist yet."""
    return Path(os.path.expanduser(os.environ.get("YARN_GPU_HOME") or "~/.yarn-gpu")).absolute()
