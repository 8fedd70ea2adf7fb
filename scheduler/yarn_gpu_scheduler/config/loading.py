"""Reads the configuration file, and finds the files that it names."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote

import msgspec

from yarn_gpu.base.yamlfile.convert import convert
from yarn_gpu.base.yamlfile.fields import join_key
from yarn_gpu.base.yamlfile.nodes import Entries, Items, Node, located
from yarn_gpu.errors import BadInputError
from yarn_gpu_scheduler.config.file import Config

_Section = TypeVar("_Section", bound=msgspec.Struct)

_PASSWORD = re.compile(
    r"""
    postgres(ql)?://  # YAML may have split the URL at a comma or a hash sign in its password.
    | password\s*=
    | (://|^(?!unix:)) [^/:\[]* : (?!//|[0-9]+/) .*@  # USER:PASSWORD@, but not HOST:PORT/PATH@
    """,
    re.IGNORECASE | re.VERBOSE,
)
_REST_OF_A_LOGIN = re.compile(r"(?<=://)\S+|(?<=password=)\S+|(?<=:)[^\s/]+(?=@)")
_MISPLACED = "looks like a password or a database's URL, which belongs only in state_url."


def load_config(path: Path) -> Config:
    """Read the file, and make its paths absolute. A relative path starts at the file's folder."""
    config = _read(path)

    def absolute(name: str) -> str:
        return name if "://" in name else str((path.parent / Path(name).expanduser()).absolute())

    job_root = config.job_root and absolute(config.job_root)
    return msgspec.structs.replace(
        _with_files(config, absolute),
        state_dir=absolute(config.state_dir),
        job_root=job_root,
        checkpoint_roots=tuple(map(absolute, config.checkpoint_roots)),
    )


def _read(path: Path) -> Config:
    # PyYAML is slow to import, and a personal scheduler reads no file.
    from yarn_gpu.base.yamlfile.parse import parse_file

    try:
        root = parse_file(path)
    except BadInputError as error:
        # A syntax error names the key that it is under, which may be a pasted URL.
        raise BadInputError(_REST_OF_A_LOGIN.sub("***", str(error))) from None
    _refuse_misplaced_passwords(root, "")
    return convert(root, Config)


def _refuse_misplaced_passwords(node: Node, key: str) -> None:
    """Keep a password out of every key but `state_url`, whose value no message quotes.

    Messages quote any other key and value, both when it is checked and when it is used.
    """
    if isinstance(node, Entries):
        for name, entry in node.entries.items():
            if _PASSWORD.search(name):
                raise located(entry.where, key, f"a key here {_MISPLACED}")
            _refuse_misplaced_passwords(entry, join_key(key, name))
    elif isinstance(node, Items):
        for item in node.items:
            _refuse_misplaced_passwords(item, key)
    elif key != "state_url" and _PASSWORD.search(node.text):
        raise located(node.where, key, _MISPLACED)


def private_files(config: Config) -> list[Path]:
    """Return the files that the configuration names, and those that libpq reads for a login."""
    names: list[str] = []

    def note(name: str) -> str:
        names.append(name)
        return name

    _with_files(config, note)
    if config.state_url:
        names += map(unquote, re.findall(r"[?&](?:passfile|sslkey)=([^&]+)", config.state_url))
        names += filter(None, map(os.environ.get, ("PGPASSFILE", "PGSSLKEY", "PGSERVICEFILE")))
        names += map(os.path.expanduser, ("~/.pgpass", "~/.postgresql", "~/.pg_service.conf"))
    return list(map(Path, names))


def _with_files(section: _Section, change: Callable[[str], str]) -> _Section:
    """Apply `change` to the value of each key that ends in `_file`, in any section."""
    changes: dict[str, object] = {}
    for key, value in msgspec.structs.asdict(section).items():
        if isinstance(value, msgspec.Struct):
            changes[key] = _with_files(value, change)
        elif value and key.endswith("_file"):
            changes[key] = change(value)
    return msgspec.structs.replace(section, **changes)
