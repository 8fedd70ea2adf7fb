"""The settings with which this process reaches HDFS.

The scheduler puts its own into the archive that containers run from. So they see what doctor has
checked, and they need neither Hadoop's files nor Java, which a Docker image may lack.
"""

import functools
import json
import pkgutil
import re
from pathlib import Path

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.hadoop.conf import SYSTEM_FOLDER, HadoopConf, default_folder
from yarn_gpu.hadoop.mounts import without_login
from yarn_gpu.hadoop.namenodes import web_scheme
from yarn_gpu.hadoop.trust import Trust, certificates

# The name of the settings' file in the archive.
SHIPPED_FILE = "yarn_gpu/hadoop/site.json"
# Every user can read the archive, so it gets only these, of which none is a secret.
_SHIPPED_KEYS = re.compile(
    r"fs\.defaultFS|fs\.hdfs\.impl|fs\.viewfs\.mounttable\..*"
    r"|dfs\.nameservices|dfs\.ha\.namenodes\..*"
    r"|dfs\.namenode\.(rpc|https?)-address.*|dfs\.http\.policy|hadoop\.security\.authentication"
    r"|hadoop\.ssl\.(hostname\.verifier|client\.conf)|ssl\.client\.truststore\.(location|type)"
)


class Site:
    """A site's Hadoop settings, and the certificates to trust there."""

    def __init__(self, conf: HadoopConf, trusted: str | None = None) -> None:
        self.conf = conf
        self.trust = Trust(conf, trusted)


def for_containers(conf: HadoopConf) -> bytes:
    """The content of SHIPPED_FILE."""
    keys = filter(_SHIPPED_KEYS.fullmatch, conf.names())
    settings = {key: without_login(conf.get(key)) for key in keys}
    trusted = certificates(conf) if web_scheme(conf) == "https" else None
    shipped = {"folder": str(conf.folder), "settings": settings, "certificates": trusted}
    return json.dumps(shipped).encode()


def current() -> Site:
    """Raises OSError if Hadoop's files cannot be read."""
    if shipped := _shipped():
        return shipped
    try:
        return _read(default_folder())
    except YarnGpuError as error:
        raise OSError(str(error)) from None


@functools.cache
def _read(folder: Path | None) -> Site:
    # Without any files, a URL that names its NameNode's host still works.
    return Site(HadoopConf.load(folder) if folder else HadoopConf(SYSTEM_FOLDER, {}))


@functools.cache
def _shipped() -> Site | None:
    try:
        shipped = json.loads(pkgutil.get_data(__package__, Path(SHIPPED_FILE).name) or b"")
    except OSError:
        return None
    conf = HadoopConf(Path(shipped["folder"]), shipped["settings"])
    return Site(conf, shipped["certificates"])
