"""Where a sandbox keeps things, and how its folders are removed."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Layout:
    """The paths within a sandbox's folder."""

    root: Path

    @property
    def hadoop(self) -> Path:
        """HADOOP_HOME, which also holds the daemons' data."""
        return self.root / "hadoop"

    @property
    def conf(self) -> Path:
        return self.hadoop / "etc" / "hadoop"

    @property
    def data(self) -> Path:
        return self.hadoop / "data"

    @property
    def classpath(self) -> list[str]:
        return [str(self.conf), str(self.hadoop / "share"), f"{self.hadoop}/lib/*"]

    @property
    def kerberos(self) -> Path:
        return self.root / "kerberos"

    @property
    def kept(self) -> Path:
        """The jobs and files of sandboxes that are down."""
        return self.root / "kept"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def pids(self) -> Path:
        return self.root / "pids"

    @property
    def scheduler_state(self) -> Path:
        return self.root / "scheduler"

    @property
    def client_config(self) -> Path:
        """The file that makes the command line talk to the sandbox, for as long as it exists."""
        return self.scheduler_state / "client.yaml"

    @property
    def summary(self) -> Path:
        """The file that is written last, and so marks a start that ran to its end."""
        return self.root / "sandbox.json"


def remove_folder(path: Path) -> None:
    if not path.exists():
        return
    # YARN makes what it unpacks for containers read-only.
    for parent, names, _ in os.walk(path):
        for name in names:
            child = Path(parent, name)
            if not child.is_symlink():
                child.chmod(0o700)
    shutil.rmtree(path)
