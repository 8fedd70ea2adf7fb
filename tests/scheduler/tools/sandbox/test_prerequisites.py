"""Java, Maven and the jar cache, with shell scripts standing in for the tools."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from hadoop_files import read_plain

from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.tools import sandbox
from yarn_gpu_scheduler.tools.sandbox.folders import Layout
from yarn_gpu_scheduler.tools.sandbox.hadoop_home import write_home
from yarn_gpu_scheduler.tools.sandbox.jars import cached_jars

MKDIR = shutil.which("mkdir")


@pytest.fixture
def env(tmp_path):
    (tmp_path / "bin").mkdir()
    return {"PATH": str(tmp_path / "bin"), "JAVA_HOME": "", "XDG_CACHE_HOME": str(tmp_path)}


def install(tmp_path, name, body):
    path = tmp_path / "bin" / name
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def install_java(tmp_path, version, otherwise=""):
    settings = f"java.home = {tmp_path}\njava.specification.version = {version}"
    body = f'if [ "$2" = -version ]; then echo "{settings}" >&2; exit; fi\n{otherwise}'
    install(tmp_path, "java", body)


def refusal(tmp_path, env, **options):
    with pytest.raises(YarnGpuError) as raised:
        sandbox.up(tmp_path / "sandbox", trust_all_users=True, env=env, progress=print, **options)
    assert sandbox.down(tmp_path / "sandbox", progress=print) is False
    return str(raised.value)


def test_without_java(tmp_path, env):
    message = refusal(tmp_path, env)
    assert "there is no `java` on PATH" in message
    assert "Install Java 17" in message
    assert "--no-hadoop" in message


def test_with_a_wrong_java_home(tmp_path, env):
    assert "which has no bin/java" in refusal(tmp_path, {**env, "JAVA_HOME": str(tmp_path)})


@pytest.mark.parametrize(
    ("hadoop", "version", "named"), [("3.4.1", "1.7", 7), ("3.5.0", "11", 11), ("3.4.1", "25", 25)]
)
def test_with_a_java_that_hadoop_cannot_use(tmp_path, env, hadoop, version, named):
    install_java(tmp_path, version)
    assert f"{tmp_path}/bin/java is Java {named}." in refusal(tmp_path, env, hadoop=hadoop)


def test_without_maven(tmp_path, env):
    install_java(tmp_path, 17)
    assert "needs Maven to download Hadoop 3.4.1" in refusal(tmp_path, env)


def test_a_failed_download_gives_its_cause_and_caches_nothing(tmp_path, env):
    install_java(tmp_path, 17)
    install(tmp_path, "mvn", f"{MKDIR} jars; echo '[ERROR] Could not find artifact x'; exit 1")
    assert "could not download Hadoop 3.4.1: Could not find artifact x" in refusal(tmp_path, env)
    assert not (tmp_path / "yarn-gpu" / "hadoop-3.4.1").exists()


def test_jars_are_downloaded_once_and_then_need_no_maven(tmp_path, env):
    install(tmp_path, "mvn", f"{MKDIR} jars; : > jars/a.jar; echo run >> ../runs")
    with ThreadPoolExecutor() as pool:
        folders = set(pool.map(lambda _: cached_jars("3.4.1", env, print), range(4)))
    (tmp_path / "bin" / "mvn").unlink()
    assert folders == {cached_jars("3.4.1", env, print)} == {tmp_path / "yarn-gpu/hadoop-3.4.1"}
    assert [jar.name for jar in folders.pop().iterdir()] == ["a.jar"]
    assert (tmp_path / "yarn-gpu" / "runs").read_text() == "run\n"


def test_a_failed_start_stops_the_daemons_that_did_start(tmp_path, env):
    (tmp_path / "yarn-gpu" / "hadoop-3.4.1").mkdir(parents=True)
    install_java(
        tmp_path,
        17,
        'case "$*" in *-format*) echo "java.io.IOException: No space left"; exit 1 ;; esac\n'
        f"exec {shutil.which('sleep')} 600",
    )
    message = refusal(tmp_path, env)
    assert "namenode-format ended while starting: java.io.IOException: No space left" in message


def test_text_stays_text_in_the_scripts_and_the_xml(tmp_path):
    layout = Layout(tmp_path / "it's $HOME & <more>")
    write_home(layout, tmp_path, tmp_path, {"yarn-site.xml": {"key": str(layout.root)}})
    assert read_plain(layout.conf) == {"key": str(layout.root)}
    printed = subprocess.check_output([layout.hadoop / "bin/yarn", "classpath"], text=True)
    assert printed == ":".join(layout.classpath) + "\n"
