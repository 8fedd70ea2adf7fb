"""How a try to deliver a notice fails."""

import os
import socket
import ssl

# One try may take this long, and a mail server this long for each reply.
TIMEOUT_S = 20.0


class DeliveryError(Exception):
    """The message is shown to users and logged, so it never has a URL's path or a password."""

    def __init__(self, message: str, *, is_final: bool = False) -> None:
        super().__init__(message)
        # Another try would fail in the same way.
        self.is_final = is_final


def cause_of(error: BaseException) -> str:
    """Name a network error without its own text, which may quote the URL."""
    if isinstance(error, TimeoutError):
        return f"no answer in {TIMEOUT_S:g} s"
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message})"
    if isinstance(error, ssl.SSLError):
        return "TLS failed"
    if isinstance(error, socket.gaierror):
        return "its name is not known"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    return "the connection broke"
