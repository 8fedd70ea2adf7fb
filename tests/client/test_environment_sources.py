"""What the client and a worker make of an environment, with no scheduler between them."""

import json
import os
import subprocess
import sys
import tarfile

import conda_forge
import environments
import pytest
from environments import site

from yarn_gpu import JobSpec, Runtime
from yarn_gpu.bundles.environment import base_python
from yarn_gpu.bundles.environment.interpreter import BROUGHT_ARCHIVE
from yarn_gpu.cli.progress import Progress
from yarn_gpu.client.environment_source import Source
from yarn_gpu.errors import BadInputError
from yarn_gpu.spec import load_spec
from yarn_gpu.storage.store import open_store
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu.worker.setup.job_runtime import activate_runtime


@pytest.fixture(autouse=True)
def workdir(tmp_path, monkeypatch):
    monkeypatch.setenv("YARN_GPU_HOME", str(tmp_path / "home"))
    for name in ("project", "container/work"):
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "container")
    return tmp_path / "project"


def ship(workdir, **runtime):
    """The id and the archive."""
    sent = workdir.with_name("sent.tar")
    source = Source(Runtime(**{k: str(v) for k, v in runtime.items()}), workdir, Progress())
    return source.ship(lambda _: False, lambda _, path: path.rename(sent)), sent


def run(workdir, command, environment_url="", **runtime):
    spec = JobSpec(command=command, runtime=Runtime(**runtime), workdir=str(workdir))
    env, work = {"PATH": os.defpath}, workdir.with_name("container") / "work"
    task = Task(spec=spec.to_proto(), environment_url=str(environment_url))
    activate_runtime(task, env, work, open_store)
    return subprocess.check_output(spec.argv(), env=env, cwd=work, text=True).strip()


def editable(venv, name, source):
    (info := site(venv) / f"{name}-1.dist-info").mkdir()
    origin = {"url": source.as_uri(), "dir_info": {"editable": True}}
    (info / "direct_url.json").write_text(json.dumps(origin))


@pytest.mark.parametrize(
    ("runtime", "said"),
    [
        ("{venv: a, conda: b}", "runtime.conda: a job has one environment"),
        ("{vnev: a}", "did you mean"),
        ("{venv: 'file:///etc/a.tar'}", "hdfs:// URL"),
        ("{conda: 'hdfs:///a.tar.zst'}", "YARN unpacks only"),
        ("{requirements: 'hdfs:///r.txt'}", "a file of this machine"),
        ("{venv: a, python: '3.9'}", "only for `requirements`"),
        ("{installed: opt/env}", "absolute path"),
        ("{image: 'a$(id)'}", "not an image's name"),
        ("{image: '-v'}", "not an image's name"),
        ("{files: {a/b: 'hdfs:///a'}}", "with no folder"),
        ("{files: {a: vocab.txt}}", "files of your own go in workdir"),
        ("{files: {a: 'hdfs:///b/../a'}}", "without .."),
        ("{files: {a: /a}, archives: {a: /a.zip}}", "keep only one"),
    ],
)
def test_a_wrong_runtime_is_named_with_its_line(workdir, runtime, said):
    (workdir / "job.yaml").write_text(f"command: a\nruntime: {runtime}\n")
    with pytest.raises(BadInputError, match=r"job\.yaml:2") as refusal:
        load_spec(workdir / "job.yaml")
    assert said in str(refusal.value)


def test_a_source_that_is_no_environment_is_refused(workdir, venv):
    (workdir / "notes.tgz").write_text("text")
    (workdir / "plain/conda-meta").mkdir(parents=True)
    with tarfile.open(workdir / "plain.tar", "w") as archive:
        archive.add(workdir / "plain", ".")
    for runtime, said in (
        ({"venv": workdir / "none"}, "No such file"),
        ({"venv": workdir}, "no pyvenv.cfg"),
        ({"conda": venv}, "Name it under `venv`"),
        ({"venv": workdir / "notes.tgz"}, "not an archive"),
        ({"conda": workdir / "plain.tar"}, "Make the archive with conda-pack"),
        ({"requirements": workdir / "notes.tgz", "python": "3.99"}, "no working Python '3.99'"),
    ):
        with pytest.raises(BadInputError, match=rf"^runtime\.{next(iter(runtime))}: .*{said}"):
            ship(workdir, **runtime)


def test_an_editable_install_works_only_from_the_workdir(workdir, venv, tmp_path):
    (tmp_path / "alias").symlink_to(workdir)
    editable(venv, "project", tmp_path / "alias")
    editable(venv, "yarn_gpu", tmp_path / "checkout")
    # As setuptools writes it for a flat layout.
    (site(venv) / "__editable___project_1_finder.py").write_text(
        f"MAPPING = {{'a': '{tmp_path}/alias/a', 'b': '{tmp_path}/alias-b'}}"
    )
    command = "python -c 'import __editable___project_1_finder as f; print(*f.MAPPING.values())'"
    said = run(workdir, command, ship(workdir, venv=venv)[1], venv=str(venv))
    assert said == f"{tmp_path}/container/work/a {tmp_path}/alias-b"
    editable(venv, "library", tmp_path / "project-library")
    with pytest.raises(BadInputError, match=r"library is an editable install .* without -e"):
        ship(workdir, venv=venv)


def test_only_a_change_of_content_changes_the_id(workdir, venv, tmp_path):
    first, _ = ship(workdir, venv=venv)
    assert ship(workdir, venv=environments.copy(venv, tmp_path / "elsewhere"))[0] == first
    (venv / "share/test").write_text("x" * len(str(tmp_path)))
    assert (second := ship(workdir, venv=venv)[0]) != first
    before = (venv / "share/test").stat()
    (venv / "share/test").write_text("y" * len(str(tmp_path)))
    os.utime(venv / "share/test", ns=(before.st_atime_ns, before.st_mtime_ns))
    source = Source(Runtime(venv=str(venv)), workdir, Progress())
    assert source.ship(lambda known: known == second, lambda *_: None) != second


def test_an_archive_is_packed_once_for_all_the_folders_of_a_sweep(workdir, venv, capsys):
    with tarfile.open(path := workdir / "env.tar", "w") as archive:
        archive.add(venv, ".")
    first, _ = ship(workdir, venv=path)
    assert "Packing" in capsys.readouterr().err
    again = Source(Runtime(venv=str(path)), workdir.with_name("other"), Progress())
    assert (again.ship(lambda _: True, None), capsys.readouterr().err) == (first, "")


def test_links_out_of_a_folder_are_followed_but_not_those_of_an_archive(workdir, venv, tmp_path):
    (tmp_path / "outside").write_text("mine")
    for name, target in (("out", tmp_path / "outside"), ("in", venv / "share/test"), ("up", "/")):
        (venv / "share" / name).symlink_to(target)
    with tarfile.open(workdir / "env.tar", "w") as archive:
        archive.add(venv, ".")
    with tarfile.open(ship(workdir, venv=venv)[1]) as sent:
        assert sent.extractfile("share/out").read() == b"mine"
        assert [sent.getmember(f"share/{n}").linkname for n in ("in", "up")] == ["test", "/"]
    with tarfile.open(ship(workdir, venv=workdir / "env.tar")[1]) as sent:
        assert sent.getmember("share/out").issym()


@pytest.mark.parametrize(
    ("tag", "foreign"),
    [
        ("cp311-cp311-macosx_11_0_arm64", True),
        ("cp311-cp311-manylinux2014_aarch64", True),
        ("cp311-cp311-manylinux_2_28_x86_64", False),
        ("py3-none-linux_x86_64", False),
        ("py3-none-any", False),
    ],
)
def test_wheels_for_another_platform_are_refused(workdir, venv, tag, foreign):
    next(site(venv).glob("*/WHEEL")).write_text(f"Tag: {tag}\n")
    source = Source(Runtime(venv=str(venv)), workdir, Progress())
    if foreign:
        with pytest.raises(BadInputError, match=r"greeter is built for .*nodes are linux x86_64"):
            source.check_platform("linux x86_64")
    else:
        source.check_platform("linux x86_64")


def test_an_environment_on_the_nodes_is_used_in_place_if_its_python_is_there(workdir, venv):
    assert run(workdir, "python -c 'import sys; print(sys.prefix)'", installed=str(venv)) == str(
        venv
    )
    with pytest.raises(BadInputError, match="this node has no such folder"):
        run(workdir, "true", installed=str(venv / "none"))
    site(venv).parent.rename(venv / "lib/python3.7")
    with pytest.raises(
        BadInputError, match=rf"made with Python 3\.7, .* is 3\.{sys.version_info[1]}"
    ):
        run(workdir, "true", installed=str(venv))
    (venv / "bin/python").unlink()
    (venv / "bin/python").symlink_to("/no/python3.7")
    with pytest.raises(BadInputError, match=r"needs Python 3\.7 at /no/python3\.7"):
        run(workdir, "true", installed=str(venv))


def test_an_extra_file_replaces_nothing_and_a_missing_one_is_named(workdir, tmp_path):
    (tmp_path / "container/work/a").write_text("code")
    with pytest.raises(BadInputError, match=r"runtime\.files\.b: cannot use /none: it is missing"):
        run(workdir, "true", files={"b": "/none"})
    with pytest.raises(BadInputError, match=r"runtime\.files\.a: .* has that name too"):
        run(workdir, "true", files={"a": sys.executable})


@pytest.mark.slow
def test_a_virtualenv_brings_its_python_for_nodes_that_lack_it(workdir, monkeypatch):
    prefix = environments.venv(workdir / "venv", conda_forge.python("3.10"))
    source, sent = Source(Runtime(venv=str(prefix)), workdir, Progress()), workdir / "sent.tar"
    for node_python, brings in (("3.10", False), ("", False), ("3.11", True)):
        source.ship(lambda _: False, lambda _, path: path.rename(sent), node_python)
        with tarfile.open(sent) as archive:
            assert (BROUGHT_ARCHIVE in archive.getnames()) == brings
    monkeypatch.setattr(base_python, "_candidates", lambda *_: iter([sys.executable]))
    ask = "python -c 'import sqlite3, ssl, sys; print(sys.version[:4], ssl.__file__)'"
    ask += " && printenv PYTHONTZPATH"
    version, module, zones = run(workdir, ask, sent, venv=str(prefix)).split()
    assert version == "3.10"
    assert module.startswith(f"{workdir.with_name('container')}/")
    assert zones == "/usr/share/zoneinfo"


def test_any_python_finds_the_packages_that_red_hats_keeps_in_lib64(workdir):
    prefix = environments.venv(workdir / "venv")
    (prefix / "lib64").unlink(missing_ok=True)
    (compiled := prefix / "lib64" / site(prefix).relative_to(prefix / "lib")).mkdir(parents=True)
    (compiled / "fast.py").write_text("print('found')")
    _, sent = ship(workdir, venv=prefix)
    assert run(workdir, "python -c 'import fast'", sent, venv=str(prefix)) == "found"
