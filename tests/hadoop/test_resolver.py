"""Hadoop's own reading of a site's files, through a real JVM. No daemon runs."""

import functools
import os
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from hadoop_files import document, entry, include, write
from harness import need

from yarn_gpu.errors import BadInputError
from yarn_gpu.hadoop import resolver
from yarn_gpu_scheduler.tools.sandbox import DEFAULT_HADOOP
from yarn_gpu_scheduler.tools.sandbox.folders import Layout
from yarn_gpu_scheduler.tools.sandbox.hadoop_home import write_home
from yarn_gpu_scheduler.tools.sandbox.jars import cached_jars

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    need(shutil.which("mvn") and shutil.which("java"), "Java, Maven")
    layout = Layout(tmp_path_factory.mktemp("hadoop"))
    jars = cached_jars(DEFAULT_HADOOP, os.environ, print)
    write_home(layout, Path(shutil.which("java")).resolve().parents[1], jars, {})
    return {"HADOOP_HOME": str(layout.hadoop), "PATH": str(layout.root)}


@pytest.fixture
def served(tmp_path):
    """The URL of tmp_path. The server needs threads, as Hadoop leaves a first connection idle."""
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_every_form_that_hadoop_knows_is_resolved(tmp_path, env, served):
    folder = tmp_path / "it's a folder"
    write(tmp_path / "far.xml", entry("by.http", "far"))
    write(tmp_path / "near.xml", entry("by.file.url", "near"))
    write(folder / "parts/latin.xml", entry("latin", "été"), encoding="ISO-8859-1")
    write(
        folder / "core-site.xml",
        entry("fs.default.name", "hdfs://${service}"),
        entry("kept", "core", "<final>true</final>"),
        entry("replaced", "core"),
        entry("fs.viewfs.mounttable.site.link./secret", "hdfs://prod/secret"),
        include("parts/latin.xml", entry("latin", "unused")),
        include((tmp_path / "near.xml").as_uri()),
        include(f"{served}/far.xml"),
        include("absent.xml", entry("spare", "used")),
    )
    write(
        folder / "hdfs-site.xml",
        entry("service", "prod"),
        entry("dfs.federation.nameservices", "\n  ${service}, cold\n"),
        entry("wide", "集群"),
        encoding="UTF-16",
    )
    write(
        folder / "yarn-site.xml",
        entry("kept", "yarn"),
        entry("replaced", "yarn"),
        entry("yarn.resourcemanager.hostname", "rm"),
        entry("filled", "${env.RACK} ${env.UNSET:-none} ${site.version} ${unknown}"),
    )
    write(folder / "resource-types.xml", '<property name="yarn.resource-types" value="gpu"/>')
    write(folder / "capacity-scheduler.xml", entry("queues", "${service}"))
    write(folder / "ssl-client.xml", entry("ssl.client.truststore.password", "word"))
    variables = {"RACK": "r7", "JAVA_TOOL_OPTIONS": "-Dsite.version=7.1", "LC_ALL": "C"}
    expected = {
        "fs.defaultFS": "hdfs://prod",
        "dfs.nameservices": "prod, cold",
        "kept": "core",
        "replaced": "yarn",
        "fs.viewfs.mounttable.site.link./secret": "hdfs://prod/secret",
        "latin": "été",
        "wide": "集群",
        "by.file.url": "near",
        "by.http": "far",
        "spare": "used",
        "filled": "r7 none 7.1 ${unknown}",
        "yarn.resourcemanager.webapp.address": "rm:8088",
        "yarn.resource-types": "gpu",
        "queues": "prod",
        "ssl.client.truststore.password": "word",
    }
    found = resolver.settings(folder, ["capacity-scheduler.xml"], env | variables)
    assert {key: found.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("<configuration>\n<property></configuration>", r"</property>.*\[2,.*yarn-site\.xml"),
        (document(include("absent.xml")), r"'absent\.xml' with no fallback.*yarn-site\.xml"),
        (document(entry("a", "${b}"), entry("b", "x${a}")), r"Variable substitution.*\$\{[ab]\}"),
        pytest.param(
            document(include("yarn-site.xml")), "includes itself", marks=pytest.mark.extended
        ),
    ],
)
def test_a_broken_file_is_named_with_its_fault(tmp_path, env, text, said):
    write(tmp_path / "core-site.xml", entry("a.password", "hidden"))
    (tmp_path / "yarn-site.xml").write_text(text)
    with pytest.raises(BadInputError, match=said) as raised:
        resolver.settings(tmp_path, (), env)
    assert "hidden" not in str(raised.value)


def test_a_broken_ssl_file_matters_only_for_https(tmp_path, env):
    (tmp_path / "ssl-client.xml").write_text("<configuration>")
    write(tmp_path / "hdfs-site.xml", entry("dfs.http.policy", "${env.POLICY}"))
    assert resolver.settings(tmp_path, (), env | {"POLICY": "HTTP_ONLY"})["fs.defaultFS"]
    with pytest.raises(BadInputError, match=r"ssl-client\.xml"):
        resolver.settings(tmp_path, (), env | {"POLICY": "HTTPS_ONLY"})
