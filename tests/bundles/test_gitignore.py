"""A snapshot holds the files that git itself would add."""

import io
import random
import tarfile

import pytest
from repositories import git

from yarn_gpu.bundles import snapshot

FILES = [
    *["a.log", "b.txt", "#c", "!d", " e", "f ", "é.log", "1", "[x]", "new\nline.log"],
    *[":(top)a.log", ":!b.txt", "*", "back\\slash"],
    *["data/a.log", "data/b.txt", "data/data", "data/deep/a.log", "data/deep/keep/b.txt"],
    *["src/a.log", "src/b.txt", "src/data/b.txt", "src/x.log/b.txt", "src/deep"],
]
PATTERNS = [
    *[
        "*",
        "**",
        "*/",
        "/*",
        "**/",
        "/**",
        "*.log",
        "/*.log",
        "*.log/",
        "?.txt",
        "[ab].*",
        "[!a].*",
    ],
    *["data", "data/", "/data", "data/*", "data/**", "data/**/", "**/data", "**/deep/**", "d**"],
    *["data/deep", "deep/", "data/**/b.txt", "*/b.txt", "src", "src/data/", "keep", "b.txt  "],
    *["#c", "\\#c", "\\!d", " e", "f\\ ", "f ", "\\[x]", "[x", "a.log\\", "/", "", "a.log\r"],
    *[
        "./a.log",
        "data//",
        "[0-9]",
        "[[:digit:]]",
        "[z-a]",
        "[^a].*",
        "data?a.log",
        "data[!x]a.log",
    ],
]


def packed(folder):
    out = io.BytesIO()
    snapshot.pack(folder, out)
    with tarfile.open(fileobj=io.BytesIO(out.getvalue())) as tar:
        return {member.name for member in tar if not member.isdir()}


def added(folder):
    return set(git(folder, "ls-files", "-z", "-o", "--exclude-standard").decode().split("\0")[:-1])


@pytest.fixture
def repository(tmp_path):
    tmp_path /= "dépôt"
    tmp_path.mkdir()
    git(tmp_path, "init", "-q")
    for name in FILES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "src/keep").symlink_to("nowhere")
    return tmp_path


@pytest.fixture(params=["in a repository", "with no repository"])
def shipped(request):
    def without_git(folder):
        (folder / ".git").rename(aside := folder.with_name("aside"))
        try:
            return packed(folder)
        finally:
            aside.rename(folder / ".git")

    return packed if request.param == "in a repository" else without_git


def test_each_pattern(repository, shipped):
    differences = {}
    for pattern in PATTERNS:
        (repository / ".gitignore").write_bytes(f"{pattern}\n".encode())
        differences[pattern] = shipped(repository) ^ added(repository)
    assert {pattern: names for pattern, names in differences.items() if names} == {}


def test_negated_patterns_in_nested_files(repository, shipped):
    rng = random.Random(1)
    for _ in range(100):
        rules = {
            folder: [rng.choice(["", "!"]) + pattern for pattern in rng.sample(PATTERNS, 5)]
            for folder in (".", "data", "src")
        }
        for folder, lines in rules.items():
            (repository / folder / ".gitignore").write_bytes("\n".join(lines).encode())
        assert shipped(repository) == added(repository), rules


def test_the_rules_of_parent_folders_apply(repository):
    (repository / ".gitignore").write_text("\ufeff*.log\r\n/b.txt\r\n/src/data\r\n")
    assert packed(repository / "src") == added(repository / "src") == {"b.txt", "deep", "keep"}


def test_rules_stop_at_a_repository(repository):
    (repository / ".gitignore").write_text("*.log\n")
    git(repository / "src", "init", "-q")
    assert "a.log" in packed(repository / "src")
    assert {"src/a.log", "data/a.log"} & packed(repository) == {"src/a.log"}


def test_a_workdir_that_its_repository_ignores_is_not_emptied(repository):
    (repository / ".gitignore").write_text("*\n")
    assert packed(repository / "data/deep") == {"a.log", "keep/b.txt"}
