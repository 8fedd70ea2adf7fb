"""Finds the program that a command really starts, behind `env`, `uv run`, `bash -c` and such."""

import posixpath
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from yarn_gpu.spec import JobSpec
from yarn_gpu.spec.command.shell_commands import UNKNOWN, Command, commands_in, split_assignments

_MAX_INNER_TEXTS = 8
_MAX_WRAPPERS = 16
_MAX_SCRIPT_BYTES = 64 * 1024

# Programs that run their arguments as a command, each with its flags that take a value.
_WRAPPERS = {
    "env": ("-u", "--unset", "-C", "--chdir"),
    "exec": ("-a",),
    "nice": ("-n", "--adjustment"),
    "nohup": (),
    "numactl": ("-N", "-m", "-C", "-i"),
    "setsid": (),
    "stdbuf": ("-i", "-o", "-e"),
    "taskset": (),
    "time": ("-f", "-o"),
    "timeout": ("-s", "--signal", "-k", "--kill-after"),
}
# These take one more argument before the command: a duration, or a set of CPUs.
_WITH_OPERAND = ("timeout", "taskset")
_RUNNERS = ("uv", "poetry", "pdm", "pipenv", "pixi", "hatch", "conda", "mamba", "micromamba")
# Any other flag of theirs is taken to have a value, so that `--with deepspeed` is no launcher.
_RUNNER_SWITCH = re.compile(
    r"-[qvU]+|--(no-(?!group|extra|.*package).*|all-.*|frozen|locked|active|isolated|offline"
    r"|exact|quiet|verbose|dev|live-stream)"
)
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
_SHEBANG = re.compile(rf"#!.*\b({'|'.join(_SHELLS)})\b")
_PYTHON = re.compile(r"python[\d.]*")


def programs_of(spec: JobSpec, workdir: Path | None = None) -> list[Command]:
    """Return what the job's command runs, in order. `python -m MODULE` counts as MODULE.

    With `workdir`, this also reads the shell scripts there that the command runs.
    """
    env = {name: spec.fill(value) for name, value in spec.env.items()}
    if isinstance(spec.command, str):
        commands = commands_in(spec.command, spec.params, env)
    else:
        commands = [Command(spec.argv(), {})]
    texts_read = 0

    def follow(commands: list[Command], folder: Path | None) -> Iterator[Command]:
        nonlocal texts_read
        for command in commands:
            words, assigned = _unwrapped(command.words, command.assigned)
            if folder and words[:1] == ["cd"]:
                folder = None if command.conditional else folder / words[-1]
            yield Command(words, assigned, command.conditional)
            if words and texts_read < _MAX_INNER_TEXTS and (text := _shell_text(words, folder)):
                texts_read += 1
                for inner in follow(commands_in(text, {}, {}), folder):
                    yield inner._replace(conditional=inner.conditional or command.conditional)

    return [Command([], env), *follow(commands, workdir)]


def _unwrapped(words: list[str], assigned: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    assigned = dict(assigned)
    for _ in range(_MAX_WRAPPERS):
        name, at = posixpath.basename("".join(words[:1])), 1
        if name in _WRAPPERS:
            while at < len(words) and words[at].startswith("-"):
                at += 1 + (words[at] in _WRAPPERS[name])
            more, words = split_assignments(words[at + (name in _WITH_OPERAND) :])
            assigned |= more
        elif name in _RUNNERS and words[1:2] == ["run"]:
            at = 2
            while at < len(words) and words[at].startswith("-"):
                flag = words[at]
                alone = "=" in flag or flag in ("--", "-m", "--module")
                at += 1 if alone or _RUNNER_SWITCH.fullmatch(flag) else 2
            words = words[at:]
        elif _PYTHON.fullmatch(name):
            while at < len(words) and re.match("-[^mc]*$", words[at]):
                at += 1 + (words[at] in ("-W", "-X"))
            if module := re.fullmatch("-[A-Za-ln-z]*m(.*)", "".join(words[at : at + 1])):
                return [*filter(None, module.groups()), *words[at + 1 :]], assigned
            break
        else:
            break
    return words, assigned


def _shell_text(words: list[str], workdir: Path | None) -> str:
    """Return the text that this command gives to a shell, or ""."""
    if posixpath.basename(words[0]) not in (*_SHELLS, "source", "."):
        text = _read(workdir, words[0]) if "/" in words[0] else ""
        return text if _SHEBANG.match(text) else ""
    at, is_inline = 1, False
    while at < len(words) and words[at].startswith("-"):
        is_inline |= bool(re.fullmatch("-[a-z]*c[a-z]*", words[at]))
        at += 1 + bool(re.fullmatch("-[a-z]*o", words[at]))
    operand = "".join(words[at : at + 1])
    return operand if is_inline else _read(workdir, operand)


def _read(workdir: Path | None, name: str) -> str:
    if workdir is None or UNKNOWN in f"{workdir}{name}":
        return ""
    try:
        path = workdir / name
        if path.is_file() and path.stat().st_size <= _MAX_SCRIPT_BYTES:
            return path.read_text(errors="replace")
    except OSError:
        pass  # The shell will say what is wrong with it.
    return ""
