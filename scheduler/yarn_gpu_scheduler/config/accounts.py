"""Users' names, and what this host knows of them."""

import contextlib
import getpass
import grp
import os
import pwd
import re
import time
from collections.abc import Callable, Collection, Iterable
from typing import Generic, TypeVar

from yarn_gpu.base.threads import in_thread

_Answer = TypeVar("_Answer")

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


class _CachedLookup(Generic[_Answer]):
    """Makes a lookup in a thread, since a directory server can be slow, and caches it briefly."""

    def __init__(self, look_up: Callable[[str], _Answer]) -> None:
        self._look_up = look_up
        self._known: dict[str, tuple[float, _Answer]] = {}

    async def of(self, user: str) -> _Answer:
        if user not in self._known or time.monotonic() > self._known[user][0]:
            found = await in_thread(self._look_up, user)
            self._known[user] = (time.monotonic() + _REMEMBER_S, found)
        return self._known[user][1]


class Groups:
    """Looks up users' groups on this host, as Hadoop does by default."""

    def __init__(self) -> None:
        self._groups = _CachedLookup(_groups_of)

    async def includes(self, groups: Iterable[str], user: str) -> bool:
        wanted = set(groups)
        return bool(wanted) and not wanted.isdisjoint(await self._groups.of(user))


class SystemAccounts:
    """Answers `is_system_account` without blocking the event loop."""

    def __init__(self, others: Collection[str]) -> None:
        self._answers = _CachedLookup(lambda user: is_system_account(user, others))

    async def includes(self, user: str) -> bool:
        return await self._answers.of(user)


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
