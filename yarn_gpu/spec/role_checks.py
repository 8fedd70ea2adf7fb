"""Checks a spec's `roles` section."""

import contextlib
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from yarn_gpu.base.yamlfile.fields import BadKeyError
from yarn_gpu.base.yamlfile.suggest import closest
from yarn_gpu.spec.checks import MAX_RANKS, MAX_SPEC_BYTES, MAX_WORKERS, check_count, check_size

if TYPE_CHECKING:
    from yarn_gpu.spec.model import JobSpec

MAX_ROLES = 32
# One variable lists the addresses of a role's ranks, and Linux limits its length.
MAX_ROLE_RANKS = 4096
TENSORFLOW_ROLES = ("chief", "worker", "ps", "evaluator")

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,62}")


def hosts_variable(role: str) -> str:
    """Return the name of the variable that lists the addresses of a role's ranks."""
    return f"YARN_GPU_HOSTS_{role.upper().replace('-', '_')}"


@contextlib.contextmanager
def keys_of_role(spec: "JobSpec", name: str) -> Iterator[None]:
    """Make an error about `spec.for_role(name)` name the key that the job file has."""
    try:
        yield
    except BadKeyError as error:
        if not name:
            raise
        role, (section, _, entry) = spec.roles[name], error.key.partition(".")
        if section == "env" and entry:
            is_own = entry in role.env
        else:
            is_own = getattr(role, section.partition("[")[0], None) not in (None, {})
        if is_own or (section == "command" and not spec.command):
            raise BadKeyError(f"roles.{name}.{error.key}", error.problem) from None
        raise BadKeyError(error.key, f"for the role {name}: {error.problem}") from None


def check_roles(spec: "JobSpec") -> None:
    # A sweep's params are complete only in its jobs, of which the constructor checks the first.
    if not spec.roles or spec.sweep:
        return
    check_count("roles", spec.roles, "roles", MAX_ROLES)
    _check_names(spec)
    for key in ("min_workers", "elastic"):
        if getattr(spec, key) is not None:
            raise BadKeyError(key, f"a job with roles has a fixed size; remove {key} or roles")
    if all(map(spec.is_helper, spec.roles)):
        problem = (
            "every role is a helper, and helpers are stopped when the other roles have finished; "
            "set `helper: false` for the role whose end is the job's end"
        )
        raise BadKeyError("roles", problem)
    _check_text_size(spec)
    _check_counts(spec)


def _check_names(spec: "JobSpec") -> None:
    by_variable: dict[str, str] = {}
    for name in spec.roles:
        if not _NAME.fullmatch(name):
            rule = "use up to 63 letters, digits, _ and -, starting with a letter"
            raise BadKeyError("roles", f"{name[:200]!r} is not a role's name; {rule}")
        key, variable = f"roles.{name}", hosts_variable(name)
        if (other := by_variable.setdefault(variable, name)) != name:
            raise BadKeyError(key, f"this role and {other} would both set {variable}; rename one")
        if spec.launcher == "tensorflow" and name not in TENSORFLOW_ROLES:
            meant = closest(name, TENSORFLOW_ROLES)
            fix = f"did you mean {meant!r}?" if meant else f"use {', '.join(TENSORFLOW_ROLES)}"
            raise BadKeyError(key, f"under `launcher: tensorflow` a role is a task type; {fix}")


def _check_text_size(spec: "JobSpec") -> None:
    total = 0
    for role in spec.roles.values():
        texts = [*(role.command or ()), *role.env, *role.env.values()]
        total += len("".join(texts).encode(errors="replace"))
    check_size("roles", "the text of all roles", total, MAX_SPEC_BYTES)


def _check_counts(spec: "JobSpec") -> None:
    all_workers = all_ranks = 0
    for name in spec.roles:
        with keys_of_role(spec, name):
            role = spec.for_role(name)
        key, ranks = f"roles.{name}.workers", role.workers * role.ranks_for(role.resources.gpus)
        if ranks > MAX_ROLE_RANKS:
            raise BadKeyError(key, f"the role has {ranks} ranks, and the limit is {MAX_ROLE_RANKS}")
        if spec.launcher == "tensorflow" and name == "chief" and ranks > 1:
            problem = (
                f"TensorFlow takes one chief, and the role has {ranks} ranks; give it "
                "`workers: 1` and `ranks_per_worker: 1`"
            )
            raise BadKeyError(key, problem)
        all_workers += role.workers
        all_ranks += ranks
    for count, noun, limit in (
        (all_workers, "workers", MAX_WORKERS),
        (all_ranks, "ranks", MAX_RANKS),
    ):
        if count > limit:
            raise BadKeyError("roles", f"the job has {count} {noun}, and the limit is {limit}")
