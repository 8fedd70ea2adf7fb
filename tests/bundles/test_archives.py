import gzip
import io
import os
import stat
import tarfile
import zipfile

import pytest

from yarn_gpu.bundles import archives
from yarn_gpu.bundles.environment import limits
from yarn_gpu.errors import BadInputError

FILE, FOLDER, SYMLINK, HARDLINK = tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE


def tar(path, *members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, kind, *target in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname, member.size = kind, "".join(target), int(kind == FILE)
            archive.addfile(member, io.BytesIO(b"x"))
    return path


@pytest.mark.parametrize(
    ("members", "said"),
    [
        ([("../outside/a", FILE)], "outside its folder"),
        ([("/a", FILE)], "outside its folder"),
        ([("a", SYMLINK, "../outside"), ("a/b/c", FILE)], "leads through 'a'"),
        ([("a", SYMLINK, "../outside/kept"), ("./a", FILE)], "twice"),
        ([("a/b", FILE), ("a", SYMLINK, "../outside"), ("a/c", FILE)], "twice"),
        ([("a", HARDLINK, "../outside/kept")], "outside its folder"),
        ([("a", SYMLINK, "../outside"), ("b", HARDLINK, "a/kept")], "hard link to no file"),
        ([("a", tarfile.FIFOTYPE)], "not a file"),
        ([(".", SYMLINK, "../outside")], "not a file"),
        ([("a" * 2000, FILE)], "over 1024 characters"),
    ],
)
def test_an_archive_cannot_write_outside_its_folder(tmp_path, members, said):
    (outside := tmp_path / "outside").mkdir()
    (outside / "kept").write_text("kept")
    path = tar(tmp_path / "a.tar", *members)
    with pytest.raises(BadInputError, match=said):
        archives.check(path)
    with pytest.raises(BadInputError, match=said):
        archives.unpack(path, tmp_path / "dest")
    assert [(p.name, p.read_text(), p.stat().st_nlink) for p in outside.iterdir()] == [
        ("kept", "kept", 1)
    ]


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:bz2", "w:xz"])
def test_a_tar_keeps_its_links(tmp_path, mode):
    members = [(".", FOLDER), ("./d/a", FILE), ("d", FOLDER), ("b", HARDLINK, "./d/a")]
    path = tar(tmp_path / "a", *members, ("c", SYMLINK, "/usr/bin/python3"), mode=mode)
    archives.unpack(path, tmp_path / "dest")
    assert (tmp_path / "dest/b").read_text() == "x"
    assert os.readlink(tmp_path / "dest/c") == "/usr/bin/python3"


def test_a_zip_keeps_links_and_modes_and_has_the_same_rules(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        for name, mode in (("tool", 0o755), ("link", stat.S_IFLNK), ("link/a", 0o644)):
            entry = zipfile.ZipInfo(name)
            entry.external_attr = mode << 16
            archive.writestr(entry, "..")
    with pytest.raises(BadInputError, match="leads through 'link'"):
        archives.unpack(path, tmp_path / "dest")
    assert os.access(tmp_path / "dest/tool", os.X_OK)
    assert os.readlink(tmp_path / "dest/link") == ".."


def test_an_archive_must_be_what_its_name_says(tmp_path):
    plain = tar(tmp_path / "a", ("a", FILE)).read_bytes()[: archives.START_BYTES]
    starts = {"a.TAR": plain, "a.tar.gz": gzip.compress(plain), "a.zip": b"PK\x03\x04"}
    for name in starts:
        assert [kind for kind in starts if archives.fits_name(name, starts[kind])] == [name]


def test_damage_and_excess_are_refused(tmp_path, monkeypatch):
    path = tar(tmp_path / "a.tar", ("a", FILE), ("b" * 100_000, FILE))
    with pytest.raises(BadInputError, match="oversized header"):
        archives.check(path)
    whole = tar(path, ("a", FILE), ("b", FILE)).read_bytes()
    for number, content in enumerate((b"text", whole[:1536], gzip.compress(whole)[:-30])):
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(BadInputError, match="damaged"):
            archives.check(tmp_path / "bad")
        with pytest.raises(BadInputError, match="damaged"):
            archives.unpack(tmp_path / "bad", tmp_path / f"dest{number}")
    monkeypatch.setattr(limits, "MAX_BYTES", 1)
    with pytest.raises(BadInputError, match="over the limit"):
        archives.check(path)
