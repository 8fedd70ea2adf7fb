"""Tells systemd when the scheduler serves, so that `systemctl start` fails if it never does."""

import contextlib
import os
import socket


class Systemd:
    """The connection to systemd's notification socket, if there is one."""

    def __init__(self) -> None:
        # The variable is removed, so that no child process can notify systemd in our name.
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = f"\0{address[1:]}" if address.startswith("@") else address

    def ready(self) -> None:
        if self._address:
            with (
                contextlib.suppress(OSError),
                socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel,
            ):
                channel.sendto(b"READY=1", self._address)
