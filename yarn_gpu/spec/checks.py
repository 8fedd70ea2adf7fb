"""Checks a job spec. The constructor runs these checks, so every spec has passed them."""

import numbers
import posixpath
import re
from collections.abc import Iterator, Sized
from typing import TYPE_CHECKING

import msgspec

from yarn_gpu.base.yamlfile.fields import BadKeyError, fields_by_key, key_annotations, shape_of
from yarn_gpu.spec import params
from yarn_gpu.spec.command import shell
from yarn_gpu.spec.session_terms import PTY_VARIABLE

if TYPE_CHECKING:
    from yarn_gpu.spec.model import JobSpec, ResourceRequest
    from yarn_gpu.spec.sweeps import Sweep

MAX_WORKERS = 4096
MAX_RANKS = 65_536
_MAX_INCLUDES = 200
_MAX_INCLUDE_CHARS = 1024
_MAX_TEXT_CHARS = 1024
MAX_NAME_CHARS = 128
MAX_ENTRIES = 1000  # in one list or mapping
MAX_TEXT_BYTES = 120 * 1024  # Linux refuses an argument or a variable of 128 KiB
MAX_SPEC_BYTES = 256 * 1024

# yarn-gpu sets these variables for each rank, and also all that start with YARN_GPU_.
RANK_VARIABLES = frozenset(
    {
        "RANK",
        "WORLD_SIZE",
        "LOCAL_RANK",
        "LOCAL_WORLD_SIZE",
        "NODE_RANK",
        "NNODES",
        "MASTER_ADDR",
        "MASTER_PORT",
        "CUDA_VISIBLE_DEVICES",
    }
)

# These characters could break or reorder a line of output. Zero-width joiners are allowed, because
# emoji and Persian need them.
CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
# A lone surrogate cannot be encoded as UTF-8.
SURROGATE = re.compile("[\ud800-\udfff]")

_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,127}")
_QUEUE = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
_LABEL = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,254}")
_NODE = re.compile(r"[\w.:-]{1,261}")
_FILE_SYSTEM = re.compile(r"[a-z][a-z0-9]{0,15}://[A-Za-z0-9_.:-]{1,261}/?")
_VARIABLE_RULE = "use up to 128 letters, digits and _, not starting with a digit"
NAME_RULE = "use up to 128 letters, digits and _ . -, not starting with . or -"

MAX_PATTERNS = 20
MAX_PATTERN_CHARS = 500
_MAX_SCRATCH_PATTERNS = 200
# The scheduler compiles patterns to check them, and each range beyond Latin-1 takes milliseconds.
_MAX_WIDE_RANGES = 8
_WIDE_RANGE = re.compile(r"-(?:\\?[^\x00-\xff]|\\[uUN])")


def check_resources(resources: "ResourceRequest") -> None:
    check_fields(resources)
    if (resources.min_gpus or 0) > resources.gpus:
        raise BadKeyError("min_gpus", f"{resources.min_gpus} is more than gpus, {resources.gpus}")
    model = resources.gpu_model
    if model is not None and not (model.strip() and model.isprintable() and len(model) <= 128):
        raise BadKeyError("gpu_model", "must be part of a model's name, such as A100")


def check_job(spec: "JobSpec") -> None:
    numbers_to_text(spec, "params", "env")
    check_fields(spec)
    _check_numbers(spec)
    if spec.sweep:
        # Some params may be defined only by the sweep, so this checks the sweep's first job. The
        # other jobs are checked when the sweep is expanded.
        spec.with_params(next(spec.sweep.points()))
        _check_swept_names(spec, spec.sweep)
        return
    _check_texts(spec)
    _check_names(spec)
    _check_nodes(spec)
    _check_file_systems(spec)
    _check_variables(spec)
    _check_templates(spec)
    _check_include(spec)
    if not spec.roles:  # Each role's command is checked as the role's own spec is made.
        _check_command(spec)


def _check_swept_names(spec: "JobSpec", sweep: "Sweep") -> None:
    wanted = {name for entry in sweep.list for name in entry} - set(spec.params)
    for index, entry in enumerate(sweep.list):
        if missing := wanted - set(entry):
            problem = f"has no {min(missing)}; add it, or give it a default under 'params'"
            raise BadKeyError(f"sweep.list[{index}]", problem)


def check_fields(struct: msgspec.Struct) -> None:
    """Check each field against its type, and against the bounds in its `Key`.

    Lists become tuples and dicts are copied, so that the caller cannot change a spec afterwards.
    """
    annotations = key_annotations(type(struct))
    for key, field in fields_by_key(type(struct)).items():
        if (value := getattr(struct, field.name)) is field.default:
            continue
        try:
            value = msgspec.convert(value, field.type)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise BadKeyError(key, str(error)) from None
        if isinstance(value, dict | tuple):
            check_count(key, value, "entries", MAX_ENTRIES)
        bounds = annotations[key].bounds
        if bounds and value is not None and not bounds[0] <= value <= bounds[1]:
            show = unit.format if (unit := shape_of(field.type).unit) else str
            found = f", not {show(value)}" if abs(value) < 2**64 else ""
            raise BadKeyError(key, f"must be from {show(bounds[0])} to {show(bounds[1])}{found}")
        if isinstance(value, float) and field.name.endswith("_s"):
            value = round(value, 3)  # every form of the spec keeps milliseconds, and no more
        msgspec.structs.force_setattr(struct, field.name, value)


def numbers_to_text(struct: msgspec.Struct, *names: str) -> None:
    """Let Python give these fields numbers, as a job file can. Call it before `check_fields`."""
    for name in names:
        msgspec.structs.force_setattr(struct, name, _as_text(getattr(struct, name)))


def _as_text(value: object, depth: int = 0) -> object:
    if isinstance(value, str) or depth > 2:
        return value
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, numbers.Number):
        return str(value)
    if isinstance(value, dict):
        return {key: _as_text(each, depth + 1) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_as_text(each, depth + 1) for each in value]
    return value


def check_count(key: str, items: Sized, noun: str, limit: int) -> None:
    if len(items) > limit:
        raise BadKeyError(key, f"has {len(items)} {noun}, and the limit is {limit}")


def check_text(key: str, text: str) -> None:
    """Check that a value is one short line of valid text."""
    if not 0 < len(text) <= _MAX_TEXT_CHARS or CONTROL.search(text) or SURROGATE.search(text):
        raise BadKeyError(key, f"must be 1 to {_MAX_TEXT_CHARS} characters of plain text")


def _check_numbers(spec: "JobSpec") -> None:
    if (spec.min_workers or 0) > spec.workers:
        raise BadKeyError("min_workers", f"{spec.min_workers} is more than workers, {spec.workers}")
    if spec.elastic and spec.min_workers is None:
        raise BadKeyError("elastic", "add min_workers, the fewest workers that the job can run on")
    if spec.elastic and spec.checkpoint is None:
        problem = "each change of size would start from nothing; add `checkpoint: {}`"
        raise BadKeyError("elastic", problem)
    ranks = spec.workers * spec.ranks_for(spec.resources.gpus)
    if ranks > MAX_RANKS and not spec.roles:
        raise BadKeyError("workers", f"the job has {ranks} ranks, and the limit is {MAX_RANKS}")
    if spec.time_slice_s is not None and spec.checkpoint is None:
        problem = "each slice would start from nothing; add `checkpoint: {}`, or use time_limit"
        raise BadKeyError("time_slice", problem)


def _texts(spec: "JobSpec") -> Iterator[tuple[str, str]]:
    for key, field in fields_by_key(type(spec)).items():
        if (value := getattr(spec, field.name)) is field.default or key == "roles":
            continue
        if isinstance(value, str):
            yield key, value
        elif isinstance(value, tuple):
            yield from ((f"{key}[{index}]", item) for index, item in enumerate(value))
        elif isinstance(value, dict):
            for name, entry in value.items():
                yield key, name
                yield f"{key}.{name}" if params.NAME.fullmatch(name) else key, entry


def _check_texts(spec: "JobSpec") -> None:
    total = 0
    for key, text in _texts(spec):
        if "\0" in text:
            raise BadKeyError(key, "has a NUL character, which no program can be given")
        if not text.isascii() and SURROGATE.search(text):
            raise BadKeyError(key, "is not valid UTF-8")
        size = len(text.encode())
        if key.startswith(("env.", "command[")):
            # Add up the sizes without filling the params in, which could exhaust the memory.
            try:
                names = params.names_in(text, spec.params)
            except params.ParamError as error:
                raise BadKeyError(key, str(error)) from None
            sizes = {name: len(spec.params[name].encode(errors="replace")) for name in set(names)}
            size += sum(sizes[name] for name in names)
        total += size
        check_size(key, "it", size, MAX_TEXT_BYTES)
        check_size(key, "the spec", total, MAX_SPEC_BYTES)


def check_size(key: str, subject: str, size: int, limit: int) -> None:
    if size > limit:
        problem = f"{subject} is over the limit of {limit >> 10} KiB; move long text to a file"
        raise BadKeyError(key, problem)


def _check_names(spec: "JobSpec") -> None:
    if not spec.name.strip() or len(spec.name) > MAX_NAME_CHARS:
        raise BadKeyError("name", f"must have from 1 to {MAX_NAME_CHARS} characters")
    if CONTROL.search(spec.name):
        raise BadKeyError("name", f"{spec.name!r} has a control character")
    if not _QUEUE.fullmatch(spec.queue):
        raise BadKeyError("queue", f"{spec.queue[:200]!r} is not a queue's name; {NAME_RULE}")
    if not spec.workdir or CONTROL.search(spec.workdir):
        raise BadKeyError("workdir", "must be a path with no control characters")
    for name in spec.params:
        if not params.NAME.fullmatch(name):
            raise BadKeyError(_entry_key("params", name), f"not a param's name; {NAME_RULE}")


def _check_nodes(spec: "JobSpec") -> None:
    if spec.node_label is not None:
        check_label("node_label", spec.node_label)
    for index, node in enumerate(spec.avoid_nodes):
        if not _NODE.fullmatch(node):
            problem = f"{node[:200]!r} is not one node's name; list each as `yarn-gpu nodes` does"
            raise BadKeyError(f"avoid_nodes[{index}]", problem)


def _check_file_systems(spec: "JobSpec") -> None:
    for index, url in enumerate(spec.file_systems):
        if not _FILE_SYSTEM.fullmatch(url):
            problem = f"{url[:200]!r} is not a file system; write one such as hdfs://archive:8020"
            raise BadKeyError(f"file_systems[{index}]", problem)


def check_label(key: str, label: str) -> None:
    if not _LABEL.fullmatch(label):
        rule = "use up to 255 letters, digits, _ and -, starting with a letter or digit"
        raise BadKeyError(key, f"{label[:200]!r} is not a YARN node label; {rule}")


def _check_variables(spec: "JobSpec") -> None:
    for name in spec.env:
        _check_variable(_entry_key("env", name), name)
    for index, name in enumerate(spec.secrets):
        key = f"secrets[{index}]"
        if "=" in name:
            raise BadKeyError(key, "give only the name, and export its value before you submit")
        _check_variable(key, name)
        if name in spec.env:
            raise BadKeyError(key, f"{name} is also under 'env'; keep only one")
        if name in spec.secrets[:index]:
            raise BadKeyError(key, f"{name} is listed twice")


def _check_variable(key: str, name: str) -> None:
    # The message leaves out a bad name, which may be a secret's value in the wrong place.
    if not _VARIABLE.fullmatch(name):
        raise BadKeyError(key, f"not a variable's name; {_VARIABLE_RULE}")
    if name in RANK_VARIABLES or (name.startswith("YARN_GPU_") and name != PTY_VARIABLE):
        fix = "ask with resources.gpus" if name == "CUDA_VISIBLE_DEVICES" else "remove it"
        raise BadKeyError(key, f"{name} is reserved for what yarn-gpu sets for each rank; {fix}")


def _check_include(spec: "JobSpec") -> None:
    if len(spec.include) > _MAX_INCLUDES:
        problem = f"has {len(spec.include)} paths, and the limit is {_MAX_INCLUDES}; use wildcards"
        raise BadKeyError("include", problem)
    for index, path in enumerate(spec.include):
        key = f"include[{index}]"
        if path.startswith("!"):
            raise BadKeyError(key, "can only add files. To leave some out, use .gitignore")
        is_text = 0 < len(path) <= _MAX_INCLUDE_CHARS and not CONTROL.search(path)
        if not is_text or path.startswith("~/") or ".." in path.split("/"):
            problem = "must be one path inside workdir, such as data/train.bin, without .."
            raise BadKeyError(key, problem)


def _check_templates(spec: "JobSpec") -> None:
    seen = set()
    for index, template in enumerate(spec.templates):
        key, path = f"templates[{index}]", posixpath.normpath(template)
        if path == "." or path.startswith("/") or ".." in template.split("/"):
            raise BadKeyError(key, f"{template!r} must be a file's path inside workdir, without ..")
        if CONTROL.search(template):
            raise BadKeyError(key, f"{template!r} has a control character")
        if path in seen:
            raise BadKeyError(key, f"{template!r} is listed twice")
        seen.add(path)


def _check_command(spec: "JobSpec") -> None:
    program = (
        spec.command if isinstance(spec.command, str) else spec.fill("".join(spec.command[:1]))
    )
    if not program.strip():
        raise BadKeyError(
            "command", "is empty or missing; write a shell line, or a list such as [python, a.py]"
        )
    if isinstance(spec.command, str):
        try:
            line = shell.bind(spec.command, spec.params)
        except params.ParamError as error:
            raise BadKeyError("command", str(error)) from None
        check_size("command", "it", len(line.text.encode()), MAX_TEXT_BYTES)


def _entry_key(parent: str, name: str) -> str:
    return f"{parent}.{name[:200]}" if name.isprintable() else f"{parent}.{name[:200]!r}"


def check_results(spec: "JobSpec") -> None:
    """Check the keys `metrics`, `output_dir` and `scratch`."""
    check_count("metrics", spec.metrics, "patterns", MAX_PATTERNS)
    if sum(len(_WIDE_RANGE.findall(pattern)) for pattern in spec.metrics) > _MAX_WIDE_RANGES:
        problem = f"has over {_MAX_WIDE_RANGES} ranges of characters beyond Latin-1; use \\w or ."
        raise BadKeyError("metrics", problem)
    for index, pattern in enumerate(spec.metrics):
        _check_pattern(f"metrics[{index}]", pattern)
    if spec.output_dir is not None:
        check_text("output_dir", spec.output_dir)
        path = posixpath.normpath(spec.output_dir)
        if path == "." or path.startswith(("/", "~")) or ".." in spec.output_dir.split("/"):
            problem = "must be a folder inside workdir, such as results, without .."
            raise BadKeyError("output_dir", problem)
    check_count("scratch", spec.scratch, "patterns", _MAX_SCRATCH_PATTERNS)
    for index, pattern in enumerate(spec.scratch):
        _check_scratch(f"scratch[{index}]", pattern)


def _check_scratch(key: str, pattern: str) -> None:
    check_text(key, pattern)
    path = pattern.removeprefix("!")
    if pattern.startswith("#"):
        raise BadKeyError(key, "must be one pattern, such as data/. Write a list for several")
    if path.startswith(("~/", "$")) or {".", ".."} & set(path.split("/")):
        problem = (
            "would match nothing. Patterns start at workdir, as in .gitignore: data/ or /data/"
        )
        raise BadKeyError(key, problem)


def _check_pattern(key: str, pattern: str) -> None:
    if len(pattern) > MAX_PATTERN_CHARS:
        raise BadKeyError(key, f"is over the limit of {MAX_PATTERN_CHARS} characters")
    try:
        groups = re.compile(pattern).groupindex
    except (re.error, OverflowError, RecursionError, ValueError) as error:
        raise BadKeyError(key, f"is not one of Python's regular expressions: {error}") from None
    if not groups:
        raise BadKeyError(key, r"has no named group; write one such as 'loss = (?P<loss>\S+)'")
