"""ViewFS's mount tables, which lead from a path to a URL on another file system."""

import re
from pathlib import PurePosixPath
from urllib.parse import urlsplit

from yarn_gpu.hadoop.conf import HadoopConf

# With one of these as fs.hdfs.impl, hdfs:// URLs have mount tables too.
_OVERLOADING = (".ViewFileSystemOverloadScheme", ".ViewDistributedFileSystem")


def mount_table(conf: HadoopConf, file_system: str) -> dict[PurePosixPath, str]:
    """The URL behind each mount point. A plain HDFS has none."""
    mounts = {}
    for entry, target in _entries(conf, file_system).items():
        if entry.startswith("link./"):
            mounts[PurePosixPath(entry.removeprefix("link."))] = target
        elif entry in ("linkFallback", "linkMergeSlash"):
            mounts[PurePosixPath("/")] = target
    return mounts


def mounted(
    conf: HadoopConf, file_system: str, path: PurePosixPath
) -> tuple[str, PurePosixPath] | None:
    """The hdfs:// URL of the mount point that holds `path`, and the rest of the path.

    Raises OSError if Hadoop would follow a link that we cannot.
    """
    for entry in _entries(conf, file_system):
        if _is_special_link_for(entry, path):
            raise OSError(
                f"{file_system}{path} is mounted through {entry.partition('.')[0]}, which yarn-gpu "
                "does not follow. Use the hdfs:// URL behind it"
            )
    mounts = mount_table(conf, file_system)
    for mount in (path, *path.parents):
        if target := mounts.get(mount):
            if not target.startswith("hdfs://"):
                raise OSError(f"{file_system}{mount} is mounted from {target}, which is not HDFS")
            return target, path.relative_to(mount)
    return None


def homes(conf: HadoopConf) -> str:
    """The URL of the folder that holds the users' homes on the default file system."""
    default = conf.default_file_system
    if default.startswith("viewfs://"):
        return default + _entries(conf, default).get("homedir", "/user")
    return default + conf.get("dfs.user.home.dir.prefix", "/user")


def without_login(urls: str) -> str:
    """Leave out the secret that a mount point's URL may hold, as in s3a://KEY:SECRET@BUCKET."""
    return re.sub(r"(?<=://)(?<!hdfs://)[^,]*@", "", urls)


def _entries(conf: HadoopConf, file_system: str) -> dict[str, str]:
    """The settings of a file system's mount table, without their common prefix."""
    url = urlsplit(file_system)
    if url.scheme != "viewfs" and not conf.get("fs.hdfs.impl").endswith(_OVERLOADING):
        return {}
    name = url.netloc.partition(":")[0]
    name = name or conf.get("fs.viewfs.mounttable.default.name.key", "default")
    prefix = f"fs.viewfs.mounttable.{name}."
    keys = (key for key in conf.names() if key.startswith(prefix))
    return {key.removeprefix(prefix): without_login(conf.get(key)) for key in keys}


def _is_special_link_for(entry: str, path: PurePosixPath) -> bool:
    """Whether the entry leads `path` to several targets, or to one that a pattern computes."""
    if match := re.fullmatch(r"(?:linkMerge|linkNfly\.[^.]*)\.(/.*)", entry):
        return path.is_relative_to(match[1])
    if match := re.fullmatch(r"linkRegex\.(?:.*?#\.)?(.*)", entry):
        try:
            # Java writes a named group without the P.
            return bool(re.search(re.sub(r"\(\?<(?=\w)", "(?P<", match[1]), str(path)))
        except re.error:
            return True
    return False
