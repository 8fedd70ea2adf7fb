"""Which certificates to accept from Hadoop's web servers: those that its own clients accept."""

import contextlib
import os
import re
import shutil
import ssl
import subprocess
import threading
import time
from pathlib import Path

from yarn_gpu.base.certificates import system_bundle
from yarn_gpu.errors import BadInputError
from yarn_gpu.hadoop.conf import HadoopConf

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----.+?-----END CERTIFICATE-----", re.DOTALL)
_PREFIX = "ssl.client.truststore"
# A line among the certificates that stands for all of the operating system's.
_SYSTEM = "# The system's certificates\n"
_REREAD_S = 60


class Trust:
    """Makes the TLS context for Hadoop's web servers.

    It is thread-safe. Its methods raise BadInputError if the site's trust store cannot be read.
    """

    def __init__(self, conf: HadoopConf, given: str | None = None) -> None:
        """`given` certificates spare it reading the trust store, until a server's is refused."""
        self._conf = conf
        self._given = given
        self._lock = threading.Lock()
        self._context: ssl.SSLContext | None = None
        self._read_s = 0.0

    def context(self) -> ssl.SSLContext:
        with self._lock:
            if self._context is None:
                self._context = self._with(self._given or certificates(self._conf))
                self._read_s = time.monotonic()
            return self._context

    def refused(self, error: ssl.SSLCertVerificationError) -> str:
        """What to say of a server's certificate. The site may have renewed the trust store."""
        with self._lock:
            if time.monotonic() - self._read_s > _REREAD_S:
                self._read_s = time.monotonic()
                with contextlib.suppress(BadInputError):
                    self._context = self._with((self._given or "") + certificates(self._conf))
        return (
            f"its certificate is not trusted: {error.verify_message.rstrip('.')}; check "
            f"{_PREFIX}.location in {self._conf.folder}/ssl-client.xml"
        )

    def _with(self, trusted: str) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        # Java trusts any certificate in a store, whether or not it is a root.
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        verifier = self._conf.get("hadoop.ssl.hostname.verifier")
        context.check_hostname = verifier.upper() != "ALLOW_ALL"
        if _SYSTEM in trusted:
            context.load_default_certs()
            if bundle := system_bundle():
                context.load_verify_locations(bundle)
        if _CERTIFICATE.search(trusted):
            context.load_verify_locations(cadata=trusted)
        return context


def certificates(conf: HadoopConf) -> str:
    """The certificates of ssl-client.xml's trust store as PEM, or the system's and Java's."""
    if not (location := conf.get(f"{_PREFIX}.location")):
        return f"{_SYSTEM}{_java_certificates()}\n"
    options = ["-keystore", location, "-storetype", conf.get(f"{_PREFIX}.type", "jks")]
    found, said = _keytool(options, conf.get(f"{_PREFIX}.password"))
    if not found:
        name = conf.get("hadoop.ssl.client.conf", "ssl-client.xml")
        raise BadInputError(
            f"No certificate could be read from the trust store {location}: {said}. Check "
            f"{_PREFIX}.location, .type and .password in {conf.folder / name}."
        )
    return f"{found}\n"


def _java_certificates() -> str:
    """Return the certificates of Java's own store. Java 8's keytool has no option for that."""
    home = Path(_find_keytool() or "/").resolve().parent.parent
    stores = (home / folder / "security/cacerts" for folder in ("lib", "jre/lib"))
    store = next(filter(Path.exists, stores), None)
    return _keytool(["-keystore", str(store)], "")[0] if store else ""


def _find_keytool() -> str | None:
    folders = [str(Path(os.environ.get("JAVA_HOME", "/usr"), "bin")), *os.get_exec_path()]
    return shutil.which("keytool", path=os.pathsep.join(folders))


def _keytool(options: list[str], password: str) -> tuple[str, str]:
    """A store's certificates as PEM, and what to say if there are none."""
    if (program := _find_keytool()) is None:
        return "", "Java's keytool is neither in JAVA_HOME nor on PATH"
    # A JKS store gives up its certificates without a password.
    unlock = ["-storepass:env", "STORE_PASSWORD"] if password else []
    try:
        done = subprocess.run(
            [program, "-list", "-rfc", *options, *unlock],
            env={**os.environ, "STORE_PASSWORD": password},
            input="\n",
            capture_output=True,
            errors="replace",
            timeout=60,
            # With no terminal it cannot stop to ask for a password.
            start_new_session=True,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return "", f"keytool did not run ({error})"
    said = done.stdout.strip().partition("\n")[0] if done.returncode else ""
    return "\n".join(_CERTIFICATE.findall(done.stdout)), said or "it shows none"
