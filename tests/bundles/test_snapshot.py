import gzip
import io
import os
import tarfile

import pytest
from repositories import write

from yarn_gpu.bundles import snapshot
from yarn_gpu.errors import BadInputError
from yarn_gpu.spec import snapshot_limits


def pack(folder, **options):
    out = io.BytesIO()
    snapshot.pack(folder, out, **options)
    return out.getvalue()


def names(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        return tar.getnames()


def archive(*members):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w:gz") as tar:
        for name, fields in members:
            member = tarfile.TarInfo(name)
            for field, value in fields.items():
                setattr(member, field, value)
            tar.addfile(member, io.BytesIO(b"x" * member.size))
    out.seek(0)
    return out


def link(target):
    return {"type": tarfile.SYMTYPE, "linkname": str(target)}


def test_a_round_trip_keeps_content_modes_links_and_empty_folders(tmp_path):
    long_name = "é" * 100 + "/" + "n" * 200
    work = write(tmp_path / "work", {"run.sh": "echo", "a/b.py": "x" * 300_000, long_name: "long"})
    (work / "run.sh").chmod(0o4700)
    (work / "empty").mkdir()
    (work / "outside").symlink_to(write(tmp_path / "data", {"big": "not packed"}))
    (work / "dangling").symlink_to("nowhere")
    data, dest = pack(work), tmp_path / "dest"

    snapshot.unpack(io.BytesIO(data), dest)

    assert (dest / "a/b.py").read_text() == "x" * 300_000
    assert (dest / long_name).read_text() == "long"
    assert (dest / "run.sh").stat().st_mode & 0o7700 == 0o700
    assert (dest / "a/b.py").stat().st_mode & 0o7700 == 0o600
    assert os.readlink(dest / "outside") == str(tmp_path / "data")
    assert os.readlink(dest / "dangling") == "nowhere"
    assert list((dest / "empty").iterdir()) == []
    assert "outside/big" not in names(data)
    assert pack(dest) == data


def test_only_content_decides_the_bytes(tmp_path):
    one = write(tmp_path / "one", {"a": "1", "b/c": "2"})
    two = write(tmp_path / "two", {"b/c": "2", "a": "1"})
    os.utime(two / "a", (5, 5))
    (two / "a").chmod(0o600)
    assert pack(one) == pack(two)
    assert pack(one) != pack(write(two, {"a": "2"}))


def test_what_is_always_left_out(tmp_path, monkeypatch):
    junk = [".git/HEAD", "__pycache__/a.pyc", "v/pyvenv.cfg", "c/conda-meta/history", "state/key"]
    write(tmp_path, dict.fromkeys([*junk, "env/gym.py"], ""))
    os.mkfifo(tmp_path / "pipe")
    monkeypatch.setenv("YARN_GPU_HOME", str(tmp_path / "state"))
    with open(tmp_path / "out.tar.gz", "wb") as out:
        snapshot.pack(tmp_path, out)
    assert names((tmp_path / "out.tar.gz").read_bytes()) == ["env", "env/gym.py"]
    with pytest.raises(BadInputError, match="holds yarn-gpu's own keys"):
        pack(tmp_path / "state")


def test_a_packed_environment_is_left_out_however_its_folder_is_named(tmp_path):
    write(tmp_path, {"job/env.tar.gz": "", "job/a.py": ""})
    (tmp_path / "link").symlink_to("job")
    out = io.BytesIO()
    snapshot.pack(tmp_path / "job", out, leave_out=[str(tmp_path / "link/env.tar.gz")])
    assert names(out.getvalue()) == ["a.py"]


def test_too_large_a_folder_fails_before_anything_is_written(tmp_path):
    write(tmp_path, {"data/a": "", "model.pt": "", "train.py": ""})
    os.truncate(tmp_path / "data/a", 400 * 2**20)
    os.truncate(tmp_path / "model.pt", 200 * 2**20)
    out = io.BytesIO()
    with pytest.raises(BadInputError) as error:
        snapshot.pack(tmp_path, out)
    message = str(error.value)
    assert "600 MiB, and the limit is 500 MiB. Largest: data/ (400 MiB), model.pt (200" in message
    assert ".gitignore" in message
    assert out.getvalue() == b""


def test_both_sides_agree_on_the_limits(tmp_path, monkeypatch):
    work = write(tmp_path / "work", {"images/1": "ab", "images/2": "cd"})
    monkeypatch.setattr(snapshot_limits, "MAX_FILES", 3)
    monkeypatch.setattr(snapshot_limits, "MAX_BYTES", 4)
    data = pack(work)
    snapshot.unpack(io.BytesIO(data), tmp_path / "at-the-limits")

    monkeypatch.setattr(snapshot_limits, "MAX_BYTES", 3)
    with pytest.raises(BadInputError, match=r"over the limit of 3B"):
        snapshot.unpack(io.BytesIO(data), tmp_path / "bytes")
    monkeypatch.setattr(snapshot_limits, "MAX_FILES", 2)
    with pytest.raises(BadInputError, match=r"limit of 2 files.*images/ \(3\)"):
        pack(work)
    with pytest.raises(BadInputError, match="limit of 2 files"):
        snapshot.unpack(archive(("a/b/c", {})), tmp_path / "files")


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("gone.cfg", "it is not a file in"),
        ("conf", "it is not a file in"),
        ("build/a.cfg", r"build is ignored by .*\.gitignore:2"),
        ("linked/a.cfg", "linked is a symlink"),
    ],
)
def test_a_template_must_be_a_file_of_the_snapshot(tmp_path, template, cause):
    write(tmp_path, {".gitignore": "# outputs\nbuild/", "build/a.cfg": "", "conf/a.cfg": ""})
    (tmp_path / "linked").symlink_to("conf")
    assert "conf/a.cfg" in names(pack(tmp_path, templates=["./conf/a.cfg"]))
    with pytest.raises(BadInputError, match=f"the template {template} .*, but {cause}"):
        pack(tmp_path, templates=[template])


@pytest.mark.skipif(os.geteuid() == 0, reason="root can read anything")
def test_an_unreadable_file_is_named(tmp_path):
    (tmp_path / "private").touch(mode=0)
    with pytest.raises(BadInputError, match="private: Permission denied"):
        pack(tmp_path)


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        (lambda out: [("../outside/a", {})], "outside its folder"),
        (lambda out: [(f"{out}/a", {})], "outside its folder"),
        (lambda out: [("l", link(out)), ("l/a", {})], "not a real folder"),
        (lambda out: [("l", link(out)), ("l/a", {"type": tarfile.DIRTYPE})], "not a real folder"),
        (lambda out: [("l", link(out / "a")), ("l", {"size": 1})], "is there twice"),
        (lambda out: [("d/a", {}), ("d", link(out))], "is there twice"),
        (lambda out: [("h", {**link(out / "kept"), "type": tarfile.LNKTYPE})], "is not a file"),
        (lambda out: [("p", {"type": tarfile.FIFOTYPE})], "is not a file"),
        (lambda out: [(".", link(out))], "is not a file"),
        (lambda out: [("n" * 300, {})], "too long"),
        (lambda out: [("a", {"pax_headers": {"comment": "x" * 10**6}})], "oversized headers"),
    ],
)
def test_unpacking_stays_inside_its_folder(tmp_path, members, cause):
    outside = write(tmp_path / "outside", {"kept": "kept"})
    with pytest.raises(BadInputError, match=cause):
        snapshot.unpack(archive(*members(outside)), tmp_path / "dest")
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"kept": "kept"}


@pytest.mark.parametrize(("name", "cause"), [("l/a", "not a real folder"), ("l", "File exists")])
def test_unpacking_follows_no_link_that_was_there_before(tmp_path, name, cause):
    (outside := tmp_path / "outside").mkdir()
    (dest := tmp_path / "dest").mkdir()
    (dest / "l").symlink_to(outside if "/" in name else outside / "a")
    with pytest.raises(BadInputError, match=cause):
        snapshot.unpack(archive((name, {})), dest)
    assert not list(outside.iterdir())


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: b"not gzip",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-4],
        lambda data: data[:-8] + bytes(4) + data[-4:],
        lambda data: gzip.compress(gzip.decompress(data)[:2000]),
        lambda data: data + gzip.compress(bytes(10**6)),
    ],
)
def test_damage_is_noticed(tmp_path, damage):
    data = pack(write(tmp_path / "work", {"a": "a" * 5000}))
    with pytest.raises(BadInputError, match="the snapshot is damaged"):
        snapshot.unpack(io.BytesIO(damage(data)), tmp_path / "dest")
