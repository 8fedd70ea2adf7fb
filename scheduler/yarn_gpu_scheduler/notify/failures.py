"""The errors of delivering a notice."""

import os
import socket
import ssl

# A webhook's call may take this long, and so may each reply of a mail server.
TIMEOUT_S = 20.0


class DeliveryError(Exception):
    """A notice was not delivered. Users see the message, so it has no URL's path or password."""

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
