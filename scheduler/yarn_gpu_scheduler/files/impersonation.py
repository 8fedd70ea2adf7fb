"""Whom the scheduler acts for, and on which file systems."""

import re
from collections.abc import Iterable

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.hadoop.conf import HadoopConf
from yarn_gpu.hadoop.namenodes import canonical
from yarn_gpu.storage.hdfs.store import HdfsStore
from yarn_gpu.storage.store import Store
from yarn_gpu_scheduler.config.accounts import is_name, is_system_account
from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.hadoop import login
from yarn_gpu_scheduler.hadoop.delegation_tokens import hdfs_clusters

_DAEMONS_PRINCIPALS = (
    "dfs.namenode.kerberos.principal",
    "dfs.datanode.kerberos.principal",
    "dfs.journalnode.kerberos.principal",
    "yarn.resourcemanager.principal",
    "yarn.nodemanager.principal",
)


class Impersonation:
    """Opens HDFS as a job's owner, and refuses accounts and servers for which that is unsafe."""

    def __init__(self, config: Config, conf: HadoopConf) -> None:
        self._conf = conf
        self._secure = conf.is_secure
        self._system_users = (
            *config.yarn.system_users,
            login.hadoop_user(config.yarn),
            *(login.short_name(conf.get(key, "")) for key in _DAEMONS_PRINCIPALS),
        )
        self._default = _file_system(conf.get("fs.defaultFS", ""))
        services = (f"hdfs://{service}" for service in conf.get_list("dfs.nameservices"))
        named = (config.job_root or "", *config.yarn.file_systems, *hdfs_clusters(conf, config))
        self._file_systems = {self._default, *map(self._named_by, (*services, *named))}

    def check_owner(self, owner: str) -> None:
        if not is_name(owner) or is_system_account(owner, self._system_users):
            raise YarnGpuError(
                f"The scheduler never acts as {owner[:64]!r}, which is a system account. Log in "
                "as an ordinary user.",
                reason="SYSTEM_ACCOUNT",
            )

    def check_url(self, url: str) -> None:
        """Refuse a file system that is not configured. Its server could pass our ticket on."""
        if self._secure and self._named_by(url) not in self._file_systems:
            raise YarnGpuError(
                f"{_file_system(url)[:200]} is not one of the scheduler's file systems "
                f"({', '.join(sorted(self._file_systems))}). Ask the operator to add it to "
                "yarn.file_systems.",
                reason="FILE_SYSTEM_NOT_ALLOWED",
            )

    def tokens_for(self, urls: Iterable[str]) -> list[str]:
        """Return the file systems whose tokens a job with these URLs needs, the default first."""
        if not self._secure:
            return []
        remote = [url for url in urls if "://" in url]
        for url in remote:
            self.check_url(url)
        return list(dict.fromkeys([self._default, *map(self._named_by, remote)]))

    def store_for(self, url: str, owner: str) -> Store:
        self.check_owner(owner)
        if "://" not in url:
            raise YarnGpuError(
                f"The scheduler cannot act as {owner} on the path {url}, only on HDFS. Read it "
                "there yourself, or use an hdfs:// URL for checkpoint.dir.",
                reason="PATH_NOT_ALLOWED",
            )
        self.check_url(url)
        return HdfsStore(url, owner, as_owner=True)

    def _named_by(self, url: str) -> str:
        named = canonical(self._conf, _file_system(url))
        return self._default if self._default.startswith(named) and named.endswith("//") else named


def _file_system(url: str) -> str:
    return match[0] if (match := re.match(r"[^/]*://[^/]*", url)) else url
