import os

import pytest
from sandbox_harness import Sandbox


@pytest.fixture(scope="session")
def _sandbox():
    with Sandbox.started() as cluster:
        yield cluster


@pytest.fixture
def yarn(_sandbox, monkeypatch):
    # So that `open_store` in the test's own process finds the NameNode's web server.
    monkeypatch.setenv("HADOOP_CONF_DIR", str(_sandbox.layout.conf))
    monkeypatch.setenv("PATH", str(_sandbox.layout.hadoop / "bin"), prepend=os.pathsep)
    yield _sandbox
    _sandbox.restore()
