"""What a job finds in its working folder: what git lists, `include`, and the content of links."""

import io
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from repositories import committed, git, write

from yarn_gpu import JobSpec
from yarn_gpu.bundles import snapshot
from yarn_gpu.errors import BadInputError
from yarn_gpu.worker.ranks.diagnoses import left_out_advice


class Shipped:
    """A snapshot as a worker unpacks it."""

    def __init__(self, workdir, containers, **options):
        self.listing = snapshot.pack(workdir, archive := io.BytesIO(), **options)
        self.folder = Path(tempfile.mkdtemp(dir=containers), "work")
        self.left_out = snapshot.unpack(io.BytesIO(archive.getvalue()), self.folder)
        paths = (path for path in self.folder.rglob("*") if path.is_symlink() or path.is_file())
        self.files = {str(path.relative_to(self.folder)) for path in paths}

    def read(self, name):
        return (self.folder / name).read_text()


@pytest.fixture
def ship(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    containers = tmp_path_factory.mktemp("containers")
    return lambda workdir, **options: Shipped(workdir, containers, **options)


def test_tracked_files_are_shipped_whatever_ignores_them(tmp_path, ship):
    tracked = {".gitignore": "*.json\nconf/\n", "config.json": "old", "conf/a/b.yaml": ""}
    committed(tmp_path, {**tracked, "deleted.py": "", "fixture/pyvenv.cfg": ""})
    write(tmp_path, {"config.json": "edited", "other.json": "", "conf/a/c.yaml": "", "new.py": ""})
    (tmp_path / "deleted.py").unlink()
    shipped = ship(tmp_path)
    assert shipped.files == {*tracked, "new.py", "fixture/pyvenv.cfg"}
    assert shipped.read("config.json") == "edited"
    assert shipped.left_out == {
        "other.json": f"is ignored by {tmp_path}/.gitignore:1",
        "conf/a/c.yaml": f"is ignored by {tmp_path}/.gitignore:2",
    }


@pytest.mark.parametrize("in_worktree", [False, True])
def test_all_of_gits_excludes_apply(tmp_path, ship, monkeypatch, in_worktree):
    folder = committed(tmp_path / "main", {"sub/train.py": "", "sub/kept.key": ""})
    write(folder, {".git/info/exclude": "*.key\n"})
    write(Path.home(), {".config/git/ignore": ".env\n"})
    if in_worktree:
        git(folder, "worktree", "add", folder := tmp_path / "worktree")
    write(folder, {"sub/.env": "secret", "sub/id.key": "secret"})
    # As in a hook of another repository.
    monkeypatch.setenv("GIT_INDEX_FILE", str(tmp_path / "none"))
    assert ship(folder / "sub").files == {"train.py", "kept.key"}


def test_submodules_and_nested_repositories_go_by_their_own_rules(tmp_path, ship):
    library = committed(tmp_path / "library", {".gitignore": "*.bin", "tracked.bin": ""})
    project = committed(tmp_path / "project", {".gitignore": "*.txt\nvendor/\nprivate/"})
    git(project, "submodule", "add", "--force", library, "vendor/lib")
    write(project, {"vendor/lib/new.txt": "", "vendor/lib/junk.bin": "", "vendor/junk": ""})
    committed(project / "nested", {"a.txt": ""})
    committed(project / "private", {"a.py": ""})
    inside = {f"vendor/lib/{name}" for name in (".gitignore", "tracked.bin", "new.txt")}
    assert ship(project).files == {".gitignore", ".gitmodules", "nested/a.txt", *inside}


def test_another_users_repository_is_read_but_none_of_its_programs_run(tmp_path, ship, monkeypatch):
    folder = committed(tmp_path / "theirs", {".gitignore": "*.json", "a.json": ""})
    for hook in ("monitor", "post-index-change"):
        write(folder, {f".git/hooks/{hook}": f"#!/bin/sh\ntouch {tmp_path}/ran\n"})
        (folder / ".git/hooks" / hook).chmod(0o755)
    git(folder, "config", "core.fsmonitor", folder / ".git/hooks/monitor")
    # git's own switch for this, in a wrapper since we do not pass such variables on.
    wrapper = f'#!/bin/sh\nGIT_TEST_ASSUME_DIFFERENT_OWNER=1 exec {shutil.which("git")} "$@"\n'
    (write(tmp_path / "bin", {"git": wrapper}) / "git").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    assert ship(folder).files == {".gitignore", "a.json"}
    assert not (tmp_path / "ran").exists()


def test_a_repository_that_git_cannot_read_is_not_guessed_at(tmp_path, ship, monkeypatch):
    committed(tmp_path, {"a.py": ""})
    (tmp_path / ".git/index").write_text("damaged" * 10)
    with pytest.raises(BadInputError, match=r"git cannot list the files .* Repair"):
        ship(tmp_path)
    monkeypatch.setenv("PATH", "/nowhere")
    with pytest.raises(BadInputError, match="Install git"):
        ship(tmp_path)


def test_a_copied_worktree_goes_by_its_gitignore(tmp_path, ship):
    write(tmp_path, {".git": "gitdir: /gone\n", ".gitignore": "*.log", "a.log": "", "a.py": ""})
    assert ship(tmp_path).files == {".gitignore", "a.py"}


@pytest.mark.parametrize("name", ["job/.gitignore", ".gitignore", ".git/info/exclude"])
@pytest.mark.parametrize("content", [".env\n".encode("utf-16"), b"*.log\r.env\r"])
def test_an_ignore_file_that_git_would_misread_is_refused(tmp_path, ship, name, content):
    committed(tmp_path, {"job/a.py": ""})
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BadInputError, match="would ignore nothing; save it"):
        ship(tmp_path / "job")


@pytest.mark.parametrize("in_repository", [False, True])
@pytest.mark.parametrize(
    ("pattern", "added"),
    [
        ("data/train.bin", {"data/train.bin"}),
        ("./data/deep/", {"data/deep/a.so", "data/deep/.env"}),
        ("/data/*.bin", {"data/train.bin", "data/[x].bin"}),
        ("data/[x].bin", {"data/[x].bin"}),
        ("data/**/.env", {"data/deep/.env"}),
        ("*.so", {"b.so", "data/deep/a.so"}),
        (".env", {".env"}),
        ("venv/c.so", {"venv/c.so"}),
    ],
)
def test_include_adds_just_what_it_names(tmp_path, ship, in_repository, pattern, added):
    (committed if in_repository else write)(tmp_path, {".gitignore": "data/\n*.so\n.env"})
    names = "data/train.bin data/[x].bin data/deep/a.so data/deep/.env b.so .env"
    write(tmp_path, dict.fromkeys([*names.split(), "venv/pyvenv.cfg", "venv/c.so"], ""))
    assert ship(tmp_path, include=[pattern]).files == {".gitignore", *added}


def test_a_wrong_include_is_refused(tmp_path, ship):
    write(tmp_path, {".gitignore": "data/", "data/train.bin": ""})
    with pytest.raises(BadInputError, match=r"data/trian\.bin matches nothing .* no such path"):
        ship(tmp_path, include=["data/trian.bin"])
    for path in ("../a", "!a", "", "~/a"):
        with pytest.raises(BadInputError, match=r"include\[0\]"):
            JobSpec(command="true", include=(path,))


def test_a_link_into_the_workdir_or_its_repository_shows_the_content_at_submit(tmp_path, ship):
    project = committed(tmp_path / "project", {".gitignore": "*.log\nruns/", "job/a.py": "a"})
    files = {"common/util.py": "util", "common/x.log": "", "base.yaml": "base", "runs/1/w": "w"}
    job = write(project, {**files, "job/runs/2/w": "w2"}) / "job"
    (project / "common/back").symlink_to("../job")
    (project / "common/self").symlink_to(".")
    links = {
        "common": "../common",
        "again": project / "common",
        "base.yaml": "../base.yaml",
        "chain": "base.yaml",
        "absolute": job / "a.py",
        "round": "../job/a.py",
        "ignored": "../runs/1",
        "latest": "runs/2",
        "later": job / "out/last.pt",
        "root": "..",
    }
    for name, target in links.items():
        (job / name).symlink_to(target)
    shipped = ship(job)
    shutil.rmtree(project)

    write(shipped.folder, {"out/last.pt": "last"})
    expected = {
        **dict.fromkeys(["common/util.py", "again/self/util.py", "root/common/util.py"], "util"),
        **dict.fromkeys(["absolute", "round", "common/back/a.py", "root/job/a.py"], "a"),
        "chain": "base",
        "ignored/w": "w",
        "latest/w": "w2",
        "later": "last",
    }
    assert {name: shipped.read(name) for name in expected} == expected
    assert not (shipped.folder / "common/x.log").exists()
    assert shipped.listing.outside_links == {}


def test_a_second_link_into_a_linked_folder_leaves_that_folder_as_it_is(tmp_path, ship):
    program = "import util, sys; print(open(sys.path[0] + '/../cfg').read())"
    files = {"lib/pkg/main.py": program, "lib/pkg/util.py": "", "lib/cfg": "lib's"}
    job = committed(tmp_path, {**files, "job/cfg": "job's"}) / "job"
    links = {"a.py": "../lib/pkg/main.py", "b": "../lib/pkg", "c": "b/later", "lib": "../lib"}
    for name, target in links.items():
        (job / name).symlink_to(target)
    shipped = ship(job)
    for path in ("a.py", "b/main.py", "lib/pkg/main.py"):
        assert subprocess.check_output([sys.executable, path], cwd=shipped.folder) == b"lib's\n"
    (shipped.folder / "c").write_text("made by the job")
    assert shipped.read("lib/pkg/later") == "made by the job"
    assert not (tmp_path / "lib/pkg/later").exists()


def test_other_links_stay_links_and_are_named(tmp_path, ship, monkeypatch):
    write(tmp_path, {"shared/big": "data"})
    job = committed(tmp_path / "project", {"home/key": "secret", "job/a.py": ""}) / "job"
    monkeypatch.setenv("YARN_GPU_HOME", str(job.parent / "home"))
    links = {"data": "../../shared", "node": "/only/there", "keys": "../home", "git": "../.git"}
    for name, target in links.items():
        (job / name).symlink_to(target)
    shipped = ship(job)
    expected = {name: os.path.normpath(job / target) for name, target in links.items()}
    assert shipped.listing.outside_links == expected
    assert {name: os.readlink(shipped.folder / name) for name in links} == expected


def test_a_link_from_a_submodule_reaches_what_the_outer_repository_tracks(tmp_path, ship):
    committed(tmp_path, {"common/util.py": "util"})
    job = committed(write(tmp_path, {"data/big": ""}) / "job", {"a.py": ""})
    for name in ("common", "data"):
        (job / name).symlink_to(f"../{name}")
    shipped = ship(job)
    assert shipped.files == {"a.py", "common/util.py", "data"}


@pytest.mark.parametrize(
    ("command", "missed"),
    [
        ("python -c \"open('my weights.pt')\"", "my weights.pt"),
        ("python -c \"import os; open(os.path.abspath('data/a.bin'))\"", "data"),
        ("cd pkg && python -c \"open('../data/a.bin')\"", "data"),
        ("cd pkg && cat local.py", "pkg/local.py"),
        ("python pkg/local.py", "pkg/local.py"),
        ("python -c 'import pkg.local'", "pkg/local.py"),
        ("python -c 'from pkg import fast'", "pkg/fast.cpython-311-x86_64-linux-gnu.so"),
        ("ls data", "data"),
        (". ./.env", ".env"),
        ("python -c \"open('typo.bin')\"", None),
        ("python -c \"open('/elsewhere/data/a.bin')\"", None),
        ("python -c \"raise ValueError('no data found, data is missing')\"", None),
        ("cat .env; python -c 1/0", None),
    ],
)
def test_a_job_that_misses_a_left_out_file_is_told_so(tmp_path, ship, command, missed):
    names = ["my weights.pt", "data/a.bin", "pkg/local.py", ".env", "pkg/__init__.py"]
    names.append("pkg/fast.cpython-311-x86_64-linux-gnu.so")
    write(tmp_path, {".gitignore": "*.pt\ndata\nlocal.py\n.env\n*.so", **dict.fromkeys(names, "")})
    shipped = ship(tmp_path)
    done = subprocess.run(
        ["bash", "-c", command.replace("python ", f"{sys.executable} ")],
        cwd=shipped.folder,
        capture_output=True,
        text=True,
    )
    advice = left_out_advice(done.stderr.splitlines(), shipped.left_out, shipped.folder)
    assert advice.partition(" was left out")[0] == (missed or "")


def test_many_ignored_files_do_not_crowd_out_the_note_of_another(tmp_path, ship):
    images = {f"{'é' * 60}{number}.png": "" for number in range(500)}
    write(tmp_path, {".gitignore": "*.png\n*.json", "z/y/config.json": "", **images})
    assert "z/y/config.json" in ship(tmp_path).left_out
