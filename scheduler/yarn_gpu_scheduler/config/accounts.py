"""Users' names, and what this host knows of them."""

import contextlib
import getpass
import grp
import os
import pwd
import re
import time
from collections.abc import Iterable

from yarn_gpu.base.threads import in_thread

NAME_RULE = "A name has up to 64 ASCII letters, digits, '_', '.' and '-', and no realm."

# Names become file names and Hadoop user names, where '/', '@' or a leading '-' would mean more.
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}")
_SYSTEM_NAMES = frozenset(
    {"root", "bin", "daemon", "nobody", "hadoop", "hdfs", "yarn", "mapred", "http"}
    | {"hbase", "hive", "httpfs", "impala", "kms", "knox", "oozie", "ranger", "spark", "zookeeper"}
)
# Older distributions number people from 500, and newer ones from 1000.
_FIRST_PERSON_UID = 500
_REMEMBER_S = 60.0


def is_name(text: str) -> bool:
    return _NAME.fullmatch(text) is not None


def is_system_account(name: str, others: Iterable[str] = ()) -> bool:
    """Whether no job may run as this account.

    Case is ignored, since Active Directory gives `HDFS` a ticket as readily as `hdfs`.
    """
    if name.lower() in {each.lower() for each in (*_SYSTEM_NAMES, getpass.getuser(), *others)}:
        return True
    try:
        return pwd.getpwnam(name).pw_uid < _FIRST_PERSON_UID
    except KeyError:
        return False


class Groups:
    """Looks up users' groups on this host, as Hadoop does by default, and caches them briefly."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[float, frozenset[str]]] = {}

    async def includes(self, groups: Iterable[str], user: str) -> bool:
        if not (wanted := set(groups)):
            return False
        if user not in self._known or time.monotonic() > self._known[user][0]:
            # A directory server can be slow.
            found = await in_thread(_groups_of, user)
            self._known[user] = (time.monotonic() + _REMEMBER_S, found)
        return not wanted.isdisjoint(self._known[user][1])


class SystemAccounts:
    """Calls `is_system_account` in a thread, and caches the answers briefly."""

    def __init__(self, others: Iterable[str]) -> None:
        self._others = list(others)
        self._known: dict[str, tuple[float, bool]] = {}

    async def includes(self, user: str) -> bool:
        if user not in self._known or time.monotonic() > self._known[user][0]:
            found = await in_thread(is_system_account, user, self._others)
            self._known[user] = (time.monotonic() + _REMEMBER_S, found)
        return self._known[user][1]


def _groups_of(user: str) -> frozenset[str]:
    try:
        numbers = os.getgrouplist(user, pwd.getpwnam(user).pw_gid)
    except KeyError:
        return frozenset()
    names = set()
    for number in numbers:
        with contextlib.suppress(KeyError):
            names.add(grp.getgrgid(number).gr_name)
    return frozenset(names)
