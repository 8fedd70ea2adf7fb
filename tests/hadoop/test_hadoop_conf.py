import pytest

from yarn_gpu.errors import BadInputError
from yarn_gpu.hadoop import conf as hadoop_conf
from yarn_gpu.hadoop.conf import HadoopConf


def entry(key, value, extra=""):
    return f"<property><name>{key}</name><value>{value}</value>{extra}</property>"


def write(path, *entries):
    path.parent.mkdir(parents=True, exist_ok=True)
    xinclude = 'xmlns:xi="http://www.w3.org/2001/XInclude"'
    path.write_text(f"<configuration {xinclude}>{''.join(entries)}</configuration>")


def test_a_later_file_wins_unless_the_earlier_is_final(tmp_path):
    write(tmp_path / "core-site.xml", entry("a", 1), entry("b", 1, "<final>true</final>"))
    write(tmp_path / "hdfs-site.xml", '<property name="c" value="3"/>')
    write(tmp_path / "yarn-site.xml", entry("a", "\n  2\n"), entry("b", 2))
    write(tmp_path / "resource-types.xml", entry("d", "x, y,"))
    conf = HadoopConf.load(tmp_path)
    assert [conf.get(key) for key in "abce"] == ["2", "1", "3", ""]
    assert conf.get_list("d") == ["x", "y"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("${address}/x", "rm:8088/x"),
        ("${${which}}", "rm"),
        ("${unknown}", "${unknown}"),
        ("${env.SITE_RACK}", "r7"),
        ("${env.SITE_EMPTY:-d}|${env.SITE_EMPTY-d}|${env.SITE_UNSET-d}", "d||d"),
    ],
)
def test_variables_are_filled_in(tmp_path, monkeypatch, text, expected):
    monkeypatch.setenv("SITE_RACK", "r7")
    monkeypatch.setenv("SITE_EMPTY", "")
    values = {"host": "rm", "address": "${host}:8088", "which": "host", "key": text}
    assert HadoopConf(tmp_path, values).get("key") == expected


@pytest.mark.parametrize(
    "values",
    [{"a": "${b}", "b": "x${a}"}, {"a": "${b}", "b": "x${${c}}", "c": "b"}],
)
def test_a_variable_that_refers_to_itself_is_refused(tmp_path, values):
    with pytest.raises(BadInputError, match="a refers to itself"):
        HadoopConf(tmp_path, values).get("a")


def test_numbers_and_flags(tmp_path):
    conf = HadoopConf(tmp_path, {"n": "010", "hex": "0x10", "on": "TRUE", "word": "yes"})
    assert [conf.get_int(key, 7) for key in ("n", "hex", "unset")] == [10, 16, 7]
    assert [conf.get_bool(key, False) for key in ("on", "word", "unset")] == [True, False, False]
    with pytest.raises(BadInputError, match="word must be a whole number, not 'yes'"):
        conf.get_int("word", 7)


def test_included_files_are_read(tmp_path):
    write(tmp_path / "more.xml", entry("a", "included"))
    write(
        tmp_path / "yarn-site.xml",
        *(
            f'<xi:include href="{name}"><xi:fallback>{entry(key, "spare")}</xi:fallback>'
            "</xi:include>"
            for name, key in [("more.xml", "a"), ("absent.xml", "b")]
        ),
    )
    conf = HadoopConf.load(tmp_path)
    assert (conf.get("a"), conf.get("b")) == ("included", "spare")


def test_broken_xml_names_the_file_and_line(tmp_path):
    (tmp_path / "yarn-site.xml").write_text("<configuration>\n<property></configuration>")
    with pytest.raises(BadInputError, match=r"yarn-site\.xml cannot be read: .*line 2"):
        HadoopConf.load(tmp_path)


def test_the_folder_is_found_as_hadoop_finds_it(tmp_path, monkeypatch):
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
