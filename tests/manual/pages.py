"""The manual's code blocks, and the `yarn-gpu` commands in them. See docs/testing.md."""

import re
import shlex
import textwrap
from dataclasses import dataclass

from harness import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]

_BLOCK = re.compile(r"(<!-- not run: .*-->\s*)?^( *)```(\w*)\n((?s:.*?))^\2```$", re.MULTILINE)
_FILE = re.compile(r"# ([\w./-]+\.(?:yaml|py))\n")
_SUBSTITUTION = re.compile(r"\$\(([^()]*)\)")
_SEPARATORS = {";", "&", "&&", "|", "||", "(", ")", "!", "if", "then", "do", "until", "while"}
# What may stand before the program.
_PREFIX = re.compile(r"(\w+=\S* |as_scheduler |sudo -u \S+ |timeout \S+ |time )*(\S*/)?yarn-gpu")


@dataclass(frozen=True)
class Block:
    line: int
    language: str
    text: str
    runs: bool

    @property
    def file(self):
        """The name under which the reader is to save it."""
        named = _FILE.match(self.text)
        return named[1] if named and self.language in ("yaml", "python") else None


def blocks(text):
    return [
        Block(text.count("\n", 0, m.start(4)), m[3], textwrap.dedent(m[4]), runs=not m[1])
        for m in _BLOCK.finditer(text)
    ]


def prose(text):
    return _BLOCK.sub("", text)


def commands(script):
    """The arguments of each `yarn-gpu` that `script` would run."""
    script = script.replace("\\\n", " ")
    while inner := _SUBSTITUTION.search(script):
        yield from commands(inner[1])
        script = f"{script[: inner.start()]}1{script[inner.end() :]}"
    lines = iter(script.splitlines())
    for line in lines:
        if "yarn-gpu" not in line:
            continue
        while (words := _words(line)) is None:
            line += "\n" + next(lines)
        simple = []
        for word in (*words, ";"):
            if word not in _SEPARATORS:
                simple.append(word)
                continue
            for count in range(1, len(simple) + 1):
                if _PREFIX.fullmatch(" ".join(simple[:count])):
                    yield _without_redirections(simple[count:])
                    break
            simple = []


def _words(line):
    """None while a quote is open."""
    lexer = shlex.shlex(re.sub(r" 2>", " >", line), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        return list(lexer)
    except ValueError:
        return None


def _without_redirections(words):
    ends = (index for index, word in enumerate(words) if re.fullmatch("[<>]+&?", word))
    return words[: next(ends, None)]
