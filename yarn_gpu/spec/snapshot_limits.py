"""Limits on a snapshot. It is copied to every worker, so it is for code and not for data."""

MAX_BYTES = 500 * 2**20  # of content, unpacked
MAX_FILES = 100_000  # folders and symlinks included
MAX_NAME_CHARS = 4096  # Linux allows no longer path
MAX_TEMPLATE_BYTES = 16 * 2**20  # with its params filled in
