"""Of what a job prints, a terminal gets only the text and its colours."""

import re

import pytest
from terminals import Terminal

from yarn_gpu.base.output import only_colours

RESET = "\x1b[0m"
PRINTED = "\x1b]0;title\x07\x1b[2J\x1b[31mred\x1b[0m\x08\x9b1A end"


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("a\tb \u00a0é 👩\u200d🔬 █", "a\tb \u00a0é 👩\u200d🔬 █"),
        (f"\x1b[01;31ma{RESET} b", f"\x1b[01;31ma{RESET} b"),
        ("\x1b[38;5;8;48;2;0;8;9ma", f"\x1b[38;5;8;48;2;0;8;9ma{RESET}"),
        ("\x1b[92ma\x1b[m", f"\x1b[92ma\x1b[m{RESET}"),
        ("\x1b[8ma\x1b[1;8mb\x1b[>4;2m", "ab"),
        ("50%\x1b[A\x1b[2K\x1b[?25l\x1b[6n", "50%"),
        ("\x1b]52;c;eA==\x07", r"\x1b]52;c;eA==\x07"),
        ("\x1bc\x1bP$q\x1b\\", r"\x1bc\x1bP$q\x1b" + "\\"),
        ("\x1b\x1b[K[2J", r"\x1b[2J"),
        ("a\rb\x08\x0e\x9b2J\u202e", r"a\rb\x08\x0e\x9b2J\u202e"),
    ],
)
def test_only_colours_pass(line, shown):
    assert only_colours(line) == shown


@pytest.mark.slow
def test_no_command_lets_a_job_drive_the_terminal_and_a_pipe_gets_everything(cluster):
    program = f"text = {PRINTED!a}; open(text, 'w').close(); print(text); raise OSError(text)"
    path = cluster.job_file(["python", "job.py"], {"job.py": program})
    job = cluster.run("submit", path).stdout.strip()
    cluster.until_state(job, "FAILED")
    assert f"] {PRINTED}\n" in cluster.run("logs", job).stdout
    commands = [("logs", job), ("status", job), ("outputs", job), ("run", "--", "python", "job.py")]
    for command in commands:
        with Terminal(cluster, *command, cwd=path.parent) as terminal:
            terminal.exit_code()
        shown = terminal.unread.decode()
        assert "title" in shown, command
        assert ("\x1b[31mred" in shown) == (command[0] in ("logs", "run"))
        assert not re.search(r"\x1b(?!\[(31|0)m)|[\x07\x08\x9b]", shown), command
