"""Refuses a command that would hang, or run separate copies of a script in place of one gang.

Each rank runs the job's command. A launcher in it, such as torchrun, is therefore right only if its
instances join each other. `JobSpec` does not run this check, because a stored job must always load.
"""

import posixpath
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from yarn_gpu.base.yamlfile.fields import BadKeyError
from yarn_gpu.spec import JobSpec
from yarn_gpu.spec.command.programs import programs_of
from yarn_gpu.spec.command.shell_commands import UNKNOWN, Command
from yarn_gpu.spec.role_checks import keys_of_role

_FAMILIES = {
    "torchrun": "torchrun",
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "accelerate launch": "accelerate",
    "accelerate-launch": "accelerate",
    "accelerate.commands.launch": "accelerate",
    "accelerate.commands.accelerate_cli launch": "accelerate",
    "deepspeed": "deepspeed",
    "deepspeed.launcher.runner": "deepspeed",
    **dict.fromkeys(("mpirun", "mpiexec", "mpiexec.hydra", "orterun", "horovodrun"), "mpi"),
    **dict.fromkeys(("mpirun.openmpi", "mpiexec.openmpi", "mpirun.mpich", "mpiexec.mpich"), "mpi"),
    "srun": "srun",
}
# These flags take no value (`-` also stands for `_`). The first word after the flags is the script.
_SWITCH = re.compile(
    r"-[mq]|--(standalone|module|no-python|run-path|virtual-local-rank|quiet|cpu|multi-gpu|tpu"
    r"|use-.*|same-network|debug|enable-cpu-affinity|dynamo-use-.*|downcast-bf16|no-ssh.*"
    r"|no-local-rank|force-multi|bind-cores-to-rank)"
)
_QUESTIONS = ("-h", "--help", "-V", "--version", "-version", "-info", "-cb", "--check-build")
_RANK = re.compile(r"\$[{(]{0,2}\w*?(RANK|HOSTNAME|hostname)")
_PRINTERS = ("echo", "printf")
_SRUN = (
    "`srun` is Slurm's, and here the command is what one rank runs. Remove `srun` and its flags. "
    "For one rank on each GPU, set `launcher: torch` or `launcher: mpi`."
)


class _Launch(NamedTuple):
    """One launcher in the command."""

    name: str
    family: str
    path: str
    # The keys are names without the leading dashes. A flag that takes no value has "".
    flags: dict[str, str]
    # The script and its arguments.
    rest: list[str]

    def flag(self, *names: str) -> str | None:
        return next((self.flags[name] for name in names if name in self.flags), None)


class _World(NamedTuple):
    """The workers and ranks that a launcher in the command would have to join."""

    workers: int
    ranks: int


def check_command(spec: JobSpec, workdir: Path | None = None) -> None:
    """Raise `BadKeyError` for a wrong launcher. With `workdir`, also read the command's scripts."""
    roles = {name: spec.for_role(name) for name in spec.role_names()}
    members = [role for name, role in roles.items() if not spec.is_helper(name)]
    for name, role in roles.items():
        # Each of a helper's workers runs by itself.
        world = [replace(role, workers=1, launcher="none")] if spec.is_helper(name) else members
        workers = sum(each.workers for each in world)
        ranks = sum(each.workers * each.ranks_for(each.resources.gpus) for each in world)
        with keys_of_role(spec, name):
            _check_role(world[0] if spec.is_helper(name) else role, _World(workers, ranks), workdir)


def _check_role(spec: JobSpec, world: _World, workdir: Path | None) -> None:
    problems = []
    has_gang = depends_on_rank = False
    variables: dict[str, str] = {}
    for command in programs_of(spec, workdir):
        if not command.words:
            variables.update(item for item in command.assigned.items() if item[0][:4] == "PET_")
        launch = _launch_in(command, variables)
        # A command that tells the ranks apart may well mean to give each its own work.
        depends_on_rank |= _mentions_rank(command, launch)
        if launch is None:
            continue
        if launch.family == "srun" and not command.conditional:
            raise BadKeyError("command", _SRUN)
        problem = _problem(launch, spec, world)
        has_gang |= not problem
        if problem and not (command.conditional or depends_on_rank):
            problems.append(problem)
    # Beside a launcher that spans the job, another is a step for each worker, such as a download.
    if problems and not has_gang:
        raise BadKeyError("command", problems[0])


def _launch_in(command: Command, variables: Mapping[str, str]) -> _Launch | None:
    if not command.words:
        return None
    path, *words = command.words
    name = posixpath.basename(path)
    if words and f"{name} {words[0]}" in _FAMILIES:
        name = f"{name} {words.pop(0)}"
    if name not in _FAMILIES or (words and words[0] in _QUESTIONS):
        return None
    flags = {}
    if _FAMILIES[name] == "torchrun":
        for flag in ("nnodes", "standalone"):
            variable = f"PET_{flag.upper()}"
            if (value := command.assigned.get(variable, variables.get(variable, "0"))) != "0":
                flags[flag] = value
    at = 0
    while at < len(words) and words[at].startswith("-"):
        flag, equals, value = words[at].partition("=")
        flag, at = flag.replace("_", "-"), at + 1
        if not (equals or _SWITCH.fullmatch(flag)):
            value, at = "".join(words[at : at + 1]), at + 1
        flags[flag.lstrip("-")] = value
    return _Launch(name, _FAMILIES[name], path, flags, words[at:])


def _mentions_rank(command: Command, launch: _Launch | None) -> bool:
    if command.words and command.words[0] in _PRINTERS:
        return False
    values = [text for name, text in command.assigned.items() if name != "CUDA_VISIBLE_DEVICES"]
    words = launch.rest if launch else command.words
    return any(_RANK.search(word) for word in (*values, *words))


def _problem(launch: _Launch, spec: JobSpec, world: _World) -> str:
    """Return what would go wrong and how to fix it, or "" if the launcher suits the job."""
    per_worker = spec.ranks_for(spec.resources.gpus)
    workers, ranks = world
    if ranks == 1:
        return ""
    own_launcher = "mpi" if launch.family == "mpi" else "torch"
    nodes = launch.flag("nnodes", "nnode", "num-machines", "num-nodes")
    # Where the script should be, a variable may hold more flags.
    has_hidden_flags = bool(launch.rest) and launch.rest[0].startswith(UNKNOWN)
    if spec.launcher != "none" or per_worker > 1:
        node_rank = launch.flag("node-rank", "machine-rank") or ""
        tells_ranks_apart = per_worker == 1 or re.fullmatch(rf"{UNKNOWN}\$\{{?RANK\}}?", node_rank)
        spans = nodes not in (None, "1") or has_hidden_flags
        if tells_ranks_apart and spans and "standalone" not in launch.flags:
            return ""
        cause = f"`launcher: {spec.launcher}`" if spec.launcher != "none" else "`ranks_per_worker`"
        fix = f"Remove `{launch.name}` and its flags, as in `python train.py`"
        if spec.launcher != own_launcher:
            fix += f", and set `launcher: {own_launcher}`"
        elif launch.family in ("torchrun", "accelerate"):
            fix += ", or set `launcher: none`"
        return (
            f"{cause} already starts {ranks} ranks, and each would run `{launch.name}` and start "
            f"ranks of its own. {fix}."
        )
    copies = f"would run a separate copy on each of the {workers} workers, not one gang"
    if launch.family == "mpi" or (
        launch.family == "deepspeed" and "no-ssh" not in launch.flags and not has_hidden_flags
    ):
        return (
            f"`{launch.name}` {copies}. Remove it and its flags, as in `python train.py`, and set "
            f"`launcher: {own_launcher}`."
        )
    if "standalone" in launch.flags:
        return (
            f"`{launch.name} --standalone` is for one machine, so the {workers} workers "
            "would hang or run separate copies. Remove `--standalone`, since yarn-gpu tells it of "
            "the other workers, or set `workers: 1`."
        )
    if has_hidden_flags or launch.family not in ("torchrun", "accelerate"):
        return ""
    if flag := _wrong_flag(launch, workers):
        return (
            f"`{launch.name} {flag}` does not describe the job's {workers} workers, so they "
            "would hang or run separate copies. Remove the flags that describe the cluster, "
            "since yarn-gpu supplies them."
        )
    bypasses_wrapper = launch.family == "accelerate" and launch.path != "accelerate"
    if bypasses_wrapper and spec.resources.gpus > 1 and not (nodes or launch.flag("config-file")):
        return (
            f"`{launch.name}`, called in this way, {copies}. Write `accelerate launch` with no "
            "path, so that yarn-gpu can tell it of the other workers."
        )
    return ""


def _wrong_flag(launch: _Launch, workers: int) -> str:
    """Return a flag whose fixed value cannot be right on all of several workers, or ""."""
    is_static = launch.flag("rdzv-backend") in (None, "static")
    for name, value in launch.flags.items():
        if name in ("nnodes", "nnode", "num-machines"):
            counts = re.fullmatch(r"(?:(\d{1,9}):)?(\d{1,9})", value)
            wrong = bool(counts and not int(counts[1] or counts[2]) <= workers <= int(counts[2]))
        elif name in ("node-rank", "machine-rank"):
            wrong = value.isdecimal() and is_static
        else:
            wrong = name == "rdzv-endpoint" and value.endswith(":0")
        if wrong:
            shown = name.replace("-", "_") if launch.family == "accelerate" else name
            return f"--{shown}={value[:40]}"
    return ""
