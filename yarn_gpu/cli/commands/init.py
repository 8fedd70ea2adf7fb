import json
import os
import shlex
from collections.abc import Mapping
from pathlib import Path

import click

from yarn_gpu.base import output
from yarn_gpu.cli import options
from yarn_gpu.errors import BadInputError
from yarn_gpu.spec.schema import job_schema

_STARTERS = Path(__file__).parent.with_name("starters")
# The first line of each starter's job.yaml names this file.
_SCHEMA = "job.schema.json"


@click.command("init")
@click.argument("folder", default=".", type=click.Path(path_type=Path, file_okay=False))
@click.option("--example", is_flag=True, help="A job that trains at once, with only Python.")
@options.as_json
def command(folder: Path, example: bool, as_json: bool) -> None:
    """Write a commented job.yaml in FOLDER, by default this one. No file is replaced."""
    starter = _STARTERS / ("example" if example else "blank")
    names = ("job.yaml", "train.py") if example else ("job.yaml",)
    files = {folder / name: (starter / name).read_bytes() for name in names}
    if taken := [str(path) for path in files if os.path.lexists(path)]:
        raise BadInputError(
            f"There is already a {' and a '.join(taken)}, so nothing was written. "
            "Name a new folder.",
            reason="FILE_EXISTS",
        )
    if not os.path.lexists(folder / _SCHEMA):
        files[folder / _SCHEMA] = json.dumps(job_schema(), indent=2).encode() + b"\n"
    folder.mkdir(parents=True, exist_ok=True)
    _create_all(files)
    if as_json:
        output.json_document({"files": [str(path) for path in files]})
        return
    output.show(map(str, files))
    submit = f"yarn-gpu submit {shlex.quote(str(folder / 'job.yaml'))} --follow"
    output.note(f"{'Run it' if example else 'Set its command, then run it'} with: {submit}")


def _create_all(files: Mapping[Path, bytes]) -> None:
    """Create all the files or none, so that a second try after a full disk is not refused."""
    made = []
    try:
        for path, content in files.items():
            with path.open("xb") as file:
                made.append(path)
                file.write(content)
    except BaseException:
        for path in made:
            path.unlink()
        raise
