"""Copies a cached environment into a container, and rewrites the paths in it to its new folder."""

import ast
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from yarn_gpu.bundles.environment import base_python, copying, layout
from yarn_gpu.errors import BadInputError

# pip and uv write a plain shebang, or one through the shell if the path is long or has a space.
_SHEBANG = re.compile(
    rb"#! ?\S*/python[0-9.t]*(?P<flags>( +-\S+)*) *\n"
    rb"|#!/bin/sh\n'''exec' [^\n]*python[0-9.t]*['\"]?(?P<sh_flags>( +-\S+)*)"
    rb" \"\$0\" \"\$@\"\n' '''\n"
)
_HEAD_BYTES = 8192
_PREFIX_RECORDS = re.compile(r"^_prefix_records = (\[$.*?^\])", re.MULTILINE | re.DOTALL)


def relocate(source: Path, prefix: Path, kind: str, workdir: Path, env: Mapping[str, str]) -> None:
    layout.check_wheels(source, layout.this_platform())
    for editable in layout.editables(source):
        marks = (layout.WORKDIR_MARK, layout.ENVIRONMENT_MARK)
        if not (editable.source.startswith(marks) or layout.is_ours(editable)):
            raise BadInputError(
                f"{editable.name} is an editable install of {editable.source}, which was not "
                "shipped with it. Install it without -e, or submit the environment's folder"
            )
    marks_to_paths = {layout.WORKDIR_MARK: str(workdir), layout.ENVIRONMENT_MARK: str(prefix)}
    rewritten = layout.rewritten_path_files(source, marks_to_paths)
    if kind == "venv":
        python = base_python.provide(source, layout.brought_python(prefix), env)
        copying.copy_environment(source, prefix)
        _adopt_python(source, prefix, python)
    else:
        with_prefix = _files_with_prefix(source)
        copying.copy_environment(source, prefix)
        _conda_unpack(source, prefix, with_prefix)
    for name, content in rewritten.items():
        _replace(prefix, name, content)


def _replace(prefix: Path, name: str, content: bytes) -> None:
    """Replace a file without following a link, which would change the cache for every other job."""
    path = prefix / name
    if not path.parent.resolve().is_relative_to(prefix.resolve()):
        raise BadInputError(f"its file {name[:200]!r} is outside it")
    path.unlink(missing_ok=True)
    path.write_bytes(content)
    path.chmod(0o755)


def _adopt_python(source: Path, prefix: Path, python: Path) -> None:
    if (prefix / "bin").is_symlink():
        raise BadInputError("its bin is a symlink. Make it a real folder")
    version = layout.python_version(source)
    for path in list((prefix / "bin").iterdir()):
        if layout.INTERPRETER.fullmatch(path.name) or path.name.lower().startswith("activate"):
            path.unlink()
        elif path.is_file() and not path.is_symlink():
            _adopt_script(prefix, path, version)
    for name in ("python", "python3", f"python{version}"):
        (prefix / "bin" / name).symlink_to(python)
    system = layout.settings(source).get("include-system-site-packages", "false")
    settings = f"home = {python.parent}\ninclude-system-site-packages = {system}\n"
    _replace(prefix, "pyvenv.cfg", os.fsencode(f"{settings}version = {version}\n"))
    # On Red Hat's systems, virtualenv and Poetry keep compiled packages where only Red Hat's Python
    # looks.
    packages = f"python{version}/site-packages"
    if (prefix / "lib64" / packages).is_dir() and not (prefix / "lib64").is_symlink():
        line = f"import site, sys; site.addsitedir(sys.prefix + {f'/lib64/{packages}'!r})\n"
        _replace(prefix, f"lib/{packages}/yarn-gpu-lib64.pth", line.encode())
    activate = f'export VIRTUAL_ENV={shlex.quote(str(prefix))}\nPATH="$VIRTUAL_ENV/bin:$PATH"\n'
    _replace(prefix, "bin/activate", os.fsencode(activate))


def _adopt_script(prefix: Path, path: Path, version: str) -> None:
    with path.open("rb") as file:
        shebang = _SHEBANG.match(file.read(_HEAD_BYTES))
    if shebang:
        # Python is found on PATH, because a container's folder is often too long for a shebang.
        flags = shebang["flags"] or shebang["sh_flags"] or b""
        env_command = b"#!/usr/bin/env -S" if flags else b"#!/usr/bin/env"
        line = b"%s python%s%s\n" % (env_command, version.encode(), flags)
        _replace(prefix, f"bin/{path.name}", line + path.read_bytes()[shebang.end() :])


def _files_with_prefix(source: Path) -> list[str]:
    found = _PREFIX_RECORDS.search((source / layout.CONDA_UNPACK).read_text(errors="replace"))
    try:
        records = ast.literal_eval(found[1] if found else "")
        return [str(PurePosixPath(record[0])) for record in records]
    except (SyntaxError, ValueError, TypeError, IndexError):
        raise BadInputError("its bin/conda-unpack is not conda-pack's. Pack it again") from None


def _conda_unpack(source: Path, prefix: Path, with_prefix: list[str]) -> None:
    # conda-unpack writes to these, and a large one may be a link into the cache.
    for name in with_prefix:
        _replace(prefix, name, (source / name).read_bytes())
    # The worker's Python runs it, because it rewrites libraries that the environment's would load.
    command = [sys.executable, "-E", "-S", "-B", str(prefix / layout.CONDA_UNPACK)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        if "negative padding" in said:
            said = f"conda leaves 255 characters for its folder, and {prefix} is longer"
        raise BadInputError(f"conda-unpack failed: {said}")
