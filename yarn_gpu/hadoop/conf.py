"""A site's Hadoop configuration: where it is, and its values once Hadoop has resolved them."""

import functools
import os
import threading
from collections.abc import Mapping
from pathlib import Path

from yarn_gpu.errors import BadInputError
from yarn_gpu.hadoop import resolver

FILES = ("core-site.xml", "hdfs-site.xml", "yarn-site.xml", "resource-types.xml")
SYSTEM_FOLDER = Path("/etc/hadoop/conf")
_NEXT_STEP = (
    "Set HADOOP_CONF_DIR to the folder that holds the cluster's yarn-site.xml, or start a "
    "cluster on this machine with `yarn-gpu sandbox up`."
)
_loading = threading.Lock()


class HadoopConf:
    """The settings of a site's clients or of a daemon, with all variables filled in."""

    def __init__(self, folder: Path, values: Mapping[str, str]) -> None:
        self.folder = folder
        self._values = values

    @classmethod
    def load(cls, folder: Path | None = None, also: tuple[str, ...] = ()) -> "HadoopConf":
        """Read `folder`, or else the one that Hadoop's commands would use.

        `also` names files in it that only a daemon reads. A process starts Hadoop's JVM for this
        once, and keeps the result.
        """
        if not (folder := folder or default_folder()):
            raise BadInputError(
                "No Hadoop configuration was found through HADOOP_CONF_DIR, YARN_CONF_DIR or "
                f"HADOOP_HOME, or in {SYSTEM_FOLDER}. {_NEXT_STEP}"
            )
        folder = folder.absolute()
        if not any(os.path.exists(folder / name) for name in FILES):
            raise BadInputError(f"There is no Hadoop configuration in {folder}. {_NEXT_STEP}")
        with _loading:
            return cls(folder, _resolved(folder, also))

    def get(self, key: str, default: str = "") -> str:
        return self._values.get(key, default)

    def names(self) -> list[str]:
        return sorted(self._values)

    def get_list(self, key: str) -> list[str]:
        return [part.strip() for part in self.get(key).split(",") if part.strip()]

    def get_int(self, key: str, default: int) -> int:
        text = self.get(key)
        try:
            return int(text, 16 if "0x" in text.lower() else 10) if text else default
        except ValueError:
            raise BadInputError(
                f"In the Hadoop configuration at {self.folder}, {key} must be a whole number, not "
                f"{text!r}."
            ) from None

    def get_bool(self, key: str, default: bool) -> bool:
        # Hadoop takes any other word as the default too, and we must agree with it.
        return {"true": True, "false": False}.get(self.get(key).lower(), default)

    @property
    def is_secure(self) -> bool:
        """Whether the cluster uses Kerberos."""
        return self.get("hadoop.security.authentication").lower() == "kerberos"

    @property
    def default_file_system(self) -> str:
        return self.get("fs.defaultFS").rstrip("/")


def default_folder() -> Path | None:
    """The configuration folder that Hadoop's commands would use."""
    if named := os.environ.get("HADOOP_CONF_DIR") or os.environ.get("YARN_CONF_DIR"):
        return Path(named)
    home = os.environ.get("HADOOP_HOME")
    usual = [*([Path(home, "etc", "hadoop")] if home else []), SYSTEM_FOLDER]
    return next((folder for folder in usual if os.path.isdir(folder)), None)


@functools.cache
def _resolved(folder: Path, also: tuple[str, ...]) -> Mapping[str, str]:
    return resolver.settings(folder, also, os.environ)
