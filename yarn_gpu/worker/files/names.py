"""What a file's name says about how programs write it."""

import re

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
_TEMPORARY = re.compile(r"(^|[-_.])(tmp|temp)|\.(part|partial|incomplete|new)$|~$", re.IGNORECASE)
_NUMBERED_SAVE = re.compile(
    r"(checkpoint|ckpt|chkpt|snap|snapshot|save|state|step|epoch|iter|iteration|model)[-_=.]?\d",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"\d+")


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


def is_log(path: str) -> bool:
    """It grows while the program runs, and is usable at any length."""
    return bool(_LOG.search(name_of(path)) or _LOG_FOLDER.search(path))


def is_database(path: str) -> bool:
    """It stays open, and recovers from whatever state a crash leaves it in."""
    return bool(_DATABASE.search(path))


def is_weights(path: str) -> bool:
    return bool(_WEIGHTS.search(path))


def is_temporary(name: str) -> bool:
    """It gets its real name once it is complete."""
    return bool(_TEMPORARY.search(name)) and "templ" not in name.lower()


def is_numbered_save(name: str) -> bool:
    """Such as checkpoint-500. Each save makes another, and leaves the earlier ones alone."""
    return bool(_NUMBERED_SAVE.search(name))


def without_numbers(path: str) -> str:
    return _NUMBER.sub("#", path)


def numbers_in(name: str) -> list[int]:
    return [int(number) for number in _NUMBER.findall(name)]
