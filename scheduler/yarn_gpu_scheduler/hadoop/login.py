"""Who the scheduler is to Hadoop, and its Kerberos login."""

import contextlib
import getpass
import os
import re
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path

from yarn_gpu.base.files import private_folder
from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu.hadoop.conf import HadoopConf
from yarn_gpu.protocol.rpc.kerberos import load_gssapi
from yarn_gpu_scheduler.config.file import Yarn


def impersonates(yarn: Yarn, conf: HadoopConf) -> bool:
    if conf.is_secure and yarn.impersonate is False:
        raise BadInputError(
            "yarn.impersonate cannot be false on a cluster with Kerberos: every job would get the "
            "scheduler's own rights. Remove the key."
        )
    return conf.is_secure or bool(yarn.impersonate)


def principal(yarn: Yarn) -> str | None:
    return yarn.principal and with_own_host(yarn.principal)


def with_own_host(name: str) -> str:
    """Put this host's name in place of a principal's `_HOST`. Only that needs a DNS lookup."""
    return name.replace("/_HOST", f"/{socket.getfqdn().lower()}") if "/_HOST" in name else name


def hadoop_user(yarn: Yarn) -> str:
    """The scheduler's short name, by Hadoop's default rule."""
    if yarn.principal:
        return short_name(yarn.principal)
    return os.environ.get("HADOOP_USER_NAME") or getpass.getuser()


def short_name(name: str) -> str:
    return re.split("[/@]", name)[0]


def log_in(yarn: Yarn, conf: HadoopConf, folder: Path) -> None:
    """Log this process and its children in to Kerberos, with the tickets kept in `folder`.

    Given a client keytab, Kerberos's library gets a new ticket by itself whenever one is used past
    half of its life.
    """
    name = principal(yarn)
    if not (name and yarn.keytab_file):
        if conf.is_secure:
            raise BadInputError(
                f"The cluster in {conf.folder} has Kerberos, so the scheduler needs "
                "yarn.principal and yarn.keytab_file. See docs/install.md."
            )
        return
    gssapi = load_gssapi("yarn.principal")
    try:
        Path(yarn.keytab_file).open("rb").close()
    except OSError as error:
        message = f"yarn.keytab_file: {yarn.keytab_file} cannot be read: {error.strerror}."
        raise BadInputError(message) from None
    # Old tickets may be another principal's, and would hide a keytab that no longer works.
    (cache := private_folder(folder) / "tickets").unlink(missing_ok=True)
    os.environ.update(KRB5CCNAME=f"FILE:{cache}", KRB5_CLIENT_KTNAME=f"FILE:{yarn.keytab_file}")
    for variable in ("HADOOP_USER_NAME", "HADOOP_PROXY_USER", "HADOOP_TOKEN_FILE_LOCATION"):
        os.environ.pop(variable, None)
    try:
        gssapi.Credentials(
            name=gssapi.Name(name, gssapi.NameType.kerberos_principal),
            usage="initiate",
            store={"ccache": f"FILE:{cache}", "client_keytab": f"FILE:{yarn.keytab_file}"},
        ).inquire()
    except gssapi.raw.GSSError as error:
        raise YarnGpuError(
            f"The scheduler could not log in as {name}: {str(error).rpartition('): ')[2]}. "
            f"Try `kinit -kt {yarn.keytab_file} {name}`, which says more.",
            reason="LOGIN_FAILED",
        ) from None


@contextlib.contextmanager
def temporary_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set variables for a block, and then undo every change. Kerberos takes its login from them."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
