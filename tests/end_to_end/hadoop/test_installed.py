"""The distribution as users install it, far from this checkout."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest
from harness import ROOT, Cluster, until

pytestmark = pytest.mark.hadoop


def install(folder, source):
    """Libraries are borrowed from this environment; the project itself is not."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    subprocess.run([*pip, "install", "--quiet", "--no-deps", source], check=True)
    site = next(folder.glob("lib/python*/site-packages"))
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    where = "import yarn_gpu, yarn_gpu_scheduler as s; print(yarn_gpu.__file__, s.__file__)"
    found = subprocess.check_output([folder / "bin/python", "-c", where], cwd=folder, text=True)
    assert found.count(str(site)) == 2


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.extended)])
def test_an_installed_copy_runs_the_example_on_both_backends(yarn, tmp_path, origin):
    source = f"git+{ROOT.as_uri()}"
    if origin == "wheel":
        build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", tmp_path, ROOT]
        subprocess.run(build, check=True)
        source = next(tmp_path.glob("*.whl"))
    install(tmp_path / "venv", source)
    example = shutil.copytree(ROOT / "examples/digits", tmp_path / "digits")
    submit = ("submit", "job.yaml", "--follow", "--set", "params.epochs=5")

    installed = Cluster(yarn.home, tmp_path / "venv/bin/yarn-gpu")
    yarn.reconfigure(tmp_path / "venv/bin/python")
    on_yarn = installed.run(*submit, cwd=example)

    laptop = Cluster(tmp_path / "home", installed.program)
    try:
        # The job itself uses this environment's Python and MPI, as it does on the sandbox.
        path = f"{yarn.env['PATH']}:{laptop.program.parent}"
        alone = laptop.run(*submit, cwd=example, env={"PATH": path})
    finally:
        scheduler = psutil.Process(int(Path(laptop.home, "personal/lock").read_text()))
        until(lambda: not scheduler.children())
        scheduler.terminate()
    assert "personal scheduler" in alone.stderr
    assert " accuracy 0.9" in alone.stdout.splitlines()[-1]
    assert alone.stdout.splitlines()[-1] == on_yarn.stdout.splitlines()[-1]
