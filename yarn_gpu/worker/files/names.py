"""What a file's name says about how programs write it."""

import re

from yarn_gpu.storage.entries import printable

_LOG = re.compile(
    r"\.(log|out|err|csv|tsv|jsonl|ndjson|wandb|lock|pid)$|tfevents"
    r"|(^|[-_.])(logs?|stdout|stderr)([-_.\d]*|[-_.].*\.txt|[-_.\d]*\.txt)$",
    re.IGNORECASE,
)
_LOG_FOLDER = re.compile(r"/(wandb|mlruns|\.neptune|\.aim)/")
_DATABASE = re.compile(r"\.(db|sqlite3?|mdb)(-wal|-shm|-journal)?$", re.IGNORECASE)
_WEIGHTS = re.compile(
    r"\.(pt|pth|ckpt|bin|safetensors|distcp|npz|npy|pkl|pickle|keras|h5|msgpack|tar)$",
    re.IGNORECASE,
)
_TEMPORARY = re.compile(
    r"(^|[-_.])(tmp|temp)($|[-_.\d])|^\.?tmp\w{6,}|\.(part|partial|incomplete|new)$|~$",
    re.IGNORECASE,
)
_SAVE = r"checkpoint|ckpt|chkpt|snap|snapshot|save"
# A folder such as model_2 is more often a whole run than a save.
_NUMBERED_FOLDER = re.compile(
    rf"({_SAVE}|step|epoch|iter|iteration)[-_=.]?\d+($|[-_.=])", re.IGNORECASE
)
_NUMBERED_FILE = re.compile(r"(model|state)[-_=.]?\d+($|[-_.=])", re.IGNORECASE)
_HOLDS_SAVES = re.compile(_SAVE, re.IGNORECASE)
_REPORT = re.compile(r"eval|metric|result|score|sample|predict|best|readme", re.IGNORECASE)
_SHARD = re.compile(r"shard|rank|part|-of-|distcp", re.IGNORECASE)
_NUMBER = re.compile(r"\d+")


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


def shown(path: str) -> str:
    """A kept path as a message names it."""
    top, _, rest = path.partition("/")
    return printable(rest)[:300] or f"The {top} folder"


def is_log(path: str) -> bool:
    """Whether the file grows while the program runs, and is usable at any length."""
    return bool(_LOG.search(name_of(path)) or _LOG_FOLDER.search(path))


def is_database(path: str) -> bool:
    """Whether the file stays open, and recovers from whatever state a crash leaves it in."""
    return bool(_DATABASE.search(path))


def is_weights(path: str) -> bool:
    return bool(_WEIGHTS.search(path))


def is_temporary(name: str) -> bool:
    """Whether the file gets its real name only once it is complete."""
    return bool(_TEMPORARY.search(name))


def is_numbered_save(name: str, *, is_folder: bool = False) -> bool:
    """Whether the name is like checkpoint-500, of which each save makes another."""
    return bool(_NUMBERED_FOLDER.search(name) or (not is_folder and _NUMBERED_FILE.search(name)))


def holds_saves(folder_name: str) -> bool:
    return bool(_HOLDS_SAVES.search(folder_name))


def is_report(path: str) -> bool:
    """Whether programs add such a file to only some saves, and do not need it to resume."""
    return is_log(path) or bool(_REPORT.search(name_of(path)))


def is_shard(path: str) -> bool:
    """Whether the file's number says which part of a save it is, and not which save."""
    return bool(_SHARD.search(name_of(path)))


def without_numbers(path: str) -> str:
    return _NUMBER.sub("#", path)


def numbers_in(name: str) -> list[int]:
    return [int(number) for number in _NUMBER.findall(name)]
