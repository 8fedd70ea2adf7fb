"""Which certificates to accept from Hadoop's web servers: those that its own clients accept."""

import os
import re
import shutil
import ssl
import subprocess
from pathlib import Path

from yarn_gpu.errors import BadInputError
from yarn_gpu.hadoop.conf import HadoopConf

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----.+?-----END CERTIFICATE-----", re.DOTALL)
_PREFIX = "ssl.client.truststore"


def tls_context(conf: HadoopConf) -> ssl.SSLContext:
    """From the trust store in ssl-client.xml. With none, from the system's and Java's."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    # Java trusts any certificate in a store, whether or not it is a root.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.check_hostname = conf.get("hadoop.ssl.hostname.verifier", "").upper() != "ALLOW_ALL"
    name = conf.get("hadoop.ssl.client.conf", "ssl-client.xml")
    client = HadoopConf.load(conf.folder, [name]) if (conf.folder / name).exists() else None
    if client and (location := client.get(f"{_PREFIX}.location")):
        options = ["-keystore", location, "-storetype", client.get(f"{_PREFIX}.type", "jks")]
        found, said = _keytool(options, client.get(f"{_PREFIX}.password", ""))
        if not found:
            raise BadInputError(
                f"No certificate could be read from the trust store {location}: {said}. Check "
                f"{_PREFIX}.location, .type and .password in {conf.folder / name}."
            )
    else:
        context.load_default_certs()
        found, _ = _keytool(["-cacerts"], "")
    if found:
        context.load_verify_locations(cadata=found)
    return context


def _keytool(options: list[str], password: str) -> tuple[str, str]:
    """A store's certificates as PEM, and what to say if there are none."""
    folders = [str(Path(os.environ.get("JAVA_HOME", "/usr"), "bin")), *os.get_exec_path()]
    program = shutil.which("keytool", path=os.pathsep.join(folders))
    if program is None:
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
