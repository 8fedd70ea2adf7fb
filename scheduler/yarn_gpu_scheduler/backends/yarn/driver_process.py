"""One run of skein's driver. skein's own way to start and call it has no deadlines."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import grpc

from yarn_gpu.containers.skein_library import SERVER_NAME, skein
from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.hadoop import java, tethered
from yarn_gpu_scheduler.state.certificates import new_key_pair

CALL_TIMEOUT_S = 60.0
_JAR = Path(skein.__file__).parent / "java" / "skein.jar"
_TETHERED = Path(tethered.__file__)


class DriverStartError(YarnGpuError):
    """The JVM did not come up. `cause` is the message without the path of the driver's log."""

    reason = "NO_DRIVER"

    def __init__(self, cause: str, log: Path) -> None:
        super().__init__(f"{cause} Its log is {log}.")
        self.cause = cause


def new_security() -> skein.Security:
    keys = new_key_pair(SERVER_NAME)
    return skein.Security(cert_bytes=keys.certificate.encode(), key_bytes=keys.key.encode())


class _Client(skein.Client):  # type: ignore[misc]
    def _call(self, method: str, request: Any, timeout: float | None = None) -> Any:
        return super()._call(method, request, timeout or CALL_TIMEOUT_S)


class DriverProcess:
    """One JVM that runs skein's driver, and a client that is connected to it."""

    def __init__(self, folder: Path, login: Sequence[str], given_up: Callable[[], bool]) -> None:
        """Start the JVM and wait until it serves. It dies with the calling thread."""
        self._log = folder / "driver.log"
        # Its key stays in this process. Each application gets another.
        security = new_security()
        try:
            with socket.create_server(("127.0.0.1", 0)) as callback:
                self._process = self._spawn(folder, login, security, callback.getsockname()[1])
                try:
                    port = self._await_port(callback, given_up)
                    self.client = _Client(address=f"127.0.0.1:{port}", security=security)
                except BaseException:
                    self.kill()
                    raise
        except (OSError, subprocess.SubprocessError, skein.SkeinError) as error:
            raise DriverStartError(
                f"skein's driver did not start: {error}. {self._last_error()} "
                "It needs Java, and Hadoop's `yarn` command on PATH.",
                self._log,
            ) from error

    def problem(self, timeout_s: float) -> str:
        """Say why the driver cannot be used, or return ""."""
        try:
            self.client._call("ping", skein.proto.Empty(), timeout_s)
        except skein.SkeinError:
            if (code := self._process.poll()) is not None:
                return f"exited with {code}"
            if not self._accepts_connections(timeout_s):
                return "stopped answering"
        return ""

    def _accepts_connections(self, timeout_s: float) -> bool:
        """Tell a busy driver from a dead one. A ping waits behind slow calls; this does not."""
        keys = self.client.security
        credentials = grpc.ssl_channel_credentials(keys.cert_bytes, keys.key_bytes, keys.cert_bytes)
        options = [
            ("grpc.ssl_target_name_override", SERVER_NAME),
            ("grpc.use_local_subchannel_pool", 1),
        ]
        with grpc.secure_channel(self.client.address, credentials, options) as channel:
            try:
                grpc.channel_ready_future(channel).result(timeout_s)
            except grpc.FutureTimeoutError:
                return False
        return True

    def kill(self) -> None:
        """Kill the JVM, which makes the calls that wait for it fail at once."""
        self._process.kill()
        self._process.wait()
        assert self._process.stdin
        self._process.stdin.close()

    def _spawn(
        self, folder: Path, login: Sequence[str], security: skein.Security, callback_port: int
    ) -> subprocess.Popen[bytes]:
        env = {
            **os.environ,
            "CLASSPATH": f"{_JAR}:{java.hadoop_classpath()}",
            "SKEIN_CERTIFICATE": security.cert_bytes.decode(),
            "SKEIN_KEY": security.key_bytes.decode(),
            "SKEIN_CALLBACK_PORT": str(callback_port),
        }
        command = [
            *(sys.executable, "-I", "-S", str(_TETHERED), str(os.getpid())),
            *java.java_command(),
            *("-Dskein.log.level=WARN", f"-Xbootclasspath/a:{folder}"),
            *("com.anaconda.skein.Driver", "--jar", str(_JAR), *login),
        ]
        with contextlib.suppress(FileNotFoundError):
            self._log.replace(folder / "driver.previous.log")
        with self._log.open("wb") as log:
            return subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=env,
                start_new_session=True,
            )

    def _await_port(self, callback: socket.socket, given_up: Callable[[], bool]) -> int:
        deadline_s = time.monotonic() + java.TIMEOUT_S
        callback.settimeout(0.2)
        while self._process.poll() is None:
            if given_up() or time.monotonic() > deadline_s:
                raise TimeoutError(f"it was not ready in {java.TIMEOUT_S} s")
            with contextlib.suppress(TimeoutError), callback.accept()[0] as connection:
                connection.settimeout(java.TIMEOUT_S)
                with connection.makefile("rb") as stream:
                    return int.from_bytes(stream.read(4))
        raise ChildProcessError(f"it exited with {self._process.returncode}")

    def _last_error(self) -> str:
        """Return the log's last unindented line, which skips the frames of a stack trace."""
        with contextlib.suppress(OSError):
            lines = self._log.read_text(errors="replace").splitlines()
            return next((line for line in reversed(lines) if line[:1].strip()), "")[:500]
        return ""
