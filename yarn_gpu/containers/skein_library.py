"""Imports skein. Other modules take it from here.

skein imports `distutils`, which Python 3.12 dropped, only to ask whether gRPC is older than 1.18.
The copy in setuptools is not in our runtime's archive, and takes a quarter of a second to load.
"""

import sys
from types import ModuleType

__all__ = ["SERVER_NAME", "skein"]

# The name that skein's clients expect in a certificate.
SERVER_NAME = "skein-internal"


class _RecentVersion(str):
    def __lt__(self, _other: str) -> bool:
        return False


_stand_in = ModuleType("distutils.version")
vars(_stand_in)["LooseVersion"] = _RecentVersion
sys.modules.setdefault(_stand_in.__name__, _stand_in)
try:
    import skein
finally:
    if sys.modules[_stand_in.__name__] is _stand_in:
        del sys.modules[_stand_in.__name__]
