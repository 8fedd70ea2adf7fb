"""The other people on this machine, whom a Hadoop without Kerberos cannot keep out."""

import contextlib
import os
import pwd
from pathlib import Path

import psutil

from yarn_gpu.base.units import some
from yarn_gpu.errors import YarnGpuError

_FIRST_PERSON_UID = 1000
_NO_LOGIN = ("nologin", "false")
_SHADOW = Path("/etc/shadow")
_SKELETON = Path("/etc/skel")


def check_alone() -> None:
    if names := other_accounts():
        raise YarnGpuError(
            f"This machine has other accounts ({some(names, 5)}). Without Kerberos, any of them "
            "could read the sandbox's HDFS and run programs as you. Keep them out with --kerberos "
            "or --no-hadoop, or go on with --trust-all-users.",
            reason="SANDBOX_NOT_PRIVATE",
        )


def other_accounts() -> list[str]:
    """Return the other people's accounts. Root is left out, since nothing keeps root out."""
    found = (process.info["uids"] for process in psutil.process_iter(["uids"]))
    active = {uids.real for uids in found if uids}
    accounts = {account.pw_uid: account for account in pwd.getpwall()}
    # A directory service often lists nobody, but answers for each uid.
    for uid in active - accounts.keys():
        with contextlib.suppress(KeyError):
            accounts[uid] = pwd.getpwuid(uid)
    return sorted(
        account.pw_name
        for uid, account in accounts.items()
        if uid >= _FIRST_PERSON_UID
        and uid != os.geteuid()
        and not account.pw_shell.endswith(_NO_LOGIN)
        and (uid in active or not _is_leftover(account))
    )


def _is_leftover(account: pwd.struct_passwd) -> bool:
    """Whether this is an unused account that came with the system image, and has no login."""
    home = Path(account.pw_dir)
    try:
        is_older = home.stat().st_mtime < psutil.Process(1).create_time()
        is_untouched = set(os.listdir(home)) <= set(os.listdir(_SKELETON))
    except (OSError, psutil.Error):
        return False
    return is_older and is_untouched and not _has_password(account.pw_name)


def _has_password(name: str) -> bool:
    try:
        entries = [line.split(":") for line in _SHADOW.read_text(errors="replace").splitlines()]
    except OSError:
        # Only root can tell.
        return False
    return any(entry[0] == name and not entry[1].startswith(("!", "*")) for entry in entries)
