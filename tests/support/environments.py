"""Real environments for tests to ship."""

import os
import shutil
import subprocess
import sys
import zipfile

from harness import BIN, ROOT

# Each worker has to find mpiexec's helpers, and each rank libmpi, in a copy of its own.
MPI_REQUIREMENTS = f"-c {ROOT / 'constraints.txt'}\nmpich\nmpi4py\n"
MPI_PROGRAM = """
    import sys
    from mpi4py import MPI
    world = MPI.COMM_WORLD
    print("sum", world.allreduce(world.rank + 1), MPI.__file__.startswith(sys.prefix))
"""
_GREETER = """\
import sys
def main():
    print("greeted from", sys.prefix)
"""


def wheel(folder, name="greeter", tag="py3-none-any", version="1.0", value="first"):
    """Write a wheel that has the console script `greet`, and return its path."""
    path, info = folder / f"{name}-{version}-{tag}.whl", f"{name}-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as file:
        file.writestr(f"{name}/__init__.py", f"{_GREETER}VALUE = {value!r}\n")
        file.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        )
        file.writestr(f"{info}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n")
        file.writestr(f"{info}/entry_points.txt", f"[console_scripts]\ngreet = {name}:main\n")
        names = [*file.namelist(), f"{info}/RECORD"]
        file.writestr(f"{info}/RECORD", "".join(f"{name},,\n" for name in names))
    return path


def install(prefix, *arguments):
    pip = [sys.executable, "-m", "pip", "--python", prefix / "bin/python", "--quiet"]
    subprocess.run([*pip, "install", "--no-deps", *arguments], check=True)


def venv(folder, python=sys.executable):
    subprocess.run([python, "-m", "venv", "--without-pip", folder], check=True)
    return folder


def copy(source, folder):
    return shutil.copytree(source, folder, symlinks=True)


def site(prefix):
    return max(prefix.glob("lib/python*/site-packages"), key=lambda path: len(str(path)))


def uploaded(done):
    return "Uploading" in done.stderr


# A project with its own build backend, so that building it needs no network.
_BACKEND = """\
import pathlib, tomllib, zipfile
project = tomllib.loads(pathlib.Path("pyproject.toml").read_text())["project"]
name = project["name"]

def _wheel(folder, files):
    info, wheel = f"{name}-1.0.dist-info", f"{name}-1.0-py3-none-any.whl"
    needs = "".join(f"Requires-Dist: {each}\\n" for each in project["dependencies"])
    files[f"{info}/METADATA"] = f"Metadata-Version: 2.1\\nName: {name}\\nVersion: 1.0\\n{needs}"
    files[f"{info}/WHEEL"] = "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n"
    files[f"{info}/RECORD"] = "".join(f"{each},,\\n" for each in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(f"{folder}/{wheel}", "w") as file:
        for each, text in files.items():
            file.writestr(each, text)
    return wheel

def build_wheel(folder, *_, **__):
    return _wheel(folder, {f"{name}.py": pathlib.Path(f"src/{name}.py").read_text()})

def build_editable(folder, *_, **__):
    return _wheel(folder, {f"{name}.pth": f"{pathlib.Path('src').resolve()}\\n"})
"""


def project(folder, name, value="first", dependencies=()):
    (folder / "src").mkdir(parents=True, exist_ok=True)
    (folder / "src" / f"{name}.py").write_text(f"VALUE = {value!r}\n")
    (folder / "backend.py").write_text(_BACKEND)
    (folder / "pyproject.toml").write_text(
        f'[project]\nname = "{name}"\nversion = "1.0"\ndependencies = {list(dependencies)}\n'
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    )
    return folder


# What jobs do to their environments. Each line changes or removes `greeter`.
MEDDLING = """
    set -e
    module=$(python -c 'import greeter; print(greeter.__file__)')
    value() { python -c 'import greeter; print(greeter.VALUE)'; }
    chmod -R u+w "$(dirname "$module")/" && echo 'VALUE = "edited"' >> "$module" && value
    $PIP --python "$VIRTUAL_ENV/bin/python" -q install --no-index greeter-2.0*.whl && value
    uv -q pip install --offline --no-cache greeter-3.0*.whl && value
    echo 'echo broken' > "$VIRTUAL_ENV/bin/greet"
    $PIP --python "$VIRTUAL_ENV/bin/python" -q uninstall -y greeter
    chmod u+w vocab data/a.txt && echo edited | tee vocab > data/a.txt
"""
READING = """
    greet > /dev/null && python -c 'import greeter; print(greeter.VALUE)' && cat vocab data/a.txt
"""


def meddling_job(cluster, venv, files, archives):
    """Return the file of a job that runs MEDDLING, and so prints "edited", "pip" and "uv"."""
    runtime = {"venv": str(venv), "files": {"vocab": files}, "archives": {"data": archives}}
    env = {"PIP": f"{sys.executable} -m pip", "PATH": f"{BIN}:{os.defpath}"}
    file = cluster.job_file(MEDDLING, runtime=runtime, env=env | {"PIP_ROOT_USER_ACTION": "ignore"})
    wheel(file.parent, version="2.0", value="pip")
    wheel(file.parent, version="3.0", value="uv")
    return file


def uv_job(cluster):
    """Return a job file in a project that `uv sync` has installed. It prints "first first"."""
    command = "uv run python -c 'import greeter, mine; print(greeter.VALUE, mine.VALUE)'"
    env = {"UV_OFFLINE": "1", "UV_NO_CACHE": "1", "PATH": f"{BIN}:{os.defpath}"}
    file = cluster.job_file(command, runtime={"venv": ".venv"}, env=env)
    project(file.parent, "mine", dependencies=["greeter"])
    (wheels := file.parent.with_name(f"{file.parent.name}-wheels")).mkdir()
    wheel(wheels)
    sync = [BIN / "uv", "-q", "sync", "--no-cache", "--no-index", "--find-links", wheels]
    subprocess.run([*sync, "--python", sys.executable], cwd=file.parent, check=True)
    shutil.rmtree(wheels)
    return file
