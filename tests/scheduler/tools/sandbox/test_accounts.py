"""Who counts as another user of this machine, and what `up` does about them."""

import os
import pwd
from types import SimpleNamespace

import pytest

from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.tools import sandbox
from yarn_gpu_scheduler.tools.sandbox import accounts


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Adds an account whose home is as a system image would have it, unless told otherwise."""
    listed, running = [], []
    (skeleton := tmp_path / "skel").mkdir()
    (skeleton / ".profile").touch()
    (shadow := tmp_path / "shadow").touch()
    monkeypatch.setattr(accounts, "_SKELETON", skeleton)
    monkeypatch.setattr(accounts, "_SHADOW", shadow)
    monkeypatch.setattr(accounts.pwd, "getpwall", lambda: listed)
    monkeypatch.setattr(accounts.psutil, "process_iter", lambda _: running)

    def add(uid=54321, shell="/bin/bash", files=(), password="!", is_new=False, runs=False):
        (home := tmp_path / "home").mkdir()
        for name in (".profile", *files):
            (home / name).touch()
        if not is_new:
            os.utime(home, (1, 1))
        shadow.write_text(f"user1:{password}:1:0:::::\n")
        listed.append(pwd.struct_passwd(("user1", "x", uid, uid, "", str(home), shell)))
        if runs:
            running.append(SimpleNamespace(info={"uids": SimpleNamespace(real=uid)}))

    return add


@pytest.mark.parametrize(
    ("account", "counts"),
    [
        ({}, False),
        ({"is_new": True}, True),
        ({"files": [".ssh"]}, True),
        ({"password": "$y$hash"}, True),
        ({"runs": True}, True),
        ({"runs": True, "shell": "/usr/sbin/nologin"}, False),
        ({"runs": True, "uid": 110}, False),
        ({"runs": True, "uid": os.geteuid()}, False),
    ],
)
def test_an_account_counts_unless_it_is_a_services_or_an_unused_leftover(machine, account, counts):
    machine(**account)
    assert accounts.other_accounts() == (["user1"] if counts else [])


def test_up_refuses_beside_another_account_until_it_is_told_to_go_on(machine, tmp_path):
    machine(is_new=True)
    folder, env = tmp_path / "a space stops Hadoop", {}
    with pytest.raises(YarnGpuError, match=r"other accounts \(user1\).*--trust-all-users"):
        sandbox.up(folder, env=env, progress=print)
    for options in ({"trust_all_users": True}, {"kerberos": sandbox.Kerberos()}):
        with pytest.raises(YarnGpuError, match="the path contains"):
            sandbox.up(folder, **options, env=env, progress=print)
