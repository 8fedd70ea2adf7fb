"""Where a sandbox keeps things, and how its folders are removed."""

import os
import shutil
from pathlib import Path


class Layout:
    """The paths within a sandbox's folder."""

    def __init__(self, root: Path) -> None:
        self.root = root
        # This is HADOOP_HOME, which also holds the daemons' data.
        self.hadoop = root / "hadoop"
        self.conf = self.hadoop / "etc" / "hadoop"
        self.data = self.hadoop / "data"
        self.classpath = [str(self.conf), str(self.hadoop / "share"), f"{self.hadoop}/lib/*"]
        self.kerberos = root / "kerberos"
        self.postgres = root / "postgres"
        # The jobs and files of sandboxes that are down.
        self.kept = root / "kept"
        self.logs = root / "logs"
        self.pids = root / "pids"
        self.scheduler_state = root / "scheduler"
        # The command line talks to the sandbox for as long as this file exists.
        self.client_config = self.scheduler_state / "client.yaml"
        # This file is written last, and so marks a start that ran to its end.
        self.summary = root / "sandbox.json"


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
