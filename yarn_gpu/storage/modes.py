"""The permissions of what a store creates, whatever the umask and the parent's mode or ACL."""

import contextlib
import errno
import functools
import os
import pwd
import struct
from pathlib import Path

PRIVATE_FILE = 0o600
PRIVATE_FOLDER = 0o700
# Without Kerberos, YARN runs every container under one Unix account. What that account writes to a
# shared path must stay open to the accounts named here: the job's owner, and the scheduler.
PATH_USERS_VARIABLE = "YARN_GPU_PATH_USERS"

# Linux's form of a POSIX ACL, from <linux/posix_acl_xattr.h>.
_ACL_ATTRIBUTE = "system.posix_acl_access"
_ACL_VERSION = 2
_OWNER, _USER, _GROUP, _MASK, _OTHERS = 0x01, 0x02, 0x04, 0x10, 0x20
_NO_ID = 0xFFFFFFFF


def mode_of_parents(mode: int) -> int:
    """The mode for the missing parents of a folder, which let others reach a shared one."""
    return 0o755 if mode & 0o077 else PRIVATE_FOLDER


def make_folders(folder: Path, mode: int = PRIVATE_FOLDER) -> None:
    """Create one level at a time, since `mkdir` would give the parents the default mode."""
    if not folder.parent.exists():
        make_folders(folder.parent, mode_of_parents(mode))
    try:
        folder.mkdir(mode)
    except FileExistsError:
        if not folder.is_dir():
            raise NotADirectoryError(errno.ENOTDIR, "Not a directory", str(folder)) from None
    else:
        _admit_path_users(folder, mode)


def open_private(path: str, flags: int) -> int:
    """An `opener` for a new file."""
    descriptor = os.open(path, flags, PRIVATE_FILE)
    try:
        _admit_path_users(descriptor, PRIVATE_FILE)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _admit_path_users(created: Path | int, mode: int) -> None:
    if mode & 0o077 or not (users := _user_ids(os.environ.get(PATH_USERS_VARIABLE, ""))):
        return
    rights = mode >> 6
    entries = [
        (_OWNER, rights, _NO_ID),
        *((_USER, rights, user) for user in users),
        (_GROUP, 0, _NO_ID),
        (_MASK, rights, _NO_ID),
        (_OTHERS, 0, _NO_ID),
    ]
    acl = struct.pack("<I", _ACL_VERSION) + b"".join(struct.pack("<HHI", *e) for e in entries)
    try:
        os.setxattr(created, _ACL_ATTRIBUTE, acl)
    except OSError as error:
        # On a file system without such ACLs, it stays private to the container's account.
        if error.errno != errno.EOPNOTSUPP:
            raise


@functools.cache
def _user_ids(names: str) -> list[int]:
    """The ids of those users who have an account on this machine, other than our own."""
    found = set()
    for name in filter(None, names.split(",")):
        with contextlib.suppress(KeyError):
            found.add(pwd.getpwnam(name).pw_uid)
    return sorted(found - {os.geteuid()})
