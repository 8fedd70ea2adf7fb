"""PEM files, however an editor saved them."""

import re
from pathlib import Path

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")


def read_pem(path: Path) -> str:
    """PEM is ASCII, so dropping all else undoes a byte order mark, UTF-16 and CRLF alike."""
    return path.read_bytes().translate(None, b"\0\r").decode("ascii", errors="ignore")


def certificates_in(pem: str) -> str:
    """Without the private key that the same file often holds."""
    return "".join(f"{certificate}\n" for certificate in _CERTIFICATE.findall(pem))
