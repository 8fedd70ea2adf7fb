"""Whom the scheduler acts for, and where."""

import pytest

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.hadoop.conf import HadoopConf
from yarn_gpu_scheduler.config.file import Config, Yarn
from yarn_gpu_scheduler.files.impersonation import Impersonation
from yarn_gpu_scheduler.hadoop import login

SITE = HadoopConf(
    "/conf",
    {
        "hadoop.security.authentication": "kerberos",
        "fs.defaultFS": "hdfs://prod/",
        "dfs.nameservices": "prod,cold",
        "dfs.namenode.kerberos.principal": "nn/_HOST@SITE.TEST",
    },
)


@pytest.fixture
def owners():
    yarn = Yarn(
        principal="gpus/host@SITE.TEST",
        keytab_file="keytab",
        system_users=("etl",),
        file_systems=("hdfs://archive:8020/",),
    )
    config = Config(state_dir="state", listen="127.0.0.1:0", job_root="hdfs:///jobs", yarn=yarn)
    return Impersonation(config, SITE)


@pytest.mark.parametrize(
    "name", ["root", "hdfs", "HDFS", "nn", "gpus", "etl", "", "hdfs/host@SITE.TEST", "a b"]
)
def test_no_system_account_is_impersonated(owners, name):
    with pytest.raises(YarnGpuError, match="never acts as"):
        owners.store_for("hdfs:///jobs/1", name)


def test_a_job_gets_tokens_for_each_file_system_that_it_names(owners):
    urls = ["hdfs:///jobs/1", "", "/shared/models", "hdfs://cold/a", "hdfs://archive:8020"]
    assert owners.tokens_for(urls) == ["hdfs://prod", "hdfs://cold", "hdfs://archive:8020"]


@pytest.mark.parametrize(
    "url", ["hdfs://archive", "hdfs://prod@archive:1/a", "hdfs://prod:1", "file:///", "viewfs:///a"]
)
def test_the_scheduler_logs_in_to_no_other_file_system(owners, url):
    for use in (lambda: owners.store_for(url, "user1"), lambda: owners.tokens_for([url])):
        with pytest.raises(YarnGpuError, match=r"yarn\.file_systems"):
            use()


def test_a_name_service_gets_one_token_under_a_name_that_java_knows():
    settings = {key: SITE.get(key) for key in SITE.names()} | {
        "fs.defaultFS": "viewfs://site",
        "fs.viewfs.mounttable.site.link./data": "hdfs://mounted:9000/data",
        "dfs.namenode.rpc-address.cold": "nn3:9000",
    }
    config = Config(state_dir="state", listen="127.0.0.1:0", job_root="viewfs:///data/jobs")
    owners = Impersonation(config, HadoopConf("/conf", settings))
    names = ("prod", "prod:8020", "cold", "cold:8020", "nn3:9000", "mounted:9000")
    assert owners.tokens_for(f"hdfs://{name}/a" for name in names) == [
        *("viewfs://site", "hdfs://prod", "hdfs://nn3:9000", "hdfs://mounted:9000")
    ]


def test_it_opens_no_path_for_an_owner(owners, tmp_path):
    with pytest.raises(YarnGpuError, match="only on HDFS"):
        owners.store_for(str(tmp_path), "user1")


def test_impersonation_is_a_choice_only_without_kerberos():
    plain = HadoopConf("/conf", {})
    assert [login.impersonates(Yarn(impersonate=on), plain) for on in (None, True)] == [False, True]
    assert login.impersonates(Yarn(), SITE)
    with pytest.raises(YarnGpuError, match="cannot be false"):
        login.impersonates(Yarn(impersonate=False), SITE)
