"""What ranks are given for reading HDFS."""

import time

import pytest

from yarn_gpu.storage.hdfs import tokens
from yarn_gpu.worker.setup.variables import hadoop_env


def token_file(path, ends_s):
    """As Hadoop's Credentials writes one token, here with a password too long for one byte."""

    def text(data):
        return (bytes([len(data)]) if len(data) < 128 else bytes([143, len(data)])) + data

    dates = b"".join(b"\x8a" + int(1000 * s).to_bytes(6) for s in (ends_s - 100, ends_s))
    identifier = b"\0" + text(b"user1") + text(b"yarn") + text(b"") + dates + b"\1\2"
    fields = (b"127.0.0.1:9", identifier, b"p" * 200, b"HDFS_DELEGATION_TOKEN", b"127.0.0.1:9")
    path.write_bytes(b"HDTS\0\1" + b"".join(map(text, fields)) + b"\0")
    return str(path)


def test_ranks_find_libjvm_and_libhdfs_behind_their_own_libraries(tmp_path):
    jvm, native = tmp_path / "java/lib/server", tmp_path / "hadoop/lib/native"
    for library in (jvm / "libjvm.so", native / "libhdfs.so.0.0.0"):
        library.parent.mkdir(parents=True)
        library.touch()
    hadoop = str(tmp_path / "hadoop")
    env = {
        "JAVA_HOME": str(tmp_path / "java"),
        "HADOOP_COMMON_HOME": hadoop,
        "LD_LIBRARY_PATH": "/cuda",
    }
    assert hadoop_env(env) == {}
    assert hadoop_env({**env, "CONTAINER_ID": "container_1"}) == {
        "HADOOP_HOME": hadoop,
        "HADOOP_HDFS_HOME": hadoop,
        "ARROW_LIBHDFS_DIR": str(native),
        "LD_LIBRARY_PATH": f"/cuda:{jvm}:{native}",
    }


def test_a_token_named_after_an_address_is_found_by_host_name_too(tmp_path, monkeypatch):
    given = token_file(tmp_path / "given", 2_000_000_000)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(tokens.FILE_VARIABLE, given)
    monkeypatch.setenv(tokens.FILE_SYSTEMS_VARIABLE, "hdfs://localhost:9,hdfs://localhost:8")
    env = hadoop_env({"CONTAINER_ID": "container_1", tokens.FILE_VARIABLE: given})
    made = tmp_path / env[tokens.FILE_VARIABLE]
    assert made.stat().st_mode & 0o777 == 0o600
    assert [(t.service, t.password, t.ends_s) for t in tokens.hdfs_tokens(made.read_bytes())] == [
        (service, b"p" * 200, 2_000_000_000) for service in (b"127.0.0.1:9", b"localhost:9")
    ]


@pytest.mark.parametrize(("left_s", "advice"), [(30, "have ended"), (3600, "`file_systems`")])
def test_a_refused_token_is_explained(tmp_path, monkeypatch, left_s, advice):
    monkeypatch.setenv(tokens.FILE_VARIABLE, token_file(tmp_path / "given", time.time() + left_s))
    assert advice in tokens.advice()
