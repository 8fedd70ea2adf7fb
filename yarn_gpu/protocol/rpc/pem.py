"""Reads PEM files, however an editor saved them."""

import re
from pathlib import Path

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")


def read_pem(path: Path) -> str:
    """Read only a file's ASCII, which is all PEM has. This undoes UTF-16, its mark and CRLF."""
    return path.read_bytes().translate(None, b"\0\r").decode("ascii", errors="ignore")


def certificates_in(pem: str) -> str:
    """Return the certificates, without the private key that the same file often holds."""
    return "".join(f"{certificate}\n" for certificate in _CERTIFICATE.findall(pem))
