"""Reads which programs a shell line or script runs, as far as its text shows.

Nothing is executed. A value that only the shell can know stays in its word, behind `UNKNOWN`.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from yarn_gpu.spec.command.shell import MAX_DEPTH
from yarn_gpu.spec.params import REFERENCE

# No command can contain this character.
UNKNOWN = "\0"

_SUBSTITUTION = r"\$\((?:[^()]|\((?:[^()]|\([^()]*+\))*+\))*+\)|`[^`]*+`"
_EXPANSION = rf"{_SUBSTITUTION}|\$\{{[^}}]*+\}}|\$(?:\w++|[@*#?$!])"
_WORD_PART = re.compile(
    rf"""(?P<expansion>{_EXPANSION})|\$?'(?P<single>[^']*+)'"""
    rf"""|"(?P<double>(?:\\.|{_SUBSTITUTION}|[^"\\`$]|\$(?!\())*+)"|\\(?P<escaped>.)"""
    r"""|(?P<plain>[^\s;&|()<>'"\\`$]++|\$(?![({]))""",
    re.DOTALL,
)
_IN_DOUBLE_QUOTES = re.compile(rf'\\([\\$`"\n])|({_EXPANSION})')
_BLANK = re.compile(r"(?:[^\S\n]|\\\n)*+(?:#.*)?")
_REDIRECTION = re.compile(r"(?:\d*+(<<<|<<-?|<[&>]?|>[>&|]?)|&>>?)[ \t]*")
_OPERATOR = re.compile(r"&&|\|\||\( *+\)|\(\([^\n;]{0,200}?\)\)|[;&|()\n]")
_ARRAY = re.compile(r"\([^()]*+\)")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_ASSIGNMENT_START = re.compile(r"[A-Za-z_]\w*+\+?=")
# A few references to a long value could otherwise fill the scheduler's memory.
_MAX_EXPANDED_CHARACTERS = 16_384

_BRANCHES = ("if", "case", "while", "until")
_TESTS = ("[", "[[", "test", "((", "which", "type", "hash", "command", "grep")
# These set variables to values that the text does not show.
_SETTERS = ("source", ".", "eval", "read", "unset", "getopts", "declare", "local", "readonly")


class Command(NamedTuple):
    # The program and its arguments, without quotes, redirections or leading assignments.
    words: list[str]
    # These variables are assigned before the command. With no words, they stay in force.
    assigned: Mapping[str, str]
    # Whether it is in a branch or a function, and so may never run.
    conditional: bool = False


class _UnreadableError(Exception):
    """The text has syntax that this module does not follow."""


def commands_in(
    text: str, params: Mapping[str, str], variables: Mapping[str, str]
) -> list[Command]:
    """Return the simple commands of `text` in order, up to the first that cannot be read."""
    commands = []
    with contextlib.suppress(_UnreadableError):
        for command in _Reader(text, params, variables).commands():
            commands.append(command)
    return commands


def split_assignments(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """Return the leading `NAME=VALUE` words, and the rest."""
    assigned: dict[str, str] = {}
    for index, word in enumerate(words):
        if not (match := _ASSIGNMENT.fullmatch(word)):
            return assigned, words[index:]
        assigned[match[1]] = UNKNOWN + match[3] if match[2] else match[3]
    return assigned, []


class _Reader:
    """Splits shell text into commands, and tracks its variables and its blocks."""

    def __init__(self, text: str, params: Mapping[str, str], variables: Mapping[str, str]) -> None:
        self._text = text
        self._params = params
        self._variables = dict(variables)
        self._at = 0
        self._expanded_characters = 0
        self._heredoc_delimiters: list[str] = []
        # Each open block's first word, and whether its body is conditional.
        self._blocks: list[tuple[str, bool]] = []
        # Whether the next command follows `||`, a test and `&&`, or a function's name.
        self._guarded = False

    def commands(self) -> Iterator[Command]:
        functions: set[str] = set()
        while self._at < len(self._text):
            words, operator = self._simple_command()
            ends_list = bool(words) and operator in (";", "&", "\n")
            if words[:1] == ["function"] or operator == "()":
                functions.update(words[:2])
                self._guarded, ends_list = True, False
                words = words[2:] if words[:1] == ["function"] else []
            assigned, words = split_assignments(self._follow_keywords(words))
            conditional = self._guarded or any(branch for _, branch in self._blocks)
            program = words[0] if words else ""
            if program == "export":
                assigned, words = split_assignments(words[1:])[0], []
            if program in _SETTERS:
                self._variables.clear()
            if not words:
                if conditional:
                    assigned = {name: UNKNOWN + text for name, text in assigned.items()}
                self._variables.update(assigned)
            if (words or assigned) and program not in functions:
                yield Command(words, assigned, conditional)
            if operator == "||" or (operator == "&&" and program in (*_TESTS, *functions)):
                self._guarded = True
            elif operator == "(":
                self._open("(", conditional=False)
            elif operator == ")" and self._blocks and self._blocks[-1][0] == "(":
                self._blocks.pop()
            elif ends_list:
                self._guarded = False

    def _follow_keywords(self, words: list[str]) -> list[str]:
        """Opens and closes blocks, and returns the words after the keywords."""
        for index, word in enumerate(words):
            if word == "for":
                self._open(word, conditional=False)
                self._variables.pop("".join(words[index + 1 : index + 2]), None)
                break
            if word in ("fi", "esac", "done", "}"):
                del self._blocks[-1:]
            elif word in (*_BRANCHES, "{"):
                self._open(word, conditional=word in _BRANCHES)
            elif word not in ("then", "else", "elif", "do", "!"):
                return words[index:]
        return []

    def _open(self, keyword: str, *, conditional: bool) -> None:
        if len(self._blocks) >= MAX_DEPTH:
            raise _UnreadableError
        self._blocks.append((keyword, conditional or self._guarded))
        self._guarded = False

    def _simple_command(self) -> tuple[list[str], str]:
        """Read the words up to the next operator, and that operator."""
        words: list[str] = []
        while self._take(_BLANK) and self._at < len(self._text):
            if redirection := self._take(_REDIRECTION):
                target = "".join(self._word(split=False))
                if redirection[1] in ("<<", "<<-"):
                    self._heredoc_delimiters.append(target)
            elif operator := self._take(_OPERATOR):
                if operator[0].startswith("(("):
                    words.append("((")
                    continue
                if operator[0] == "\n":
                    self._skip_heredocs()
                return words, "".join(operator[0].split(" "))
            else:
                words += self._word(split=not _ASSIGNMENT_START.match(self._text, self._at))
                if self._text[self._at - 1] == "=" and words and self._take(_ARRAY):
                    words[-1] += UNKNOWN
        return words, ""

    def _word(self, *, split: bool) -> list[str]:
        """Read one word, or several where an unquoted variable has spaces in it."""
        start, words = self._at, [""]
        while part := self._take(_WORD_PART):
            text = part[part.lastgroup or 0]
            if part.lastgroup == "expansion":
                value = self._expand(text)
                splits = split and not REFERENCE.match(text)
                first, *others = (value.split() or [""]) if splits else [value]
                words[-1] += first
                words += others
            elif part.lastgroup == "double":
                words[-1] += _IN_DOUBLE_QUOTES.sub(
                    lambda match: (match[1] or "").strip("\n") or self._expand(match[2] or ""), text
                )
            elif part.lastgroup == "single":
                words[-1] += REFERENCE.sub(lambda match: self._expand(match[0]), text)
            elif part[0] != "\\\n":
                words[-1] += text
        if self._at == start:
            raise _UnreadableError
        return [word for word in words if word] or ([] if self._text[start] == "$" else [""])

    def _expand(self, expansion: str) -> str:
        if reference := REFERENCE.match(expansion):
            value = self._params.get(reference[1])
        else:
            value = self._variables.get(expansion.strip("${}"))
        if value is None or self._expanded_characters + len(value) > _MAX_EXPANDED_CHARACTERS:
            return expansion and UNKNOWN + "".join(expansion.split())
        self._expanded_characters += len(value)
        return value

    def _skip_heredocs(self) -> None:
        for delimiter in self._heredoc_delimiters:
            end = re.compile(rf"^\t*{re.escape(delimiter)}$", re.MULTILINE)
            match = end.search(self._text, self._at)
            self._at = match.end() if match else len(self._text)
        self._heredoc_delimiters.clear()

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._text, self._at):
            self._at = match.end()
        return match
