"""Finds what pip would read for a requirements file, apart from a package index.

It refuses nothing: pip is the judge of what is valid.
"""

import configparser
import contextlib
import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from yarn_gpu.base.text import decode

_OPTIONS = {
    "requirement": "-r",
    "constraint": "-c",
    "editable": "-e",
    "find-links": "-f",
    "index-url": "-i",
    "extra-index-url": None,
    "build-constraint": None,
}
_INCLUDES = ("requirement", "constraint", "build-constraint")
# Settings that have no bearing on what is installed.
_IRRELEVANT_SETTING = re.compile(
    r"timeout|retries|cert|proxy|cache|log|quiet|verbose|progress|color|version-check|root-user"
    r"|require-v|no-input|keyring|trusted-host|^(target|prefix|user|root|report)$"
)
_ARCHIVE = re.compile(r"\.(whl|zip|tar|tgz|tbz|txz|tlz|tar\.\w+)$", re.IGNORECASE)
_URL = re.compile(r"[a-z][a-z0-9+]*://|file:", re.IGNORECASE)
_LOGIN = re.compile(r"(?<=://)[^/\s]*@")


@dataclass
class PipInputs:
    """Everything outside a package index that decides what pip installs."""

    # The lines of the requirements files, with variables filled in.
    lines: list[str] = field(default_factory=list)
    settings: list[tuple[str, str]] = field(default_factory=list)
    # Paths and URLs of archives, projects, repositories and remote requirements files.
    sources: set[str] = field(default_factory=set)
    # Paths and URLs where pip looks for archives.
    links: set[str] = field(default_factory=set)
    # The folders of editable installs.
    editables: set[str] = field(default_factory=set)


def pip_inputs(file: Path) -> PipInputs:
    """Find the inputs of a requirements file, for a pip that runs in the file's folder."""
    reader = _Reader(file.parent)
    reader.include(file)
    for name, value in _settings():
        reader.found.settings.append((name, without_logins(value)))
        for word in value.split() if name in _OPTIONS else ():
            reader.option(name, word, file.parent)
    return reader.found


def without_logins(text: str) -> str:
    """Remove logins from URLs. A token may be renewed daily without changing what is installed."""
    return _LOGIN.sub("", text)


def as_source(text: str, folder: Path) -> str:
    """Return an absolute path, or the text itself if it is a URL of something other than a file."""
    if text.lower().startswith("file:"):
        text = unquote(urlsplit(text).path)
    return text if _URL.match(text) else os.path.realpath(folder / os.path.expanduser(text))


class _Reader:
    """Collects the inputs of a requirements file, and of the files that it includes."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._seen: set[str] = set()
        self.found = PipInputs()

    def include(self, file: Path) -> None:
        if (real := os.path.realpath(file)) in self._seen:
            return
        self._seen.add(real)
        for line in _lines(file.read_bytes()):
            self.found.lines.append(without_logins(line))
            requirement, *options = re.split(r"(?:^|\s+)(?=-)", line, maxsplit=1)
            if requirement:
                self._requirement(requirement, editable=False)
            for name, value in _options("".join(options)):
                self.option(name, value, file.parent)

    def option(self, name: str, value: str, beside: Path) -> None:
        """`beside` is the folder of the file that has the option."""
        source = as_source(value, beside)
        if name == "editable":
            self._requirement(value, editable=True)
        elif not os.path.isabs(source):
            if not name.endswith("index-url"):
                (self.found.sources if name in _INCLUDES else self.found.links).add(source)
        elif name in _INCLUDES:
            self.include(Path(source) if _URL.match(value) else beside / value)
        else:
            self.found.links |= {source, as_source(value, self._folder)}

    def _requirement(self, text: str, *, editable: bool) -> None:
        text = re.sub(r"^[\w.-]+\s*(\[[^]]*\])?\s*@\s*", "", text)
        is_url = bool(_URL.match(text))
        text = re.split(r"\s;|;\s" if is_url else ";", text)[0].strip()
        text = re.sub(r"\s*\[[^]]*\]$", "", text)
        if editable or is_url or "/" in text or text.startswith(".") or _ARCHIVE.search(text):
            source = as_source(text, self._folder)
            is_folder = editable and os.path.isabs(source)
            (self.found.editables if is_folder else self.found.sources).add(source)


def _lines(content: bytes) -> Iterator[str]:
    text = decode(content, "replace")
    # pip lets a comment in the first two lines declare the encoding.
    if declared := re.match(rb"(?:.*\n)??#.*coding[:=]\s*([-\w.]+)", content):
        with contextlib.suppress(LookupError):
            text = content.decode(declared[1].decode(), "replace")
    # A comment that ends in a backslash does not go on in the next line.
    written = (line for line in text.splitlines() if not line.lstrip().startswith("#"))
    for joined in "\n".join([*written, ""]).replace("\\\n", "").splitlines():
        if line := re.sub(r"(^|\s)#.*", "", joined).strip():
            yield re.sub(r"\$\{([A-Z0-9_]+)\}", lambda use: os.environ.get(use[1]) or use[0], line)


def _options(text: str) -> Iterator[tuple[str, str]]:
    """Yield the options in `_OPTIONS` by their full names. pip accepts any unique prefix."""
    try:
        words = iter(shlex.split(text))
    except ValueError:
        return
    for word in words:
        flag, _, value = word.partition("=") if word.startswith("--") else (word[:2], "", word[2:])
        for name, short in _OPTIONS.items():
            if flag == short or (len(flag) > 2 and f"--{name}".startswith(flag)):
                yield name, value or next(words, "")
                break


def _settings() -> list[tuple[str, str]]:
    """Return pip's settings from its files and variables, including overridden ones."""
    found = []
    for path in _configuration_files():
        parser = configparser.RawConfigParser()
        with contextlib.suppress(configparser.Error, UnicodeError):
            parser.read(path)
            sections = filter(parser.has_section, ("global", "install"))
            found += [pair for section in sections for pair in sorted(parser.items(section))]
    variables = sorted(pair for pair in os.environ.items() if pair[0].startswith("PIP_"))
    found += [(name.removeprefix("PIP_"), value) for name, value in variables]
    named = ((name.lower().replace("_", "-").removeprefix("--"), value) for name, value in found)
    return [(name, value) for name, value in named if not _IRRELEVANT_SETTING.search(name)]


def _configuration_files() -> list[str]:
    if (chosen := os.environ.get("PIP_CONFIG_FILE", "")) == os.devnull:
        return []
    folders = [
        *(os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":"),
        "/Library/Application Support",
        "~/Library/Application Support",
        os.environ.get("XDG_CONFIG_HOME") or "~/.config",
    ]
    paths = ["/etc/pip.conf", "~/.pip/pip.conf", *(f"{folder}/pip/pip.conf" for folder in folders)]
    return [*map(os.path.expanduser, paths), chosen]
