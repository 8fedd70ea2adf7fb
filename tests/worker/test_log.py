import asyncio
import json
import pprint
import re
import shlex
import subprocess
import textwrap
from urllib.parse import quote, urlencode

import pytest
import yaml

from yarn_gpu.storage.job_folder import JobFolder
from yarn_gpu.storage.records import SupersededError
from yarn_gpu.worker.logs.log import Log
from yarn_gpu.worker.logs.output import MAX_LINE_CHARACTERS, ProcessOutput


def logged(tmp_path, pieces, secrets=()):
    files = JobFolder(str(tmp_path)).logs(1, 0)

    async def write():
        log = Log(files, secrets)
        output = ProcessOutput(log, 0)
        for piece in pieces:
            await output.write("stdout", piece)
        output.close()
        await log.close()

    asyncio.run(write())
    data = b""
    while more := files.read(len(data))[1]:
        data += more
    return [json.loads(line)["text"] for line in data.splitlines()]


@pytest.mark.parametrize(
    ("pieces", "lines"),
    [
        ([b"a\n\nb"], ["a", "", "b"]),
        ([b"a\r", b"\nb\r\n"], ["a", "b"]),
        ([b"\xc3", b"\xa9\n"], ["é"]),
        ([b"\xff\x00\n"], ["\\xff\0"]),
        ([b"\r1%\r2%", b"\r3%", b"\r4%\n"], ["1%", "4%"]),
    ],
)
def test_bytes_become_lines(tmp_path, pieces, lines):
    assert logged(tmp_path, pieces) == lines


def test_an_endless_line_is_kept_in_pieces(tmp_path):
    lines = logged(tmp_path, [b"x" * 50_000] * 10)
    assert (max(map(len, lines)), sum(map(len, lines))) == (MAX_LINE_CHARACTERS, 500_000)


def test_secrets_are_masked_even_across_writes(tmp_path):
    pieces = [b"key=hunt", b"er2\n", b"second line\n"]
    assert logged(tmp_path, pieces, ["hunter2", "first line\nsecond line"]) == ["key=***", "***"]


def test_a_long_log_is_whole_and_in_few_files(tmp_path):
    pieces = [b"".join(b"%d\n" % (p * 1000 + n) for n in range(1000)) for p in range(60)]
    assert logged(tmp_path, pieces) == [str(number) for number in range(60_000)]
    assert 2 <= len(list((tmp_path / "logs/attempt-1/worker-0").iterdir())) <= 6


def test_a_stored_file_is_never_replaced(tmp_path):
    store = JobFolder(str(tmp_path)).store
    store.create("a/b", b"first")
    with pytest.raises(FileExistsError):
        store.create("a/b", b"second")
    assert (store.read("a/b"), [path.name for path in (tmp_path / "a").iterdir()]) == (
        b"first",
        ["b"],
    )


def test_a_later_claim_fences_out_an_earlier_allocation(tmp_path):
    folder = JobFolder(str(tmp_path)).records
    folder.claim(1)
    folder.claim(3)
    for stale in (lambda: folder.check_claim(1), lambda: folder.claim(2)):
        with pytest.raises(SupersededError):
            stale()
    assert folder.claim(4) == (3, {})


SECRET = "s3c\\r'et \"k/y+é$&<x>_0123456789"


def in_bash(script):
    done = subprocess.run(
        ["bash", "-c", script], env={"KEY": SECRET, "LC_ALL": "C.UTF-8"}, capture_output=True
    )
    return (done.stdout + done.stderr).decode()


SPELLINGS = {
    "repr": lambda: repr({"key": SECRET}),
    "repr of bytes": lambda: repr(SECRET.encode()),
    "repr of a repr": lambda: repr(KeyError(repr(SECRET))),
    "JSON": lambda: json.dumps(SECRET),
    "JSON in a repr": lambda: repr(json.dumps(SECRET, ensure_ascii=False)),
    "JSON in JSON": lambda: json.dumps(json.dumps(SECRET)),
    "a URL's path": lambda: f"https://example.com/{quote(SECRET)}",
    "a URL's query": lambda: urlencode({"key": SECRET}),
    "shlex": lambda: shlex.join(["login", SECRET]),
    "set -x": lambda: in_bash('set -x; : "$KEY"'),
    "printf %q": lambda: in_bash('printf %q "$KEY"'),
    "declare -p": lambda: in_bash("declare -p KEY"),
    "YAML": lambda: yaml.safe_dump({"key": SECRET}),
    "pprint": lambda: pprint.pformat({"key": SECRET}, width=20),
    "wrapped": lambda: textwrap.fill(SECRET, 11, subsequent_indent="│ "),
}


@pytest.mark.parametrize("how", SPELLINGS)
def test_a_secret_is_masked_however_it_is_spelled(tmp_path, how):
    text = f"before\n{SPELLINGS[how]()}\nafter\n"
    lines = logged(tmp_path, [text.encode()], [SECRET])
    assert (lines[0], lines[-1], len(lines)) == ("before", "after", text.count("\n"))
    assert "***" in lines[1]
    assert not re.search("s3c|k/y|k%2F|[0-9]{3}", "".join(lines)), lines


@pytest.mark.parametrize(
    ("secret", "pieces", "lines"),
    [
        (
            "abcdefghijklmnop",
            [b"k=abcdefghij\n", b"  klm\n", b"nop!\n"],
            ["k=***", "  ***", "***!"],
        ),
        ("abcdefghijklmnop", [b"abcdefghij\nother\n"], ["abcdefghij", "other"]),
        ("ab\ncd\nef", [rb"'ab\ncd\nef'"], ["'***'"]),
    ],
)
def test_a_secret_is_masked_over_several_lines(tmp_path, secret, pieces, lines):
    assert logged(tmp_path, pieces, [secret]) == lines


def test_a_fence_that_comes_late_does_not_end_the_next_allocation(tmp_path):
    folder = JobFolder(str(tmp_path))
    records, create = folder.records, folder.store.create
    records.claim(1)

    def create_after_the_next_master(path, data):
        folder.store.create = create
        records.claim(2)
        create(path, data)

    folder.store.create = create_after_the_next_master
    records.fence(1)
    assert folder.store.names("records") == ["00000001.json", "00000002.json"]
    records.fence(2)
    with pytest.raises(SupersededError):
        records.check_claim(2)
