"""A real PostgreSQL in a folder, on loopback and with a password. It needs no Hadoop."""

import os
import pwd
import secrets
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from yarn_gpu.base.files import private_folder, write_private
from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.tools.sandbox.daemons import Daemons, cause_in
from yarn_gpu_scheduler.tools.sandbox.folders import remove_folder
from yarn_gpu_scheduler.tools.sandbox.ports import LOOPBACK

DAEMON = "postgres"
_USER = "yarn_gpu"
# Debian keeps the server's programs out of PATH, in one folder for each major version.
_DEBIAN = Path("/usr/lib/postgresql")
_ENV = {"LC_ALL": "C", "PATH": os.defpath}
# PostgreSQL refuses to run as root, and no other account may pass through root's folders. So the
# folder is opened first, and the server reaches it through that descriptor.
_AS_ACCOUNT = (
    'exec 9<"$1"; cd /; uid=$2 gid=$3; shift 3; '
    'exec setpriv --reuid "$uid" --regid "$gid" --clear-groups "$@"'
)
_OPENED_FOLDER = Path("/proc/self/fd/9")


@dataclass(frozen=True)
class Postgres:
    """One server's files, and the commands that create and serve them."""

    folder: Path
    port: int

    @property
    def password(self) -> str:
        return (self.folder / "password").read_text()

    def url(self, database: str = "postgres") -> str:
        return f"postgresql://{_USER}:{self.password}@{LOOPBACK}:{self.port}/{database}"

    def start(self, daemons: Daemons) -> None:
        """Create the server's files unless it has run here before, and wait until it serves."""
        if not (self.folder / "data").exists():
            self._create()
        settings = {"listen_addresses": LOOPBACK, "port": self.port, "unix_socket_directories": ""}
        options = [f"--{name}={value}" for name, value in settings.items()]
        daemons.start(DAEMON, self._command("postgres", "-D", self._path("data"), *options), _ENV)
        daemons.wait_until(self.serves, "its PostgreSQL", DAEMON)

    def serves(self) -> bool:
        address = ["--host", LOOPBACK, "--port", str(self.port), "--username", _USER]
        command = [program("pg_isready"), "--quiet", "--dbname", "postgres", *address]
        return subprocess.run(command, env=_ENV).returncode == 0

    def _create(self) -> None:
        # An interrupted start may have left half of the files.
        remove_folder(self.folder)
        password_file = private_folder(self.folder) / "password"
        write_private(password_file, secrets.token_hex().encode())
        if account := _account():
            for path in (password_file, self.folder):
                os.chown(path, account.pw_uid, account.pw_gid)
        options = ["--auth=scram-sha-256", f"--pwfile={self._path('password')}", "--no-sync"]
        options += [f"--username={_USER}", "--encoding=UTF8", "--locale=C"]
        command = self._command("initdb", *options, self._path("new"))
        done = subprocess.run(command, env=_ENV, capture_output=True, text=True)
        if done.returncode:
            message = f"The sandbox's initdb failed: {cause_in(done.stderr)}"
            raise YarnGpuError(message, reason="SANDBOX_START_FAILED")
        (self.folder / "new").rename(self.folder / "data")

    def _path(self, name: str) -> str:
        """Return a path in the folder, as the server's programs can reach it."""
        return str((_OPENED_FOLDER if _account() else self.folder) / name)

    def _command(self, name: str, *args: str) -> list[str]:
        command = [program(name), *args]
        if account := _account():
            ids = str(account.pw_uid), str(account.pw_gid)
            return ["sh", "-ec", _AS_ACCOUNT, "sh", str(self.folder), *ids, *command]
        return command


def check_installed() -> None:
    program("postgres")


def program(name: str) -> str:
    """Return the path of one of PostgreSQL's programs. All come from the same installation."""
    versions = sorted(_DEBIAN.glob("[0-9][0-9]/bin"), reverse=True)
    folders = [os.environ.get("PATH", os.defpath), *map(str, versions)]
    if initdb := shutil.which("initdb", path=os.pathsep.join(folders)):
        return str(Path(initdb).resolve().with_name(name))
    raise YarnGpuError(
        "The sandbox needs a PostgreSQL server for --standby, but there is no `initdb`. Install "
        "one with `apt install postgresql` on Debian or Ubuntu, or with `conda install -c "
        "conda-forge postgresql`.",
        reason="POSTGRESQL_MISSING",
    )


def _account() -> pwd.struct_passwd | None:
    """Return the account that runs the server in place of root, or None for other users."""
    if os.geteuid():
        return None
    try:
        return pwd.getpwnam("postgres")
    except KeyError:
        return pwd.getpwnam("nobody")
