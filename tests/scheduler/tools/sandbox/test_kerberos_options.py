"""What `sandbox up --kerberos` refuses before it starts anything."""

import pytest
from harness import Cluster

from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.tools import sandbox
from yarn_gpu_scheduler.tools.sandbox import kdc


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--kerberos --no-hadoop", "not both"),
        ("--token-lifetime 5m", "needs --kerberos"),
        ("--kerberos --token-lifetime 10s", "from 80s"),
        ("--kerberos --token-lifetime 300", "has no unit"),
    ],
)
def test_bad_flags_are_refused(tmp_path, flags, message):
    assert message in Cluster(tmp_path).run("sandbox", "up", *flags.split(), code=2).stderr


def test_missing_kerberos_programs_are_named_with_their_packages(tmp_path, monkeypatch):
    monkeypatch.setattr(kdc, "_find", lambda _: None)
    with pytest.raises(YarnGpuError, match=r"no `krb5kdc`.*apt install krb5-kdc"):
        sandbox.up(tmp_path, kerberos=sandbox.Kerberos(), env={}, progress=print)
