"""`${params.NAME}` in a shell line.

A value never enters the line. It travels in a variable, and the reference becomes an expansion of
that variable, quoted to suit its place. A shell does not parse what a variable expands to, so
even a line that this scanner misreads cannot turn a value into code.
"""

import enum
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from yarn_gpu.spec.params import PREFIX, REFERENCE, ParamError, name_in

MAX_DEPTH = 32

_INTEGER = re.compile(r"-?(0|[1-9][0-9]*)")
_KEYWORD = re.compile(r"(case|esac|if|then|elif|else|while|until|do|time|[{!])(?=[\s;&|()]|\Z)")
_HEREDOC = re.compile(r"""<<(-?)[ \t]*((?:'[^']*'|"[^"]*"|\\.|[^\s;&|()<>'"\\])*)""")
_QUOTING = re.compile(r"""'([^']*)'|"([^"]*)"|\\(.)""")
_LINE = re.compile(r".*\n?")
_CONTINUED_LINE = re.compile(r"(?:\\[\s\S]?|[^\\\n])*\n?")
_BACKTICKS = re.compile(r"`((?:\\[\s\S]|[^\\`])*)`")
_BRACE_OPERATOR = re.compile(r"\$\{(?:\w+(?:\[[\w@*]+\])?|[@*])(?:(:?[-=+?])|[#%/])")


class Quoting(enum.Enum):
    """The quoting context in which a reference stands."""

    BARE = enum.auto()
    DOUBLE = enum.auto()  # also a here-document
    SINGLE = enum.auto()
    DOLLAR_SINGLE = enum.auto()
    ARITHMETIC = enum.auto()


# In each context, this text expands a variable to exactly its value.
_EXPANSIONS = {
    Quoting.BARE: '"${%s}"',
    Quoting.DOUBLE: "${%s}",
    Quoting.SINGLE: "'\"${%s}\"'",
    Quoting.DOLLAR_SINGLE: "'\"${%s}\"$'",
    Quoting.ARITHMETIC: "${%s}",
}


class ShellLine(NamedTuple):
    text: str
    env: dict[str, str]


@dataclass
class SimpleCommand:
    # The words are as written, with their quotes. A redirection's operator is a word too.
    words: list[str] = field(default_factory=list)
    heredocs: list[str] = field(default_factory=list)
    follows_pipe: bool = False


@dataclass
class Reading:
    """What the scanner has found in a text, at any depth."""

    # The variable that carries each param.
    variables: dict[str, str] = field(default_factory=dict)
    # The param of each reference, and where it stands.
    references: list[tuple[str, Quoting]] = field(default_factory=list)
    commands: list[SimpleCommand] = field(default_factory=list)


def read(text: str, params: Mapping[str, str]) -> Reading:
    """Scan shell text for its commands and references. Raises `ParamError`."""
    reading = Reading()
    _Scanner(text, params, reading, depth=0).commands()
    reading.commands = [command for command in reading.commands if command.words]
    return reading


def bind(line: str, params: Mapping[str, str]) -> ShellLine:
    """Rewrite `line` to take its params from variables. Raises `ParamError`."""
    if PREFIX not in line:
        return ShellLine(line, {})
    reading = Reading()
    scanner = _Scanner(line, params, reading, depth=0)
    scanner.commands()
    env = {variable: params[name] for name, variable in reading.variables.items()}
    return ShellLine(scanner.result(), env)


class _Heredoc(NamedTuple):
    delimiter: str
    quoted: bool
    strips_tabs: bool
    operator_at: int  # in the output


class _Scanner:
    """Copies shell text, and follows its quoting just far enough to rewrite each reference."""

    def __init__(self, text: str, params: Mapping[str, str], reading: Reading, depth: int) -> None:
        self._text = text
        self._params = params
        self._reading = reading
        self._depth = depth
        self._at = 0
        self._out: list[str] = []

    def result(self) -> str:
        return "".join(self._out)

    def commands(self, *, until_paren: bool = False) -> None:
        opened: list[str] = []  # "(" and "case", whose patterns end in a lone ")"
        heredocs: list[tuple[_Heredoc, SimpleCommand]] = []
        command = self._new_command()
        starts_word = starts_command = True
        while char := self._peek():
            if self._sees("\\\n"):
                self._copy(2)
            elif char in " \t":
                self._copy(1)
                starts_word = True
            elif starts_word and char == "#":
                self._copy(len(self._match(_LINE).removesuffix("\n")))
            elif starts_command and (keyword := self._match(_KEYWORD)):
                self._copy(len(keyword))
                if keyword == "case":
                    opened.append("case")
                elif keyword == "esac" and opened[-1:] == ["case"]:
                    opened.pop()
            elif self._sees("(("):
                self._arithmetic(1, "(", ")")
            elif self._sees("<<<"):
                self._copy(3)
                command.words += ["<<<", ""]
            elif self._sees("<<"):
                heredocs.append((self._heredoc_operator(), command))
            elif char in ";&|()<>\n":
                command = self._note_operator(char, command)
                self._copy(1)
                starts_word, starts_command = True, char not in "<>"
                if char == "(":
                    opened.append("(")
                elif char == ")" and opened[-1:] == ["("]:
                    opened.pop()
                elif char == ")" and not opened and until_paren:
                    return
                while char == "\n" and heredocs:
                    heredoc, reader = heredocs.pop(0)
                    reader.heredocs.append(self._heredoc_body(heredoc))
            else:
                words, start = command.words, self._at
                self._word_part()
                if not words or (starts_word and words[-1]):
                    words.append("")
                words[-1] += self._text[start : self._at]
                starts_word = starts_command = False
        if until_paren:
            raise ParamError("a $( is never closed")

    def _note_operator(self, char: str, command: SimpleCommand) -> SimpleCommand:
        """Record an operator, and return the command that the next word belongs to."""
        if char in "<>":
            if command.words[-1:] != [char]:
                command.words.append(char)
        elif command.words and not (char == "&" and command.words[-1] == ">"):
            command = self._new_command()
        if char == "|":
            command.follows_pipe = self._text[self._at - 1 : self._at + 2].count("|") == 1
        return command

    def _new_command(self) -> SimpleCommand:
        self._reading.commands.append(command := SimpleCommand())
        return command

    def _word_part(self) -> None:
        if self._sees("$'"):
            self._quoted(2, Quoting.DOLLAR_SINGLE)
        elif self._sees("'"):
            self._quoted(1, Quoting.SINGLE)
        elif self._sees('"'):
            self._quoted(1, Quoting.DOUBLE)
        else:
            self._expansion(Quoting.BARE)

    def _quoted(self, opener: int, quoting: Quoting) -> None:
        self._copy(opener)
        quote = self._text[self._at - 1]
        while self._peek(closing=quote) != quote:
            if quote == '"':
                self._expansion(quoting)
            elif not self._reference(quoting):
                self._copy(2 if quoting is Quoting.DOLLAR_SINGLE and self._sees("\\") else 1)
        self._copy(1)

    def _expansion(self, quoting: Quoting) -> None:
        """Pass one character, or one construct that starts with a backslash, `$` or backtick."""
        if self._reference(quoting):
            return
        self._depth = self._deeper()
        if self._sees("$" + PREFIX):
            self._out.append("\\")
            self._copy(1)
        elif self._sees("\\") or self._sees("$$"):
            self._copy(2)
        elif self._sees("$(("):
            self._arithmetic(2, "(", ")")
        elif self._sees("$["):
            self._arithmetic(2, "[", "]")
        elif self._sees("$("):
            self._copy(2)
            self.commands(until_paren=True)
        elif self._sees("${"):
            self._braces(quoting)
        elif self._sees("`"):
            self._backticks()
        else:
            self._copy(1)
        self._depth -= 1

    def _reference(self, quoting: Quoting) -> bool:
        reference = REFERENCE.match(self._text, self._at)
        if not reference:
            return False
        name = name_in(reference, self._params)
        # bash evaluates what a variable holds here, and that can run a command.
        if quoting is Quoting.ARITHMETIC and not _INTEGER.fullmatch(self._params[name]):
            raise ParamError(
                f"{reference[0]} is used in shell arithmetic, so it must be a whole number "
                f"with no leading zero, not {self._params[name]!r}"
            )
        variables = self._reading.variables
        variable = variables.setdefault(name, f"YARN_GPU_PARAM_{len(variables)}")
        self._reading.references.append((name, quoting))
        self._out.append(_EXPANSIONS[quoting] % variable)
        self._at = reference.end()
        return True

    def _arithmetic(self, opener: int, left: str, right: str) -> None:
        self._copy(opener)
        level = 1
        while level:
            char = self._peek(closing=left)
            level += (char == left) - (char == right)
            self._expansion(Quoting.ARITHMETIC)

    def _braces(self, quoting: Quoting) -> None:
        operator = _BRACE_OPERATOR.match(self._text, self._at)
        self._copy(2)
        while (char := self._peek(closing="${")) != "}":
            if not operator or quoting is Quoting.ARITHMETIC:  # an index or an offset
                self._expansion(Quoting.ARITHMETIC)
            elif quoting is Quoting.DOUBLE and operator[1] and char != '"':
                self._expansion(quoting)  # single quotes are plain text here
            else:
                self._word_part()
        self._copy(1)

    def _backticks(self) -> None:
        whole = self._match(_BACKTICKS)
        if not whole:
            raise ParamError("a ` is never closed")
        if PREFIX not in whole:
            self._copy(len(whole))
            return
        # Shells disagree on what escapes mean in backticks, and $(...) needs none.
        if re.search(r'\\[\\`$"]', whole):
            raise ParamError("a param is inside `...` that has backslashes; write $(...) instead")
        inner = self._nested(whole[1:-1])
        inner.commands()
        self._out.append("`" + inner.result().replace("\\", "\\\\") + "`")
        self._at += len(whole)

    def _heredoc_operator(self) -> _Heredoc:
        match = _HEREDOC.match(self._text, self._at)
        assert match
        if PREFIX in match[2]:
            raise ParamError("a param cannot be the delimiter of a here-document")
        delimiter = _QUOTING.sub(lambda part: "".join(part.groups("")), match[2])
        self._copy(len(match[0]))
        return _Heredoc(delimiter, delimiter != match[2], bool(match[1]), len(self._out) - 1)

    def _heredoc_body(self, heredoc: _Heredoc) -> str:
        """Copy a here-document's body, and return it as it was written."""
        lines = []
        while line := self._match(_LINE if heredoc.quoted else _CONTINUED_LINE):
            self._at += len(line)
            stripped = line.lstrip("\t") if heredoc.strips_tabs else line
            if stripped.removesuffix("\n") == heredoc.delimiter:
                break
            lines.append(line)
        body = written = "".join(lines)
        if PREFIX not in body:
            self._out += [body, line]
            return written

        if heredoc.quoted:
            # Nothing expands under a quoted delimiter, so unquote it and escape the body instead.
            body = re.sub(rf"(?!{re.escape(PREFIX)})[\\`$]", r"\\\g<0>", body)
            delimiter = "YARN_GPU_END"
            while delimiter in body:
                delimiter *= 2
            self._out[heredoc.operator_at] = ("<<-" if heredoc.strips_tabs else "<<") + delimiter
            line = line and delimiter + "\n"
        inner = self._nested(body)
        while inner._peek():
            inner._expansion(Quoting.DOUBLE)
        self._out += [inner.result(), line]
        return written

    def _nested(self, text: str) -> "_Scanner":
        return _Scanner(text, self._params, self._reading, self._deeper())

    def _deeper(self) -> int:
        if self._depth >= MAX_DEPTH:
            raise ParamError(f"the line is nested more than {MAX_DEPTH} levels deep")
        return self._depth + 1

    def _peek(self, closing: str = "") -> str:
        char = self._text[self._at : self._at + 1]
        if closing and not char:
            raise ParamError(f"a {closing} is never closed")
        return char

    def _sees(self, text: str) -> bool:
        return self._text.startswith(text, self._at)

    def _match(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self._text, self._at)
        return match[0] if match else ""

    def _copy(self, count: int) -> None:
        self._out.append(self._text[self._at : self._at + count])
        self._at += count
