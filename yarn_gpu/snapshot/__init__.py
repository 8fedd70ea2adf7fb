"""A job's working folder, frozen at submit as a gzipped tar."""

from yarn_gpu.snapshot.limits import MAX_BYTES, MAX_FILES
from yarn_gpu.snapshot.listing import Listing
from yarn_gpu.snapshot.packing import pack
from yarn_gpu.snapshot.unpacking import checksums, unpack

__all__ = ["MAX_BYTES", "MAX_FILES", "Listing", "checksums", "pack", "unpack"]
