"""A site's Hadoop configuration, read as Hadoop's own clients read it."""

import getpass
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from xml.etree import ElementTree

from yarn_gpu.errors import BadInputError

FILES = ("core-site.xml", "hdfs-site.xml", "yarn-site.xml", "resource-types.xml")
SYSTEM_FOLDER = Path("/etc/hadoop/conf")
_XINCLUDE = "{http://www.w3.org/2001/XInclude}"
_VARIABLE = re.compile(r"\$\{([^{}$\s]+)\}")
_MAX_DEPTH = 20
_NEXT_STEP = (
    "Set HADOOP_CONF_DIR to the folder that holds the cluster's yarn-site.xml, or start a "
    "cluster on this machine with `yarn-gpu sandbox up`."
)


class HadoopConf:
    """The properties of a site's XML files, with includes, final values and variables applied."""

    def __init__(self, folder: Path, values: Mapping[str, str]) -> None:
        self.folder = folder
        self._values = values

    @classmethod
    def load(cls, folder: Path | None = None, files: Sequence[str] = FILES) -> "HadoopConf":
        """Read `folder`, or else the one that Hadoop's commands would use."""
        if not (folder := folder or default_folder()):
            raise BadInputError(
                "No Hadoop configuration was found through HADOOP_CONF_DIR, YARN_CONF_DIR or "
                f"HADOOP_HOME, or in {SYSTEM_FOLDER}. {_NEXT_STEP}"
            )
        folder = folder.absolute()
        paths = [folder / name for name in files if os.path.exists(folder / name)]
        if not paths:
            raise BadInputError(f"There is no Hadoop configuration in {folder}. {_NEXT_STEP}")
        values: dict[str, str] = {}
        final: set[str] = set()
        for path in paths:
            for key, value, is_final in _read(path):
                if key not in final:
                    values[key] = value
                if is_final:
                    final.add(key)
        return cls(folder, values)

    def get(self, key: str, default: str = "") -> str:
        """The value with its ${variables} filled in. Unknown variables stay as written."""
        return self._expand(self._values.get(key, default), (key,))

    def names(self) -> list[str]:
        return sorted(self._values)

    def get_list(self, key: str) -> list[str]:
        return [part.strip() for part in self.get(key).split(",") if part.strip()]

    def get_int(self, key: str, default: int) -> int:
        text = self.get(key)
        try:
            return int(text, 16 if "0x" in text.lower() else 10) if text else default
        except ValueError:
            raise self._bad(key, f"must be a whole number, not {text!r}") from None

    def get_bool(self, key: str, default: bool) -> bool:
        # Hadoop takes any other word as the default too, and we must agree with it.
        return {"true": True, "false": False}.get(self.get(key).lower(), default)

    @property
    def is_secure(self) -> bool:
        """Whether the cluster uses Kerberos."""
        return self.get("hadoop.security.authentication").lower() == "kerberos"

    @property
    def default_file_system(self) -> str:
        return self.get("fs.defaultFS").rstrip("/")

    def _expand(self, text: str, trail: tuple[str, ...]) -> str:
        def fill(match: re.Match[str]) -> str:
            name = match[1]
            if name in trail:
                raise self._bad(trail[0], f"refers to itself through ${{{name}}}")
            value = _from_system(name)
            if value is None:
                value = self._values.get(name)
            return match[0] if value is None else self._expand(value, (*trail, name))

        # A variable's name may itself hold a variable.
        while (filled := _VARIABLE.sub(fill, text)) != text:
            text = filled
        return text

    def _bad(self, key: str, problem: str) -> BadInputError:
        return BadInputError(f"In the Hadoop configuration at {self.folder}, {key} {problem}.")


def default_folder() -> Path | None:
    """The configuration folder that Hadoop's commands would use."""
    if named := os.environ.get("HADOOP_CONF_DIR") or os.environ.get("YARN_CONF_DIR"):
        return Path(named)
    home = os.environ.get("HADOOP_HOME")
    usual = [*([Path(home, "etc", "hadoop")] if home else []), SYSTEM_FOLDER]
    return next((folder for folder in usual if os.path.isdir(folder)), None)


def _from_system(name: str) -> str | None:
    """The variables that Hadoop takes from Java and the environment."""
    if name == "user.name":
        return getpass.getuser()
    if name == "user.home":
        return str(Path.home())
    if match := re.fullmatch(r"env\.(\w+)(?:(:?-)(.*))?", name):
        value = os.environ.get(match[1])
        return match[3] if value is None or (match[2] == ":-" and not value) else value
    return None


def _read(path: Path, depth: int = 0) -> Iterator[tuple[str, str, bool]]:
    """Each property's key and value, and whether it is final."""
    if depth > _MAX_DEPTH:
        raise BadInputError(f"Hadoop's {path} includes itself.")
    try:
        root = ElementTree.parse(path).getroot()
    except (OSError, ElementTree.ParseError) as error:
        raise BadInputError(f"Hadoop's {path} cannot be read: {error}") from error
    for element in root.iter():
        if element.tag == "property":
            key, value, final = (
                element.findtext(part) or element.get(part, "")
                for part in ("name", "value", "final")
            )
            if key and value:
                yield key.strip(), value.strip(), final.strip() == "true"
        elif element.tag == f"{_XINCLUDE}include":
            included = path.parent / re.sub(r"^file:(//)?", "", element.get("href", ""))
            if included.exists() or element.find(f"{_XINCLUDE}fallback") is None:
                yield from _read(included, depth + 1)
                # Its fallback is not needed, so the walk must not enter it.
                element.clear()
