"""The size under which a GPU is sold, which is the one that users ask for."""

import math

# Cards of these sizes in GiB report up to a tenth less. Error correction takes a sixteenth of the
# smaller ones, and YARN's plugin also leaves out what the driver reserves.
_SOLD_AS_GIB = (8, 16, 24, 32, 48, 141)


def nominal_mib(reported_mib: int) -> int:
    """Return 80 GiB for an H100's 81,559 MiB, and 48 GiB for an L40S's 46,068 MiB."""
    gib = reported_mib / 1024
    sold_as = (size for size in _SOLD_AS_GIB if 0.9 * size <= gib <= size)
    return next(sold_as, math.ceil(gib)) * 1024
