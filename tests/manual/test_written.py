"""Every command, job file and program in the manual, checked without being run."""

import ast
import contextlib
import re
from pathlib import Path

import click
import jsonschema
import pytest
import yaml
from harness import ROOT
from manual.pages import PAGES, blocks, commands, prose

from yarn_gpu.base.yamlfile.convert import convert
from yarn_gpu.base.yamlfile.fields import fields_by_key
from yarn_gpu.base.yamlfile.parse import parse_text
from yarn_gpu.cli.main import root
from yarn_gpu.spec import JobSpec
from yarn_gpu.spec.schema import job_schema

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def resolve(words):
    command, context = root, click.Context(root, help_option_names=["-h", "--help"])
    while isinstance(command, click.Group) and words and not words[0].startswith("-"):
        name, *words = words
        command = command.get_command(context, name)
        assert command, f"there is no command {name}"
    return command, context, words


def parse(words):
    command, context, rest = resolve(words)
    with contextlib.suppress(click.exceptions.Exit):  # as --help does
        command.make_context(command.name, rest, parent=context)


def check_flags(usage):
    """For text with placeholders, which cannot be parsed."""
    command, context, rest = resolve(usage.partition(" -- ")[0].split())
    known = {
        flag for each in command.get_params(context) for flag in each.opts + each.secondary_opts
    }
    assert set(re.findall(r"(?<![\w-])--[\w-]+", " ".join(rest))) <= known, usage


@each_page
def test_the_command_line_accepts_every_command(page, monkeypatch):
    # The reader's files are not here.
    monkeypatch.setattr(click.Path, "convert", lambda _self, value, *_: Path(value))
    text = page.read_text()
    for block in blocks(text):
        prompted = "\n".join(re.findall(r"^\$ (.*)", block.text, re.MULTILINE))
        for words in commands(block.text if block.language in ("sh", "bash") else prompted):
            parse(words)
    for usage in re.findall(r"`yarn-gpu ([a-z][^`]*)`", prose(text)):
        check_flags(usage)


def test_the_reference_has_every_command_and_only_real_flags():
    table = (ROOT / "docs/cli.md").read_text().partition("## Commands")[2].partition("\n## ")[0]
    cells = re.findall(r"^\| (`.*?`) \| ", table, re.MULTILINE)
    usages = []
    for cell in cells:
        spans = re.findall(r"`([^`]*)`", cell)
        # A flag on its own goes with each command of its row.
        flags = " ".join(span for span in spans if span.startswith("-"))
        usages += [f"{span} {flags}" for span in spans if not span.startswith("-")]
    for usage in usages:
        check_flags(usage)
    assert {usage.split()[0] for usage in usages} == set(root.list_commands(None))


@each_page
def test_every_job_file_is_valid_and_every_program_compiles(page):
    for block in blocks(page.read_text()):
        where = f"{page.name}:{block.line}"
        if block.language == "python":
            ast.parse(block.text, where)
        if block.language != "yaml":
            continue
        keys = set(yaml.safe_load(block.text))
        if "command" in keys or keys <= set(fields_by_key(JobSpec)):
            text = block.text + "command: train\n" * ("command" not in keys)
            convert(parse_text(text, lambda _, where=where: where), JobSpec)
            # Editors read YAML 1.2. PyYAML reads 1.1, in which the key `on` is true.
            jsonschema.validate(yaml.safe_load(re.sub(r"\bon:", '"on":', text)), job_schema())


def test_these_checks_find_commands_and_mistakes():
    script = """
        job=$(yarn-gpu submit job.yaml \\
            --set 'a=b c')   # it's a comment
        eval "$(yarn-gpu sandbox env)"
        sudo -u yarn-gpu yarn-gpu list > out && /opt/bin/yarn-gpu wait "$job" 2> /dev/null | cat
        chown yarn-gpu /yarn-gpu
    """
    assert list(commands(script)) == [
        ["submit", "job.yaml", "--set", "a=b c"],
        ["sandbox", "env"],
        ["list"],
        ["wait", "$job"],
    ]
    for wrong in ("status", "status 1 --folow", "logs 1 --rank x", "token delete 1", "stats 1"):
        with pytest.raises((click.UsageError, AssertionError)):
            parse(wrong.split())
    with pytest.raises(AssertionError):
        check_flags("logs JOB [--ranks N]")
