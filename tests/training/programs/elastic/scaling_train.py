"""Runs another script of this folder, with settings that it derives from the world size."""

import importlib
import os

from common import OPTIONS

ranks = int(os.environ.get("WORLD_SIZE", 1))
script = importlib.import_module(OPTIONS.pop("script"))
times, shared = OPTIONS.pop("times_ranks", {}), OPTIONS.pop("over_ranks", {})
script.main(
    **{name: value * ranks for name, value in times.items()},
    **{name: value // ranks for name, value in shared.items()},
)
