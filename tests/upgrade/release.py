"""Installs the last release from the repository's history."""

import io
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

from harness import ROOT, need

COMMIT = Path(__file__).with_name("release_commit").read_text().strip()
# A comment that is added to the installed package. It tells the release's code from today's even
# where the two are the same.
MARK = f"# Installed from commit {COMMIT}.\n"
_PROGRAM = "#!{python}\nfrom yarn_gpu.cli.main import main\nmain()\n"


def install_release(folder):
    """Makes a virtualenv that borrows this one's libraries, and returns its `bin` folder."""
    archive = subprocess.run(
        ["git", "-C", ROOT, "archive", COMMIT, "yarn_gpu", "scheduler"], capture_output=True
    )
    need(archive.returncode == 0, f"commit {COMMIT}: run `git fetch --unshallow`")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    site = next(folder.glob("lib/python*/site-packages"))
    # Python reads no .pth file in a folder that is added this way, so today's code stays unseen.
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(site)
    (site / "scheduler/yarn_gpu_scheduler").rename(site / "yarn_gpu_scheduler")
    with (site / "yarn_gpu/__init__.py").open("a") as file:
        file.write(MARK)
    program = folder / "bin/yarn-gpu"
    program.write_text(_PROGRAM.format(python=folder / "bin/python"))
    program.chmod(0o755)
    return program.parent


def runs_the_release(process):
    """Whether a scheduler, a master or a worker runs the release's code."""
    # In a YARN container the code comes from the archive that the scheduler uploaded.
    package = Path(process.cwd(), "runtime/yarn_gpu/__init__.py")
    if not package.exists():
        command = [process.cmdline()[0], "-P", "-c", "import yarn_gpu; print(yarn_gpu.__file__)"]
        found = subprocess.check_output(command, env=process.environ(), text=True)
        package = Path(found.strip())
    return package.read_text().endswith(MARK)
