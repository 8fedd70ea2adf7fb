"""Bounds on a job's metrics. They are here because the library can import nothing else of ours."""

MAX_METRICS = 100
MAX_NAME_CHARACTERS = 128
