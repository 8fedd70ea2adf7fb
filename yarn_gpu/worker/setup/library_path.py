"""Puts `yarn_gpu.training`, and nothing else of ours, on a job's Python path."""

from pathlib import Path

from yarn_gpu import training

# The job may have its own copy of yarn-gpu. Everything but `training` should come from that one.
_PACKAGE = """\
import os, pkgutil
__path__ = pkgutil.extend_path(__path__, __name__)
for _other in __path__[1:2]:
    with open(os.path.join(_other, "__init__.py")) as _file:
        exec(_file.read())
"""


def install_library(folder: Path) -> None:
    package = folder / "yarn_gpu"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text(_PACKAGE)
    (package / "training").symlink_to(Path(training.__file__).absolute().parent)
