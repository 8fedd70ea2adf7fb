"""Reads facts about a virtualenv or a conda environment from its files."""

import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from yarn_gpu.errors import BadInputError

# In a packed environment, these stand for the submitter's two folders in the files that
# `path_files` lists. They are part of a stored format.
WORKDIR_MARK = "/@YARN_GPU_WORKDIR@"
ENVIRONMENT_MARK = "/@YARN_GPU_ENVIRONMENT@"
CONDA_UNPACK = "bin/conda-unpack"
# A virtualenv's links to the Python that made it.
INTERPRETER = re.compile(r"python([0-9](\.[0-9]+t?)?)?|\U0001d70bthon")

_MARKS = {"venv": "pyvenv.cfg", "conda": "conda-meta"}
_NOUNS = {"venv": "a virtualenv", "conda": "a conda environment"}
_PATH_FILE = re.compile(r".*\.(pth|egg-link)|(__editable__.*|_editable_impl_.*|_.*_editable)\.py")
_WHEEL_PLATFORM = re.compile(
    r"^Tag: \S+-(?:many|musl)?(linux|macosx|win)(?:[0-9]+)?(?:_[0-9]+_[0-9]+)?_(\w+)", re.MULTILINE
)


class Editable(NamedTuple):
    """A package that was installed with `pip install -e`, and its source folder."""

    name: str
    source: str


def find_root(folder: Path, kind: str) -> Path:
    """Return `folder`, or the only folder in it, which is what `tar czf env.tgz .venv` leaves."""
    inside = [path for path in folder.iterdir() if not path.name.startswith(("._", "__MACOSX"))]
    nested = len(inside) == 1 and not inside[0].is_symlink() and (inside[0] / "bin").is_dir()
    root = inside[0] if nested else folder
    check_kind(root, kind)
    if kind == "conda" and not (root / CONDA_UNPACK).is_file():
        raise BadInputError(
            "it cannot be moved, since it has no bin/conda-unpack. Make the archive with "
            "conda-pack, without --dest-prefix, or name the environment's folder"
        )
    return root


def check_kind(root: Path, kind: str) -> None:
    found = [each for each, mark in _MARKS.items() if (root / mark).exists()]
    if found and kind not in found:
        raise BadInputError(f"it is {_NOUNS[found[0]]}. Name it under `{found[0]}`")
    if not found:
        raise BadInputError(f"it is not {_NOUNS[kind]}, since it has no {_MARKS[kind]}")
    if kind == "venv" and not (site_packages(root) and (root / "bin").is_dir()):
        raise BadInputError("it lacks bin or lib/python*/site-packages. Make it again, on Linux")


def settings(root: Path) -> dict[str, str]:
    """Return the settings in a virtualenv's pyvenv.cfg."""
    lines = (root / "pyvenv.cfg").read_text(errors="replace").splitlines()
    pairs = (line.partition("=") for line in lines)
    return {key.strip(): value.strip() for key, _, value in pairs}


def site_packages(root: Path) -> Path | None:
    # conda links lib/python3.1 to lib/python3.11, and an upgraded virtualenv keeps its old folder.
    found = [p for p in sorted(root.glob("lib/python*/site-packages")) if not p.parent.is_symlink()]
    if len(found) > 1 and (root / "pyvenv.cfg").is_file():
        said = settings(root)
        version = said.get("version") or said.get("version_info", "")
        found.sort(key=lambda path: f"python{version}.".startswith(f"{path.parent.name}."))
    return found[-1] if found else None


def python_version(root: Path) -> str:
    """Return a version such as 3.11 or 3.13t, or "" for an environment with no Python."""
    site = site_packages(root)
    return site.parent.name.removeprefix("python") if site else ""


def brought_python(prefix: Path) -> Path:
    """Return the folder for the Python of a container's virtualenv, in case the node has none."""
    return prefix.with_name(f"{prefix.name}-python")


def path_files(root: Path) -> list[Path]:
    """Return the files that tell Python of packages outside site-packages."""
    site = site_packages(root)
    if site is None:
        return []
    names = os.listdir(site)
    found = [name for name in names if _PATH_FILE.fullmatch(name)]
    found += [f"{name}/direct_url.json" for name in names if name.endswith(".dist-info")]
    return sorted(site / name for name in found if os.path.isfile(f"{site}/{name}"))


def editables(root: Path) -> Iterator[Editable]:
    for path in path_files(root):
        if path.suffix == ".egg-link":
            source = os.fsdecode(path.read_bytes()).partition("\n")[0].strip()
            yield Editable(path.stem, os.path.join(path.parent, source))
        elif path.name == "direct_url.json" and (source := _editable_source(path)):
            yield Editable(path.parent.name.partition("-")[0], source)


def import_folders(root: Path) -> list[str]:
    """Return the real paths of the folders that the editable installs import from."""
    found = []
    for path in path_files(root):
        text = os.fsdecode(path.read_bytes())
        if path.suffix == ".pth":
            found += [line.rstrip() for line in text.splitlines() if line.startswith("/")]
        elif mapping := re.search(r"^MAPPING\b.*", text, re.MULTILINE):
            # setuptools names each top-level package or module here.
            for name, source in re.findall(r"'(\w+)': '(/[^']*)'", mapping[0]):
                if os.path.basename(source) == name:
                    found.append(os.path.dirname(source))
    return list(dict.fromkeys(map(os.path.realpath, found)))


def _editable_source(path: Path) -> str:
    try:
        origin = json.loads(path.read_bytes())
        return unquote(urlsplit(origin["url"]).path) if origin["dir_info"]["editable"] else ""
    except (ValueError, KeyError, TypeError):
        return ""


def is_ours(editable: Editable) -> bool:
    """Return whether this is yarn-gpu itself, which workers supply and so need not be shipped."""
    return editable.name.lower().replace("-", "_") == "yarn_gpu"


def this_python_version() -> str:
    threading = "t" if "t" in sys.abiflags else ""
    return f"{sys.version_info.major}.{sys.version_info.minor}{threading}"


def this_platform() -> str:
    return f"{sys.platform} {os.uname().machine}"


def check_wheels(root: Path, platform: str) -> None:
    site = site_packages(root)
    system, machine = platform.replace("darwin", "macosx").split()
    for path in sorted(site.glob("*.dist-info/WHEEL")) if site else ():
        tags = _WHEEL_PLATFORM.findall(path.read_text(errors="replace"))
        if tags and not {(system, machine), (system, "universal2")} & set(tags):
            raise BadInputError(
                f"its package {path.parent.name.partition('-')[0]} is built for "
                f"{' '.join(tags[0])}, but the nodes are {platform}. Make the environment on a "
                "machine like them"
            )


def rewritten_path_files(root: Path, replacements: dict[str, str]) -> dict[str, bytes]:
    """Return the new content, by name, of each of the `path_files` that the replacements change."""
    rewritten = {}
    for path in path_files(root):
        before = path.read_bytes()
        if (after := with_paths_replaced(before, replacements)) != before:
            rewritten[path.relative_to(root).as_posix()] = after
    return rewritten


def with_paths_replaced(content: bytes, replacements: dict[str, str]) -> bytes:
    """Replace folders' paths in `content`. Only whole folder names match, the deepest first."""
    table = {os.fsencode(old): os.fsencode(new) for old, new in replacements.items()}
    olds = b"|".join(map(re.escape, sorted(table, key=len, reverse=True)))
    pattern = rb"(?:(?<![\w./-])|(?<=file://))(" + olds + rb")(?=[/'\"\r\n]|\Z)"
    return re.sub(pattern, lambda match: table[match[1]], content)
