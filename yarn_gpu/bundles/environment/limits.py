"""Limits on an environment, which is copied to the disk of every node that runs the job."""

MAX_BYTES = 32 * 2**30  # of its uncompressed archive
MAX_FILES = 500_000  # folders and links included
MAX_NAME_CHARS = 1024
