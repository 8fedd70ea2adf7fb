"""skein's driver: the JVM that submits and kills applications for us. It is kept alive."""

import contextlib
import logging
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from xml.sax.saxutils import escape

from yarn_gpu.base.files import private_folder
from yarn_gpu.containers.skein_library import skein
from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.backends.yarn.driver_process import CALL_TIMEOUT_S, DriverProcess
from yarn_gpu_scheduler.config.file import Yarn
from yarn_gpu_scheduler.hadoop import java, login

_log = logging.getLogger(__name__)
_PING_EVERY_S = 1.0
_PING_TIMEOUT_S = 4.0
_RETRY_S = 1.0
# The driver serves only this many calls at once. A call must not spend its deadline waiting there.
_MAX_IN_FLIGHT = 2
# The driver is restarted after this many calls, because each call for another user opens clients
# that skein never closes.
_CALLS_PER_RUN = 500
_SETTINGS = {
    # By default HDFS sleeps 400 ms while closing each of the small files of a submit.
    "dfs.client.block.write.locateFollowingBlock.initial.delay.ms": "5",
    "dfs.client.block.write.locateFollowingBlock.retries": "12",
    # By default a call would learn of a ResourceManager's return only after 30 s.
    "yarn.resourcemanager.connect.retry-interval.ms": "1000",
    "hadoop.kerberos.keytab.login.autorenewal.enabled": "true",
}


def site_xml(settings: Mapping[str, str]) -> str:
    """Return a `hadoop-site.xml`, which Hadoop reads from the classpath beside the site's files."""
    properties = "".join(
        f"<property><name>{key}</name><value>{escape(value)}</value><final>true</final></property>"
        for key, value in settings.items()
    )
    return f"<configuration>{properties}</configuration>\n"


class Driver:
    """Keeps one driver running in the background, and replaces it when it fails."""

    def __init__(self, folder: Path, yarn: Yarn | None = None) -> None:
        self._folder = private_folder(folder)
        (folder / "hadoop-site.xml").write_text(site_xml(_SETTINGS))
        self._login: list[str] = []
        if yarn and yarn.keytab_file:
            self._login = ["--keytab", yarn.keytab_file, "--principal", str(login.principal(yarn))]
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._process: DriverProcess | None = None
        self._failure: YarnGpuError | None = None
        self._calls = self._calls_in_flight = 0
        self._thread = threading.Thread(target=self._keep_running, daemon=True)
        self._thread.start()

    @contextlib.contextmanager
    def client(self) -> Iterator[skein.Client]:
        """Lend the client for one call, once the JVM is up. skein's errors become ours."""
        process = self._take()
        try:
            yield process.client
        except skein.exceptions.TimeoutError as error:
            # Otherwise the call could still take effect at any later time.
            self._retire(process, "let a call time out")
            raise YarnGpuError(
                f"YARN or HDFS did not answer skein's driver in {CALL_TIMEOUT_S:g} s.",
                reason="NO_DRIVER",
            ) from error
        except skein.exceptions.ConnectionError as error:
            self._retire(process, "dropped a call")
            message = "skein's driver was lost, and is being started again."
            raise YarnGpuError(message, reason="NO_DRIVER") from error
        except (skein.SkeinError, ValueError) as error:
            # The rest is a Java stack trace.
            cause = " ".join(str(error).split("\n\tat ")[0].split())
            raise YarnGpuError(cause[:1000], reason="YARN_REFUSED") from error
        finally:
            with self._changed:
                self._calls_in_flight -= 1
                self._changed.notify_all()

    def close(self) -> None:
        self._closed.set()
        if process := self._process:
            self._retire(process, "")
        self._thread.join()

    def _take(self) -> DriverProcess:
        def ready() -> bool:
            return bool(self._failure or (self._process and self._calls_in_flight < _MAX_IN_FLIGHT))

        with self._changed:
            if not self._changed.wait_for(ready, java.TIMEOUT_S + CALL_TIMEOUT_S):
                raise YarnGpuError("skein's driver is too busy.", reason="NO_DRIVER")
            if self._failure:
                raise self._failure
            assert self._process
            self._calls += 1
            self._calls_in_flight += 1
            return self._process

    def _keep_running(self) -> None:
        while not self._closed.is_set():
            try:
                process = DriverProcess(self._folder, self._login, self._closed.is_set)
            except YarnGpuError as error:
                self._set_state(None, error)
                self._closed.wait(_RETRY_S)
                # The failure is cleared, so that new calls wait for the next try.
                self._set_state(None, None)
                continue
            self._set_state(process, None)
            self._watch(process)
        self._set_state(None, YarnGpuError("The scheduler is stopping.", reason="NO_DRIVER"))

    def _set_state(self, process: DriverProcess | None, failure: YarnGpuError | None) -> None:
        with self._changed:
            self._process, self._failure, self._calls = process, failure, 0
            self._changed.notify_all()

    def _watch(self, process: DriverProcess) -> None:
        problem = ""
        while not self._closed.wait(_PING_EVERY_S) and self._process is process:
            if problem := process.problem(_PING_TIMEOUT_S):
                break
            with self._changed:
                if self._calls >= _CALLS_PER_RUN and not self._calls_in_flight:
                    self._retire(process, "")
        self._retire(process, problem)

    def _retire(self, process: DriverProcess, problem: str) -> None:
        with self._changed:
            if self._process is process:
                self._process = None
                process.kill()
                if problem:
                    _log.warning("skein's driver %s. Starting it again", problem)
