"""Refuses a param whose value another shell or interpreter would read as code.

The job's own shell takes each value from a variable. But `sh -c`, `eval` and a template that is a
script get the value as part of their text. There it must have no character that could end a quote
or start a command. `JobSpec` does not run this check, because a stored job must always load.
"""

import posixpath
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from yarn_gpu.base.yamlfile.fields import BadKeyError
from yarn_gpu.spec.command import shell
from yarn_gpu.spec.command.shell import Quoting, SimpleCommand
from yarn_gpu.spec.model import JobSpec
from yarn_gpu.spec.params import PREFIX, REFERENCE, ParamError
from yarn_gpu.spec.role_checks import keys_of_role

# Each pattern finds a character that is special in that quoting context.
_ANYWHERE = re.compile(r"[^\w@%+=:,./-]")
_SPECIAL_IN = {
    Quoting.DOUBLE: re.compile(r'["$`\\\r\n]'),
    Quoting.SINGLE: re.compile(r"['\r\n]"),
}
_IN_A_PROGRAM = re.compile(r"[^\w+=:,./ \[\]-]")

_SHELLS = frozenset({"sh", "ash", "bash", "csh", "dash", "fish", "ksh", "tcsh", "zsh", "$SHELL"})
_SHEBANG = re.compile(rf"\ufeff?#!.*\b({'|'.join(_SHELLS - {'$SHELL'})})\b")
_SCRIPT_SUFFIXES = (".sh", ".bash", ".zsh", ".ksh", ".sbatch", ".slurm")
# These join their arguments, and give them to a shell or evaluate them as arithmetic.
_EVALUATORS = frozenset({"eval", "trap", "alias", "let", "ssh", "watch", "parallel"})
# These run the rest of their line as a command.
_PREFIXES = frozenset({"command", "builtin", "exec", "env", "nohup", "nice", "sudo", "timeout"})
# These give the value of their flag -c to a shell.
_WITH_COMMAND_FLAG = frozenset({"su", "runuser", "flock", "script", "sg"})
_INTERPRETER = re.compile(r"python[\d.]*|perl|ruby|node|Rscript|julia")
_COMPARISONS = frozenset({"-eq", "-ne", "-lt", "-le", "-gt", "-ge", "-v"})
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)\+?=")
_VARIABLE = re.compile(r"\$\{?([A-Za-z_]\w*+)(?!\.)")
# The first group is what the shell expands: all but single quotes and escaped characters.
_WORD_PART = re.compile(r"""'[^']*+'|\\.|("(?:\\.|[^"\\])*+"|[^'"\\]++)""", re.DOTALL)
_MAX_DEPTH = 4
# How far a program's flags are read, so that a long line takes no quadratic time.
_MAX_FLAGS = 32


class _Use(NamedTuple):
    param: str
    forbidden: re.Pattern[str]
    reader: str


def check_params(spec: JobSpec, templates: Mapping[str, str] | None = None) -> None:
    """Raise `BadKeyError` for an unsafe value. `templates` has the templates' texts by name."""
    values: dict[str, set[str]] = {}
    for point in spec.sweep.points() if spec.sweep else [{}]:
        for name, value in (spec.params | point).items():
            values.setdefault(name, set()).add(value)
    risky = {name: sorted(filter(_ANYWHERE.search, found)) for name, found in values.items()}
    if not any(risky.values()):
        return
    for role in spec.role_names():
        with keys_of_role(spec, role):
            finder = _Finder(spec.for_role(role), values)
            _refuse("command", finder.in_command(), risky)
            for name, text in (templates or {}).items():
                key = f"templates[{spec.templates.index(name)}]"
                _refuse(key, finder.in_template(name, text), risky)


def _refuse(key: str, uses: Iterable[_Use], values: Mapping[str, list[str]]) -> None:
    for use in dict.fromkeys(uses):
        for value in values.get(use.param, ()):
            if found := use.forbidden.search(value):
                reference = f"{PREFIX}{use.param}}}"
                raise BadKeyError(
                    key,
                    f"{use.reader} would read the value of {reference} as code, and "
                    f'{value[:60]!r} has {found[0]!r} in it. Set `env: {{VALUE: "{reference}"}}` '
                    "and let that code read the variable, as in `sh -c 'echo \"$VALUE\"'`",
                )


class _Finder:
    """Finds the places where a param's value becomes part of a program's text."""

    def __init__(self, spec: JobSpec, names: Iterable[str]) -> None:
        self._spec = spec
        # Only the quoting contexts matter here, and a number is allowed in all of them.
        self._params = dict.fromkeys(names, "1")
        # The params that each variable may hold.
        self._variables = {name: _named_in(value) for name, value in spec.env.items()}
        # The names of the files that a shell is told to run.
        self._scripts: set[str] = set()

    def in_command(self) -> list[_Use]:
        command = self._spec.command
        # Quoted like this, a shell would pass on each word as the list does.
        text = command if isinstance(command, str) else shlex.join(command)
        return list(self._in_text(text, "", depth=0))

    def in_template(self, name: str, text: str) -> list[_Use]:
        if _is_script(name, self._scripts) or _SHEBANG.match(text):
            return list(self._in_text(text, f"the shell that runs {name}", depth=0))
        return []

    def _in_text(self, text: str, reader: str, depth: int) -> Iterator[_Use]:
        """Yield the uses in shell text. With a `reader`, values are pasted in before it is read."""
        try:
            reading = shell.read(text, self._params)
        except ParamError:
            yield from self._anywhere([text], reader) if reader else ()
            return
        if reader:
            # The scanner passes over comments and escaped references, but they are filled in too.
            if len(reading.references) != text.count(PREFIX) or f"${PREFIX}" in text:
                yield from (_Use(name, _ANYWHERE, reader) for name in _named_in(text))
            for name, quoting in reading.references:
                yield _Use(name, _SPECIAL_IN.get(quoting, _ANYWHERE), reader)
        commands = reading.commands
        for command in commands:
            self._scripts.update(_scripts_run_by(command))
        so_far: set[str] = set()
        piped: set[str] = set()
        for at, command in enumerate(commands):
            words = command.words
            given = self._held_by(_input_of(command, commands[at + 1 : at + 2]))
            given |= piped if command.follows_pipe else set()
            self._note_variables(words, given)
            yield from self._in_simple_command(command, given, depth)
            piped = given | self._held_by(words)
            so_far |= piped
            if words[0] in ("}", "done", "fi"):
                # The output of a group may come from any of the commands before it.
                piped = set(so_far)

    def _note_variables(self, words: list[str], given: set[str]) -> None:
        for word in words:
            if assignment := _ASSIGNMENT.match(word):
                self._variables.setdefault(assignment[1], set()).update(self._held_by([word]))
        if words[:1] in (["for"], ["read"]):
            held = self._held_by(words) | given
            for name in words[1:2] if words[0] == "for" else words[1:]:
                self._variables.setdefault(name, set()).update(held)

    def _in_simple_command(
        self, command: SimpleCommand, given: set[str], depth: int
    ) -> Iterator[_Use]:
        """Yield the uses in one command. `given` has the params that may reach its input."""
        words, names = command.words, _names(command)
        for at, name in enumerate(names):
            reads_all = name in _EVALUATORS and at < _MAX_FLAGS
            rest = words[at + 1 : None if reads_all else at + _MAX_FLAGS]
            if name in _SHELLS or name in _WITH_COMMAND_FLAG:
                if (code := _flag_value(rest, r"-[a-zA-Z]*c[a-zA-Z]*|--command")) is not None:
                    yield from self._in_word(code, f"`{name} -c`", depth)
                elif name in _SHELLS and _is_program(words, at) and _reads_input(rest):
                    yield from (_Use(param, _ANYWHERE, f"`{name}`") for param in given)
            elif _INTERPRETER.fullmatch(name):
                flag = "-[a-zA-Z]*c" if name.startswith("python") else "-[a-zA-Z]*e"
                code = _flag_value(rest, flag)
                held = self._held_by([code or ""])
                if _is_program(words, at) and rest[:1] in ([], ["-"]):
                    held = given
                yield from (_Use(param, _IN_A_PROGRAM, f"`{name}`") for param in held)
            elif name == "env" and rest[:1] == ["-S"]:
                yield from self._anywhere(rest[1:2], "`env -S`")
            elif name in _COMPARISONS and "[[" in names[:2]:
                yield from self._anywhere([words[at - 1], *rest[:1]], f"bash's `{name}`")
            elif name == ">" and rest and _is_script(_unquoted(rest[0]), self._scripts):
                for param in given | self._held_by(words[:at][-_MAX_FLAGS:]):
                    yield _Use(param, _ANYWHERE, f"the script {rest[0]}")
            elif not _is_program(words, at):
                continue
            elif name in _EVALUATORS or (name in ("declare", "local") and "-i" in rest):
                yield from self._anywhere(rest, f"`{name}`")
            elif name in ("source", ".") and _reads_input(rest):
                yield from (_Use(param, _ANYWHERE, f"`{name}`") for param in given)

    def _in_word(self, word: str, reader: str, depth: int) -> Iterator[_Use]:
        """Yield the uses in a word that, without its quotes, is run by a shell."""
        expanded = _expanded_parts(word)
        if depth >= _MAX_DEPTH or "$(" in expanded or "`" in expanded or word.startswith("$'"):
            yield from self._anywhere([word], reader)
            return
        for variable in _VARIABLE.findall(expanded):
            yield from (_Use(name, _ANYWHERE, reader) for name in self._variables.get(variable, ()))
        yield from self._in_text(_unquoted(word), reader, depth + 1)

    def _anywhere(self, words: Iterable[str], reader: str) -> list[_Use]:
        return [_Use(name, _ANYWHERE, reader) for name in sorted(self._held_by(words))]

    def _held_by(self, words: Iterable[str]) -> set[str]:
        """Return the params whose values may end up in these words."""
        held = set()
        for word in words:
            held |= _named_in(word)
            for variable in _VARIABLE.findall(_expanded_parts(word)):
                held |= self._variables.get(variable, set())
        return held


def _named_in(text: str) -> set[str]:
    return {name for name in REFERENCE.findall(text) if name}


def _expanded_parts(word: str) -> str:
    return re.sub(r"\\.", "", "".join(_WORD_PART.findall(word)))


def _unquoted(word: str) -> str:
    try:
        return " ".join(shlex.split(word))
    except ValueError:
        return word


def _names(command: SimpleCommand) -> list[str]:
    return [posixpath.basename(word.strip("'\"\\")) or word for word in command.words]


def _is_program(words: list[str], at: int) -> bool:
    """Return whether the word is run, and is not an argument as in `train.py eval`."""
    before = (word for word in words[: min(at, _MAX_FLAGS)] if not _ASSIGNMENT.match(word))
    return all(word in _PREFIXES or re.match(r"[-\d]", word) for word in before)


def _flag_value(arguments: list[str], flag: str) -> str | None:
    """Return the first operand after the flag, unless a script comes before it."""
    has_flag = False
    for before, word in zip(["", *arguments], arguments, strict=False):
        if re.fullmatch(flag, _unquoted(word)):
            has_flag = True
        elif word.startswith(("-", "+")) or re.fullmatch("[-+][a-z]*[oOWX]", before):
            if word == "-m":
                return None
        elif has_flag:
            return word
        elif _unquoted(word).endswith((*_SCRIPT_SUFFIXES, ".py", ".pl", ".rb", ".js", ".R")):
            return None
    return None


def _reads_input(arguments: list[str]) -> bool:
    operands = [word for word in arguments if not word.startswith("-")]
    return "-s" in arguments or operands[:1] in ([], ["<"], ["<<<"], [">"], ["/dev/stdin"])


def _input_of(command: SimpleCommand, following: list[SimpleCommand]) -> list[str]:
    words, texts = command.words, list(command.heredocs)
    if "<<<" in words:
        texts += words[words.index("<<<") :][:2]
    if words[-1] == "<" and following:
        # The scanner reads `<(echo ...)` as a command of its own.
        texts += following[0].words
    return texts


def _scripts_run_by(command: SimpleCommand) -> Iterator[str]:
    names = _names(command)
    for at, name in enumerate(names):
        if name in _SHELLS or (name in ("source", ".") and _is_program(command.words, at)):
            rest = names[at + 1 : at + _MAX_FLAGS]
            operands = (each for each in rest if not each.startswith(("-", "<")))
            yield next((each for each in operands if each != "pipefail"), "")


def _is_script(path: str, scripts: set[str]) -> bool:
    return path.endswith(_SCRIPT_SUFFIXES) or posixpath.basename(path) in scripts
