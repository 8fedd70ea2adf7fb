"""A job's `workdir`, frozen at submit as a gzipped tar."""

from yarn_gpu.bundles.snapshot.listing import Listing
from yarn_gpu.bundles.snapshot.packing import checksums, pack, unpack
from yarn_gpu.spec.snapshot_limits import MAX_BYTES, MAX_FILES

__all__ = ["MAX_BYTES", "MAX_FILES", "Listing", "checksums", "pack", "unpack"]
