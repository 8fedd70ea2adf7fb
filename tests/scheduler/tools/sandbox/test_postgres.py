import subprocess

import pytest

from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.tools.sandbox import postgres as starter


@pytest.mark.slow
def test_the_server_needs_its_password_and_keeps_its_data_through_a_crash(postgres):
    url = postgres.new_database()
    postgres.sql("CREATE TABLE kept AS SELECT 42", url)
    postgres.restart(crash=True)
    assert postgres.sql("SELECT * FROM kept", url) == "42"
    assert postgres.sql("SHOW listen_addresses") == "127.0.0.1"
    with pytest.raises(subprocess.CalledProcessError):
        postgres.sql("SELECT 1", url.replace("@", "wrong@"))


def test_a_missing_server_is_named_with_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(starter, "_DEBIAN", tmp_path)
    with pytest.raises(YarnGpuError, match="apt install postgresql"):
        starter.check_installed()
