import pytest
from hadoop_files import write

from yarn_gpu.errors import BadInputError
from yarn_gpu.hadoop import conf as hadoop_conf
from yarn_gpu.hadoop.conf import HadoopConf


def test_numbers_and_flags(tmp_path):
    conf = HadoopConf(tmp_path, {"n": "010", "hex": "0x10", "on": "TRUE", "word": "yes"})
    assert [conf.get_int(key, 7) for key in ("n", "hex", "unset")] == [10, 16, 7]
    assert [conf.get_bool(key, False) for key in ("on", "word", "unset")] == [True, False, False]
    with pytest.raises(BadInputError, match="word must be a whole number, not 'yes'"):
        conf.get_int("word", 7)


def test_the_folder_is_found_as_hadoop_finds_it(tmp_path, monkeypatch, plain_hadoop_files):
    monkeypatch.setattr(hadoop_conf, "SYSTEM_FOLDER", tmp_path / "system")
    for name in ("HADOOP_CONF_DIR", "YARN_CONF_DIR", "HADOOP_HOME"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(BadInputError, match="Set HADOOP_CONF_DIR"):
        HadoopConf.load(None)

    for name, value, folder in [
        ("HADOOP_HOME", "empty", "system"),
        ("HADOOP_HOME", "home", "home/etc/hadoop"),
        ("YARN_CONF_DIR", "yarn", "yarn"),
        ("HADOOP_CONF_DIR", "hadoop", "hadoop"),
    ]:
        write(tmp_path / folder / "yarn-site.xml")
        monkeypatch.setenv(name, str(tmp_path / value))
        assert HadoopConf.load(None).folder == tmp_path / folder

    monkeypatch.setenv("HADOOP_CONF_DIR", str(tmp_path / "typo"))
    with pytest.raises(BadInputError, match=r"no Hadoop configuration in .*typo"):
        HadoopConf.load(None)


def test_a_missing_yarn_command_is_named(tmp_path, monkeypatch):
    write(tmp_path / "yarn-site.xml")
    for name in ("PATH", "HADOOP_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    with pytest.raises(BadInputError, match="Put Hadoop's bin folder on PATH"):
        HadoopConf.load(tmp_path)


def test_another_program_of_that_name_is_quoted(tmp_path, monkeypatch):
    write(tmp_path / "yarn-site.xml")
    (tmp_path / "yarn").write_text("#!/bin/sh\necho no package.json >&2; exit 1\n")
    (tmp_path / "yarn").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BadInputError, match=r"/yarn exited with 1, saying 'no package\.json'"):
        HadoopConf.load(tmp_path)
