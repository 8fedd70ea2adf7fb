"""Bounds on a job's metrics. The training library, which can import nothing, repeats them."""

MAX_METRICS = 100
MAX_NAME_CHARACTERS = 128
