"""Read a job file, and check what only the submitter's machine can know."""

import contextlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from yarn_gpu.base.text import decode
from yarn_gpu.base.yamlfile.convert import convert
from yarn_gpu.base.yamlfile.fields import BadKeyError
from yarn_gpu.base.yamlfile.nodes import Entries, Node, Scalar, find, located
from yarn_gpu.base.yamlfile.overrides import apply_overrides
from yarn_gpu.base.yamlfile.parse import MAX_FILE_BYTES, parse_file, parse_text
from yarn_gpu.base.yamlfile.suggest import closest
from yarn_gpu.errors import BadInputError
from yarn_gpu.spec import params
from yarn_gpu.spec.checks import CONTROL, MAX_NAME_CHARS
from yarn_gpu.spec.command.checks import check_command
from yarn_gpu.spec.command.evaluation import check_params
from yarn_gpu.spec.model import JobSpec
from yarn_gpu.spec.snapshot_limits import MAX_TEMPLATE_BYTES

RUNTIME_PATHS = ("runtime.venv", "runtime.conda", "runtime.requirements", "runtime.python")
_SECTION_PATHS = ("checkpoint.dir", *RUNTIME_PATHS)
_ROLE_RESOURCE = re.compile(r"\s*roles\.([^.=]+)\.resources\.")
_SBATCH_LINE = re.compile(r"(?:^|[\r\n])[ \t]*#SBATCH\b")
_COMMAND_KEY = re.compile(r"(?:^|[\r\n])(command|roles) *:")


def read_job_file(path: str | os.PathLike[str], overrides: Sequence[str]) -> JobSpec:
    try:
        return _read_job_file(path, overrides)
    except BadInputError:
        if not _is_sbatch_script(Path(path)):
            raise
    problem = (
        "this is a script for Slurm's sbatch, and yarn-gpu takes a job file. `yarn-gpu init` "
        'writes one, and "Coming from Slurm" in the manual (docs/concepts.md) has the key for '
        "each #SBATCH option"
    )
    raise located(os.fspath(path), "", problem)


def _is_sbatch_script(path: Path) -> bool:
    """Return whether the file has #SBATCH lines, and no key that marks it as a job file."""
    # A pipe cannot be read again.
    with contextlib.suppress(OSError, ValueError):
        if path.is_file() and path.stat().st_size <= MAX_FILE_BYTES:
            text = decode(path.read_bytes(), errors="replace")
            return bool(_SBATCH_LINE.search(text)) and not _COMMAND_KEY.search(text)
    return False


def _read_job_file(path: str | os.PathLike[str], overrides: Sequence[str]) -> JobSpec:
    file = Path(path).absolute()
    if file.parent in (Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd")):
        file = Path.cwd() / "job.yaml"  # a pipe has no folder or name of its own

    written = parse_file(path)
    if isinstance(written, Entries):
        defaults: dict[str, Node] = {
            "name": Scalar(written.where, _default_name(file), quoted=True),
            "workdir": Scalar(written.where, "."),
        }
        entries = defaults | written.entries
        # The output of `submit --dry-run --json` is a job file too, apart from its `snapshot` key.
        if isinstance(report := entries.get("snapshot"), Entries) and "shipped" in report.entries:
            del entries["snapshot"]
        written = Entries(written.where, entries)
    root = _apply(written, overrides)
    root = _resolve_paths(root, written, file.parent)

    _check_new_roles(written, root)
    spec = convert(root, JobSpec)
    used = _params_in_keys(spec) | _params_in_templates(next(spec.jobs()), root)
    _check_new_params(spec, used, written, root)
    _check_swept_params(spec, used, written, root)
    try:
        check_command(next(spec.jobs()), Path(spec.workdir))
        check_evaluated_params(spec)
    except BadKeyError as error:
        raise located(find(root, error.key).where, error.key, error.problem) from None
    return spec


def override_spec(spec: JobSpec, overrides: Sequence[str]) -> JobSpec:
    """Apply each `KEY=VALUE` to a spec that was submitted before, whose files may be elsewhere."""
    written = parse_text(json.dumps(spec.to_dict()), lambda _: "the job's spec")
    root = _apply(written, overrides)
    if find(root, "workdir") is not find(written, "workdir"):
        root = _resolve_workdir(root, Path())
    for key in _SECTION_PATHS:
        root = _resolve_path(root, key, Path())
    _check_new_roles(written, root)
    changed = convert(root, JobSpec)
    _check_new_params(changed, _params_in_keys(changed), written, root)
    # A submitted job's templates may be on another machine, so they count as using every param.
    unseen = set(changed.sweep.names if changed.sweep and changed.templates else ())
    _check_swept_params(changed, _params_in_keys(changed) | unseen, written, root)
    return changed


def _apply(root: Node, overrides: Sequence[str]) -> Node:
    for override in overrides:
        if match := _ROLE_RESOURCE.match(override):
            root = _with_own_resources(root, match[1])
        root = apply_overrides(root, JobSpec, [override])
    return root


def _with_own_resources(root: Node, name: str) -> Node:
    """Copy the job's resources to a role that uses them, so that setting one keeps the others."""
    role, roles = _entry(root, "roles", name), find(root, "roles")
    if not (role and isinstance(root, Entries) and isinstance(roles, Entries)):
        return root
    if isinstance(role, Scalar) and role.is_null:
        role = Entries(role.where, {})
    if not isinstance(role, Entries) or "resources" not in root.entries:
        return root
    own = role.entries.get("resources")
    if own is None or (isinstance(own, Scalar) and own.is_null and own.text):
        role = role.with_entry("resources", root.entries["resources"])
    return root.with_entry("roles", roles.with_entry(name, role))


def _resolve_paths(root: Node, written: Node, folder: Path) -> Node:
    """Make paths absolute: from the file's folder, or for --set from the current folder."""

    def base(key: str) -> Path:
        return folder if find(root, key) is find(written, key) else Path()

    bases = {key: base(key) for key in _SECTION_PATHS}
    root = _resolve_workdir(root, base("workdir"))
    for key, start in bases.items():
        root = _resolve_path(root, key, start)
    return root


def _resolve_path(root: Node, key: str, base: Path) -> Node:
    section_name, _, name = key.partition(".")
    section = root.entries.get(section_name) if isinstance(root, Entries) else None
    if not (isinstance(root, Entries) and isinstance(section, Entries)):
        return root
    node = section.entries.get(name)
    if not isinstance(node, Scalar) or node.is_null or not node.text or "://" in node.text:
        return root
    if key == "runtime.python" and "/" not in node.text:
        return root  # a program on PATH
    path = os.path.abspath(os.path.join(base, os.path.expanduser(node.text)))
    if section_name == "runtime":
        # Symlinks are resolved as they are for workdir, so that the two paths can be compared.
        path = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
    resolved = section.with_entry(name, Scalar(node.where, path, quoted=True))
    return root.with_entry(section_name, resolved)


def _default_name(file: Path) -> str:
    name = file.parent.resolve().name if file.stem.lower() == "job" else file.stem
    name = CONTROL.sub("", os.fsencode(name).decode(errors="replace"))
    return name[:MAX_NAME_CHARS].strip() or "job"


def _resolve_workdir(root: Node, base: Path) -> Node:
    node = find(root, "workdir")
    if not (isinstance(root, Entries) and isinstance(node, Scalar)):
        return root  # converting it will say what is wrong
    if not node.text or CONTROL.search(node.text):
        return root  # and so will the spec's checks
    folder = os.path.join(base, os.path.expanduser(node.text))
    if not os.path.isdir(folder):
        raise located(node.where, "workdir", f"{os.path.abspath(folder)!r} is not a folder")
    return root.with_entry("workdir", Scalar(node.where, os.path.realpath(folder), quoted=True))


def _params_in_keys(spec: JobSpec) -> set[str]:
    texts: list[str] = []
    for role in map(spec.for_role, spec.role_names()):
        words = [role.command] if isinstance(role.command, str) else role.command
        texts += [*words, *role.env.values()]
    return {reference[1] for text in texts for reference in params.REFERENCE.finditer(text)}


def _params_in_templates(spec: JobSpec, root: Node) -> set[str]:
    """Return the params that the templates use. A mistake in one fails now, not after queueing."""
    used = set()
    for index, template in enumerate(spec.templates):
        key, path = f"templates[{index}]", Path(spec.workdir, template)
        try:
            text = _read_template(path)
        except (OSError, ValueError) as error:
            problem = error.strerror if isinstance(error, OSError) else error
            raise located(find(root, key).where, key, f"cannot use {path}: {problem}") from None
        for reference in params.REFERENCE.finditer(text):
            try:
                used.add(params.name_in(reference, spec.params))
            except params.ParamError as error:
                line = text.count("\n", 0, reference.start()) + 1
                raise located(f"{path}:{line}", "", str(error)) from None
    return used


def check_evaluated_params(spec: JobSpec) -> None:
    """Run `check_params` with the readable templates. Other checks refuse the unreadable ones."""
    templates = {}
    for name in spec.templates:
        with contextlib.suppress(OSError, ValueError):
            templates[name] = _read_template(Path(spec.workdir, name))
    check_params(spec, templates)


def _read_template(path: Path) -> str:
    if path.stat().st_size > MAX_TEMPLATE_BYTES:
        raise ValueError(f"it is over the limit of {MAX_TEMPLATE_BYTES >> 20} MiB")
    if not path.is_file():
        raise ValueError("it is not a file")
    try:
        text = path.read_bytes().decode()
        if "\0" not in text:  # or else it is probably UTF-16
            return text
    except UnicodeDecodeError:
        pass
    raise ValueError("it is not UTF-8 text; save it as UTF-8")


def _check_new_params(spec: JobSpec, used: set[str], written: Node, root: Node) -> None:
    """Refuse a misspelt `--set params.X`, which would run the job with the file's value."""
    node = written.entries.get("params") if isinstance(written, Entries) else None
    defined = set(node.entries) if isinstance(node, Entries) else set()
    for name in spec.params:
        if name not in defined | used and (meant := closest(name, defined)):
            key = f"params.{name}"
            problem = f"the job does not use this param; did you mean 'params.{meant}'?"
            raise located(find(root, key).where, key, problem)


def _check_new_roles(written: Node, root: Node) -> None:
    """Refuse a misspelt `--set roles.X.workers`, which would add a role to the job."""
    before, after = find(written, "roles"), find(root, "roles")
    if before is written or not (isinstance(before, Entries) and isinstance(after, Entries)):
        return
    # A role that is given as a whole is meant to be new.
    for name, role in after.entries.items():
        if name not in before.entries and f"--set roles.{name}." in role.where:
            meant = closest(name, before.entries)
            fix = (
                f"did you mean 'roles.{meant}'?"
                if meant
                else f"to add it, set roles.{name}={{...}}"
            )
            raise located(role.where, f"roles.{name}", f"the job has no such role; {fix}")


def _check_swept_params(spec: JobSpec, used: set[str], written: Node, root: Node) -> None:
    """Refuse a swept param that the job does not use, or that --set tries to change.

    Either mistake would spend a whole sweep's GPU time on jobs that nobody asked for.
    """
    if not spec.sweep:
        return
    for name in spec.sweep.names:
        grid = name in spec.sweep.grid
        if name not in used:
            meant = closest(name, used)
            fix = f"did you mean {meant!r}?" if meant else f"put ${{params.{name}}} in the command"
            key = f"sweep.grid.{name}" if grid else "sweep.list"
            problem = f"the job does not use the param {name!r}; {fix}"
            raise located(find(root, key).where, key, problem)
        given, before = (_entry(node, "params", name) for node in (root, written))
        if given is not before and (grid or all(name in entry for entry in spec.sweep.list)):
            fix = f"sweep.grid.{name}=[VALUE]" if grid else "sweep.list=[...]"
            problem = f"the sweep sets this param; use --set '{fix}', or --set sweep=null"
            raise located((given or root).where, f"params.{name}", problem)


def _entry(root: Node, section: str, name: str) -> Node | None:
    node = root.entries.get(section) if isinstance(root, Entries) else None
    return node.entries.get(name) if isinstance(node, Entries) else None
