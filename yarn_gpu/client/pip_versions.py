"""Tells whether something that pip installs from has changed: a file, a folder or a URL."""

import hashlib
import http.client
import os
import re
import stat
import subprocess
import urllib.request
from base64 import b64encode
from collections.abc import Iterator
from urllib.parse import unquote, urlsplit, urlunsplit

from yarn_gpu.base.files import home

_TIMEOUT_S = 15
# Small files are compared by content, because a build may write the same content again. Larger or
# further files are not read, because a project's folder may hold a data set.
_MAX_READ_BYTES = 1 << 20
_MAX_READ_FILES = 10_000
_BUILD_PRODUCT = re.compile(r"(build|dist)$|(.*/)?(__pycache__|\.[^/]*|[^/]*\.egg-info)$")
_NOT_SOURCES = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")
# An editable install reads its modules from the snapshot, so only these files make it stale.
_BUILD_INPUT = re.compile(
    r"(pyproject\.toml|setup\.(py|cfg)|VERSION(\.txt)?|MANIFEST\.in|Cargo\.(toml|lock))$"
    r"|.*requirements.*\.(txt|in)$"
    r"|.*(\.(c|cc|cpp|cxx|cu|cuh|h|hpp|pyx|pxd|rs|f|f90|cmake)|CMakeLists\.txt|meson\.build)$"
)
_PACKAGE = re.compile(r"(src/)?[^/]+/__init__\.py$")
# For each use of a folder, this matches the files whose changes matter.
_READ = {
    "source": re.compile(""),
    "editable": _BUILD_INPUT,
    "links": re.compile(r".*\.(whl|zip|tar|tgz|tbz|txz|tlz|tar\.\w+|html?)$", re.IGNORECASE),
}


def version_of(source: str, use: str = "source") -> str | None:
    """Return a text that changes whenever `source` does, or None for an unreachable URL."""
    if source.startswith("git+"):
        return _commit(source.removeprefix("git+"))
    if source.startswith(("http://", "https://")):
        return _download(source)
    if not os.path.isdir(source):
        return _file(source, may_read=True)
    digest = hashlib.sha256()
    count = 0
    for name in files_in(source):
        if _READ[use].match(name):
            count += 1
            version = _file(f"{source}/{name}", may_read=count <= _MAX_READ_FILES)
            digest.update(ascii((name, version)).encode())
        elif use == "editable" and _PACKAGE.match(name):
            digest.update(ascii(name).encode())
    return digest.hexdigest()


def files_in(top: str) -> Iterator[str]:
    """Yield a project's files in a fixed order, without build products and caches."""
    seen = {os.path.realpath(home()), os.path.realpath(top)}
    for folder, folders, files in os.walk(top, followlinks=True):
        prefix = os.path.join(folder, "").removeprefix(os.path.join(top, ""))
        wanted = []
        for name in sorted(folders):
            real = os.path.realpath(f"{folder}/{name}")
            is_source = not any(os.path.exists(f"{real}/{mark}") for mark in _NOT_SOURCES)
            if is_source and real not in seen and not _BUILD_PRODUCT.match(prefix + name):
                seen.add(real)
                wanted.append(name)
        folders[:] = wanted
        yield from (prefix + name for name in sorted(files))


def _file(path: str, *, may_read: bool) -> str:
    try:
        status = os.stat(path)
        if may_read and stat.S_ISREG(status.st_mode) and status.st_size <= _MAX_READ_BYTES:
            with open(path, "rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return "unreadable"
    # Unlike the time of modification, the time of change cannot be set back by a copy.
    return f"{status.st_size} {status.st_ctime_ns}"


def _commit(url: str) -> str | None:
    """Return the commit that a git URL's branch or tag points at."""
    parts = urlsplit(url)
    path, _, revision = parts.path.rpartition("@") if "@" in parts.path else (parts.path, "", "")
    if re.fullmatch(r"[0-9a-f]{40}", revision):
        return revision
    repository = f"{parts.scheme}://{parts.netloc}{path}"
    try:
        return subprocess.run(
            ["git", "ls-remote", "--", repository, revision or "HEAD"],
            env={**os.environ, "GIT_TERMINAL_PROMPT": "0"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT_S,
            check=True,
        ).stdout.decode(errors="replace")
    except (OSError, subprocess.SubprocessError):
        return None


def _download(url: str) -> str | None:
    """Return a digest of a URL's content, or for a large file of its start and its headers."""
    parts = urlsplit(url)
    if re.search(r"(^|&)(sha\d+|md5)=", parts.fragment):
        return parts.fragment
    request = urllib.request.Request(
        urlunsplit(parts._replace(netloc=parts.netloc.rpartition("@")[2], fragment=""))
    )
    if parts.username:
        login = unquote(f"{parts.username}:{parts.password or ''}").encode()
        request.add_unredirected_header("Authorization", f"Basic {b64encode(login).decode()}")
    try:
        with urllib.request.urlopen(request, timeout=_TIMEOUT_S) as response:
            start = response.read(_MAX_READ_BYTES)
            is_whole = len(start) < _MAX_READ_BYTES
            names = () if is_whole else ("ETag", "Last-Modified", "Content-Length")
            said = [response.headers[name] for name in names]
            if response.headers.get_content_type() == "text/html" and b"href" in start:
                # The rest of a page may differ each time that it is served.
                start = b" ".join(re.findall(rb"""href=["']?([^"'\s>?]+)""", start))
    except (OSError, ValueError, http.client.HTTPException):
        return None
    return hashlib.sha256(ascii(said).encode() + start).hexdigest()
