"""What a job stores on a path is private. tests/end_to_end/hadoop has the same for HDFS."""

import os
import pwd
import stat
import struct

import pytest
from harness import LocalCluster
from trainers import COUNTER

from yarn_gpu.storage.modes import PATH_USERS_VARIABLE
from yarn_gpu.storage.store import open_store

NO_ID = 0xFFFFFFFF
STRANGER = 54321
# The tags of a POSIX ACL's entries.
OWNER, USER, GROUP, MASK, OTHERS = 1, 2, 4, 16, 32


@pytest.fixture
def open_folder(tmp_path):
    """A folder of mode 1777 whose default ACL lets everyone in. The umask is 0 meanwhile."""
    folder = tmp_path / "open"
    folder.mkdir()
    folder.chmod(0o1777)
    tags = (OWNER, USER, GROUP, MASK, OTHERS)
    entries = (struct.pack("<HHI", tag, 7, STRANGER if tag == USER else NO_ID) for tag in tags)
    os.setxattr(folder, "system.posix_acl_default", struct.pack("<I", 2) + b"".join(entries))
    before = os.umask(0)
    yield folder
    os.umask(before)


def modes(folder):
    return {stat.filemode(path.stat().st_mode) for path in folder.rglob("*")}


@pytest.mark.slow
def test_all_that_a_job_stores_is_private(tmp_path, open_folder):
    config = {"job_root": str(open_folder / "jobs"), "checkpoint_roots": [str(open_folder)]}
    with LocalCluster(tmp_path / "home", **config) as cluster:
        job = cluster.submit(
            "python train.py && mkdir results && echo 1 > results/score",
            {"train.py": COUNTER},
            params={"steps": "2"},
            checkpoint={"every": "1 steps", "dir": str(open_folder / "team/run")},
        )
        cluster.succeeds(job)
    assert (open_folder / "team/run/step-2/shard-0").read_text() == "2"
    assert modes(open_folder) == {"drwx------", "-rw-------"}


def test_a_container_under_another_account_admits_only_the_named_users(open_folder, monkeypatch):
    monkeypatch.setenv(PATH_USERS_VARIABLE, "nobody,no-such-account")
    open_store(str(open_folder)).create("folder/file", b"weights")
    for path, rights in (("folder", 7), ("folder/file", 6)):
        acl = os.getxattr(open_folder / path, "system.posix_acl_access")
        assert list(struct.iter_unpack("<HHI", acl[4:])) == [
            (OWNER, rights, NO_ID),
            (USER, rights, pwd.getpwnam("nobody").pw_uid),
            (GROUP, 0, NO_ID),
            (MASK, rights, NO_ID),
            (OTHERS, 0, NO_ID),
        ]
