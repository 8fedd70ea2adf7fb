"""Finding the web servers behind a URL in each form of Hadoop's configuration. None is dialled."""

import json
from pathlib import Path

import pytest

from yarn_gpu.hadoop import site
from yarn_gpu.hadoop.conf import HadoopConf
from yarn_gpu.hadoop.namenodes import locate, name_service, split_url

RPC, HTTP = "dfs.namenode.rpc-address", "dfs.namenode.http-address"
SINGLE = {"fs.defaultFS": "hdfs://127.0.0.1:7000/", HTTP: "0.0.0.0:7001"}
PAIR = {
    "fs.defaultFS": "hdfs://prod",
    "dfs.nameservices": "prod, cold",
    "dfs.ha.namenodes.prod": " nn1,\n nn2 ",
    f"{RPC}.prod.nn1": "127.0.0.1:8020",
    f"{RPC}.prod.nn2": "127.0.0.2:8020",
    f"{HTTP}.prod.nn1": "127.0.0.1:7001",
    f"{RPC}.cold": "127.0.0.3:7000",
    f"{HTTP}.cold": "0.0.0.0:7003",
}
BOTH = ("http://127.0.0.1:7001", "http://127.0.0.2:9870")
MOUNTS = PAIR | {
    "fs.defaultFS": "viewfs://site/",
    "fs.viewfs.mounttable.site.link./data/": "hdfs://prod/warehouse",
    "fs.viewfs.mounttable.site.link./data/old": "hdfs://cold",
    "fs.viewfs.mounttable.site.link./bucket": "s3a://bucket",
    "fs.viewfs.mounttable.site.linkNfly../twice": "hdfs://prod/a,hdfs://cold/a",
    r"fs.viewfs.mounttable.site.linkRegex.^/data/u-(?<name>\w+)": "hdfs://cold/$name",
}
OVERLOADED = PAIR | {
    "fs.hdfs.impl": "org.apache.hadoop.hdfs.ViewDistributedFileSystem",
    "fs.viewfs.mounttable.prod.link./old": "hdfs://cold/kept",
    "fs.viewfs.mounttable.prod.link./new": "hdfs://prod/old",
}


def resolved(conf, url):
    file_system, path = locate(conf, *split_url(url))
    return name_service(conf, file_system).web_urls, str(path)


@pytest.mark.parametrize(
    ("settings", "url", "servers", "path"),
    [
        (SINGLE, "hdfs:///a", ("http://127.0.0.1:7001",), "/a"),
        (SINGLE, "hdfs://localhost:7000//a/", ("http://127.0.0.1:7001",), "/a"),
        (SINGLE, "hdfs://127.0.0.9", ("http://127.0.0.9:9870",), "/"),
        ({"dfs.http.policy": "https_only"}, "hdfs://[::1]:9000/a", ("https://[::1]:9871",), "/a"),
        (PAIR, "hdfs:///a", BOTH, "/a"),
        (PAIR, "hdfs://prod:8020/a", BOTH, "/a"),
        (PAIR, "hdfs://127.0.0.2/a", BOTH, "/a"),
        (PAIR, "hdfs://cold/a", ("http://127.0.0.3:7003",), "/a"),
        (PAIR, "hdfs://cold:8020/a", ("http://127.0.0.3:7003",), "/a"),
        (OVERLOADED, "hdfs:///old/a", ("http://127.0.0.3:7003",), "/kept/a"),
        (OVERLOADED, "hdfs://prod:8020/new/a", BOTH, "/old/a"),
        (OVERLOADED, "hdfs:///other", BOTH, "/other"),
        (MOUNTS, "viewfs:///data/older", BOTH, "/warehouse/older"),
        (MOUNTS, "viewfs://site/data/old/a", ("http://127.0.0.3:7003",), "/a"),
        (
            PAIR | {"fs.viewfs.mounttable.default.linkFallback": "hdfs://prod/rest"},
            "viewfs:///a",
            BOTH,
            "/rest/a",
        ),
    ],
)
def test_a_url_leads_to_its_namenodes(settings, url, servers, path):
    assert resolved(HadoopConf(Path("/conf"), settings), url) == (servers, path)


@pytest.mark.parametrize(
    ("settings", "url", "advice"),
    [
        ({}, "hdfs:///a", "names no NameNode"),
        ({"fs.defaultFS": "hdfs://127.0.0.1:7000"}, "hdfs:///a", f"Set {HTTP} in /conf"),
        # Another HDFS on the same host must not be taken for the default one.
        (SINGLE, "hdfs://127.0.0.1:7002/a", "Add it to dfs.nameservices"),
        ({"dfs.nameservices": "prod"}, "hdfs://prod/a", f"has no {RPC}.prod"),
        (SINGLE | {"dfs.data.transfer.protection": "privacy"}, "hdfs:///a", "dfs.http.policy"),
        (MOUNTS, "viewfs:///other", "under no mount point"),
        (MOUNTS, "viewfs:///bucket/a", "is not HDFS"),
        (MOUNTS, "viewfs:///twice/a", "through linkNfly"),
        # Hadoop tries patterns before the link /data.
        (MOUNTS, "viewfs:///data/u-ann/a", "through linkRegex"),
    ],
)
def test_what_cannot_be_found_is_named(settings, url, advice):
    with pytest.raises(OSError, match=advice):
        resolved(HadoopConf(Path("/conf"), settings), url)


def test_a_token_is_found_by_name_service_host_or_address():
    conf = HadoopConf(Path("/conf"), PAIR | {f"{RPC}.prod.nn1": "localhost:8020"})
    wanted = {"ha-hdfs:prod", "localhost:8020", "127.0.0.1:8020", "127.0.0.2:8020"}
    assert name_service(conf, "hdfs://prod").token_services == wanted


def test_containers_get_the_mount_table_and_no_secret():
    secrets = {
        "fs.viewfs.mounttable.site.link./keyed": "s3a://key:hidden/part@bucket/a",
        "fs.s3a.secret.key": "hidden",
        "ssl.client.truststore.password": "hidden",
        "hadoop.security.group.mapping.ldap.bind.password": "hidden",
    }
    conf = HadoopConf(Path("/conf"), MOUNTS | secrets)
    shipped = site.for_containers(conf)
    assert b"hidden" not in shipped
    in_container = HadoopConf(conf.folder, json.loads(shipped)["settings"])
    assert resolved(in_container, "viewfs:///data/a") == (BOTH, "/warehouse/a")
    with pytest.raises(OSError, match="mounted from s3a://bucket/a,"):
        resolved(conf, "viewfs:///keyed")
