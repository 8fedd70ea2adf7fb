"""Requirements are built again whenever anything that pip would read has changed."""

import functools
import http.server
import os
import subprocess
import tarfile
import threading

import environments
import pytest
from repositories import committed, write

from yarn_gpu.client import requirements
from yarn_gpu.client.requirements import Recipe


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("PIP_", "XDG_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    (tmp_path / "job").mkdir()
    return tmp_path / "job"


@pytest.fixture
def builds(folder, tmp_path, monkeypatch):
    """Whether a submit would build now. pip itself is left to the last tests."""
    made, keys = [], {}

    def install(_, venv):
        made.append(write(venv, {"bin/python": ""}))
        return set()

    def check(workdir=folder):
        made.clear()
        recipe = Recipe(workdir / "requirements.txt", "python", workdir)
        recipe.build(tmp_path / f"venv{keys.setdefault(ascii(recipe.key), len(keys))}", print)
        return bool(made)

    monkeypatch.setattr(Recipe, "_install", install)
    return check


@pytest.mark.parametrize(
    ("text", "changed"),
    [
        ("-r more.txt", "more.txt"),
        ("-rsub/a.txt", "sub/b.txt"),
        ("-r sub/a.txt", "sub/wheels/a.whl"),
        ("--constraint='my pins.txt'", "my pins.txt"),
        ("# ends in a backslash \\\n--requirem \\\n  more.txt", "more.txt"),
        ("-r file://${HERE}/more.txt", "more.txt"),
        ("--no-index --find-links wheels\na", "wheels/a.whl"),
        ("-f not-yet", "not-yet/a.whl"),
        ("-f file://${HERE}/my%20wheels", "my wheels/a.whl"),
        ("-f ~/wheels", "../home/wheels/a.whl"),
        ("--extra-index-url file://${HERE}/simple", "simple/a/index.html"),
        ("a-1-py3-none-any.whl[x] ; python_version > '3' --hash=sha256:00", "a-1-py3-none-any.whl"),
        ("a-1.tar.gz", "a-1.tar.gz"),
        ("a [x] @ file://${HERE}/a.whl#sha256=00", "a.whl"),
        ("../lib[x]", "../lib/deep/module.py"),
        (".", "module.py"),
        ("-e .[dev]", "pyproject.toml"),
        ("--editable=lib", "lib/requirements/base.txt"),
        ("-e .", "kernels/fast.cu"),
        ("-e .", "package/__init__.py"),
        ("-e ../lib", "../lib/module.py"),
    ],
)
def test_a_change_to_a_local_input(folder, builds, monkeypatch, text, changed):
    monkeypatch.setenv("HERE", str(folder))
    files = dict.fromkeys(["more.txt", "my pins.txt", "sub/b.txt"], "")
    write(folder, {**files, "sub/a.txt": "-c b.txt\n-f wheels", "requirements.txt": text})
    assert [builds(), builds()] == [True, False]
    write(folder, {changed: "one"})
    assert [builds(), builds()] == [True, False]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "latin-1"])
def test_an_included_file_counts_in_every_encoding_that_pip_reads(folder, builds, encoding):
    text = f"# coding: {encoding}\r\n" * (encoding == "latin-1") + "-r möre.txt\r\n"
    (write(folder, {"möre.txt": "a==1"}) / "requirements.txt").write_text(text, encoding=encoding)
    builds()
    write(folder, {"möre.txt": "a==2"})
    assert builds()


def test_variables_and_pips_configuration_count(folder, builds, monkeypatch):
    write(folder, {"requirements.txt": "a==${VERSION}", "pins.txt": ""})
    changes = [
        lambda: monkeypatch.setenv("VERSION", "2"),
        lambda: monkeypatch.setenv("PIP_INDEX_URL", "https://me:one@example.com/simple"),
        lambda: monkeypatch.setenv("PIP_CONSTRAINT", f"{folder}/pins.txt"),
        lambda: write(folder, {"pins.txt": "b<2"}),
        lambda: write(folder, {"../home/.config/pip/pip.conf": "[install]\nfind-links=a\n b"}),
        lambda: write(folder, {"b/a.whl": ""}),
    ]
    builds()
    for change in changes:
        change()
        assert [builds(), builds()] == [True, False]
    monkeypatch.setenv("PIP_INDEX_URL", "https://me:renewed@example.com/simple")
    monkeypatch.setenv("PIP_TIMEOUT", "5")
    assert not builds()


def test_what_pip_would_not_read_brings_no_build(folder, builds, tmp_path):
    write(folder, {"requirements.txt": "numpy>=2 # ./note\n-e .\n-f .\n./lib", "lib/setup.py": ""})
    builds()
    junk = ["train.py", "numpy/a", "lib/build/a", "lib/a.egg-info/b", "lib/.git/index"]
    write(folder, {**dict.fromkeys(junk, "new"), "lib/setup.py": ""})
    assert not builds()
    one, two = (write(tmp_path / name, {"requirements.txt": "numpy"}) for name in "ab")
    assert [builds(one), builds(two)] == [True, False]


def test_a_branch_and_a_url_are_asked_for_changes(folder, builds, tmp_path, capsys):
    library = committed(tmp_path / "library", {"a.py": "1"})
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=library)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/pins.txt"
        write(library, {"pins.txt": "b<2"})
        write(folder, {"requirements.txt": f"a @ git+{library.as_uri()}\n-c {url}"})
        assert [builds(), builds()] == [True, False]
        committed(library, {"a.py": "2"})
        assert [builds(), builds()] == [True, False]
        write(library, {"pins.txt": "b<3"})
        assert [builds(), builds()] == [True, False]
        server.shutdown()
    assert not builds()
    assert f"cannot tell whether {url} has changed" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.extended
def test_pip_installs_the_new_code_of_every_kind_of_local_source(folder, tmp_path):
    """`deep` is known only to pip, as a dependency of `plain`."""
    names = ["greeter", "packed", "plain", "outside", "deep"]
    (folder / "wheels").mkdir()
    text = "--no-index\n-f wheels\ngreeter\npacked\n./plain\n-e ../outside\n"
    write(folder, {"requirements.txt": text})

    def change(value):
        environments.wheel(folder / "wheels", value=value)
        with tarfile.open(folder / "wheels/packed-1.0.tar.gz", "w:gz") as archive:
            archive.add(environments.project(tmp_path / "packed", "packed", value), "packed-1.0")
        deep = environments.project(tmp_path / "deep", "deep", value)
        environments.project(folder / "plain", "plain", value, [f"deep @ {deep.as_uri()}"])
        environments.project(tmp_path / "outside", "outside", value)

    def values():
        recipe = Recipe(folder / "requirements.txt", requirements.find_python(None), folder)
        recipe.build(venv := tmp_path / "venv", said.append)
        write(tmp_path, {"outside/src/outside.py": "raise SystemExit('read in place')"})
        show = f"print(*(__import__(name).VALUE for name in {names}))"
        printed = subprocess.check_output([venv / "bin/python", "-c", show], text=True)
        environments.project(tmp_path / "outside", "outside", "first")
        return printed.split()

    said = []
    change("first")
    assert values() == values() == ["first"] * 5
    assert len(said) == 1
    environments.project(tmp_path / "deep", "deep", "second")
    assert values() == [*["first"] * 4, "second"]
    change("third")
    assert values() == ["third"] * 5
