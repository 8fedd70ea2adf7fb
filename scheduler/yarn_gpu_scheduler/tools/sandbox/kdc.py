"""A real MIT Kerberos KDC in a folder, on loopback. It needs no Hadoop and no root."""

import os
import secrets
import shutil
import socket
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from yarn_gpu.base.files import private_folder, write_private
from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.tools.sandbox.daemons import Daemons
from yarn_gpu_scheduler.tools.sandbox.ports import LOOPBACK

REALM = "SANDBOX.TEST"
_PROGRAMS = ("krb5kdc", "kdb5_util", "kadmin.local", "kinit")

# Names are taken as written, so that nothing is ever looked up in DNS.
_CLIENTS = """\
[libdefaults]
  default_realm = {realm}
  dns_lookup_kdc = false
  dns_lookup_realm = false
  dns_uri_lookup = false
  dns_canonicalize_hostname = false
  qualify_shortname = ""
  rdns = false
  udp_preference_limit = 1
[realms]
  {realm} = {{
    kdc = {address}
  }}
"""
_SERVER = """\
[kdcdefaults]
  kdc_listen = {address}
  kdc_tcp_listen = {address}
[realms]
  {realm} = {{
    database_name = {folder}/principals
    key_stash_file = {folder}/master.key
    supported_enctypes = aes256-cts-hmac-sha1-96:normal
    max_life = 1d
    max_renewable_life = 7d
  }}
[logging]
  kdc = STDERR
"""


@dataclass(frozen=True)
class Kdc:
    """One realm's files, and the commands that create and serve it."""

    folder: Path

    @property
    def config(self) -> Path:
        """The clients' configuration file, which KRB5_CONFIG should name."""
        return self.folder / "krb5.conf"

    def keytab(self, name: str) -> Path:
        return self.folder / f"{name.replace('/', '-')}.keytab"

    def start(self, daemons: Daemons, names: Iterable[str], port: int) -> None:
        """Create the realm with these principals, and wait until it serves."""
        private_folder(self.folder)
        values = {"realm": REALM, "address": f"{LOOPBACK}:{port}", "folder": self.folder}
        self.config.write_text(_CLIENTS.format(**values))
        write_private(self.folder / "kdc.conf", _SERVER.format(**values).encode())
        self._run("kdb5_util", "create", "-s", text=2 * f"{secrets.token_hex()}\n")
        self.add(*names)
        daemons.start("kdc", [_program("krb5kdc"), "-n"], self._env)
        daemons.wait_until(lambda: _listens(port), "its KDC", "kdc")

    def add(self, *names: str, ticket_lifetime_s: int = 86400) -> None:
        """Add principals such as `user1` or `HTTP/localhost`, each with a keytab."""
        stderr = self._run(
            "kadmin.local",
            text="".join(
                f"add_principal -randkey -maxlife {ticket_lifetime_s}s {name}\n"
                f'ktadd -norandkey -k "{self.keytab(name)}" {name}\n'
                for name in names
            ),
        )
        # When kadmin reads commands from its input, it exits with 0 even if they fail.
        if not all(self.keytab(name).exists() for name in names):
            raise _failure("kadmin.local", stderr)

    def share_keytab(self, name: str, *others: str) -> None:
        """Put the others' keys into the keytab of `name` too, for a server with several names."""
        self._run("kadmin.local", "ktadd", "-norandkey", "-k", str(self.keytab(name)), *others)

    def kinit(self, name: str) -> dict[str, str]:
        """Log in to a cache of this principal's own, and return the variables that use it."""
        cache = f"FILE:{self.keytab(name).with_suffix('.tickets')}"
        self._run("kinit", "-c", cache, "-k", "-t", str(self.keytab(name)), name)
        return {"KRB5_CONFIG": str(self.config), "KRB5CCNAME": cache}

    @property
    def _env(self) -> dict[str, str]:
        return {
            "KRB5_CONFIG": str(self.config),
            "KRB5_KDC_PROFILE": str(self.folder / "kdc.conf"),
            "USER": "sandbox",
        }

    def _run(self, name: str, *args: str, text: str = "") -> str:
        done = subprocess.run(
            [_program(name), *args], env=self._env, input=text, capture_output=True, text=True
        )
        if done.returncode:
            raise _failure(name, done.stderr)
        return done.stderr


def check_installed() -> None:
    for name in _PROGRAMS:
        _program(name)


def _find(name: str) -> str | None:
    # Ordinary users' PATH often lacks the sbin folders.
    folders = [os.environ.get("PATH", os.defpath), "/usr/local/sbin", "/usr/sbin"]
    return shutil.which(name, path=os.pathsep.join(folders))


def _program(name: str) -> str:
    if found := _find(name):
        return found
    raise YarnGpuError(
        f"The sandbox needs MIT Kerberos for --kerberos, but there is no `{name}`. Install it (on "
        "Debian or Ubuntu, `apt install krb5-kdc krb5-admin-server krb5-user`).",
        reason="KERBEROS_MISSING",
    )


def _failure(name: str, stderr: str) -> YarnGpuError:
    cause = stderr.strip().rpartition("\n")[2] or "it printed nothing"
    return YarnGpuError(f"The sandbox's {name} failed: {cause}", reason="SANDBOX_START_FAILED")


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0
