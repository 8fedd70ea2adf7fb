"""The configuration that a sandbox gives Hadoop."""

import itertools

import pytest

from yarn_gpu_scheduler.tools.sandbox.folders import Layout
from yarn_gpu_scheduler.tools.sandbox.settings import site_files


@pytest.mark.parametrize(("datanodes", "replication"), [(1, 1), (2, 2), (3, 3), (6, 3)])
def test_each_block_has_three_replicas_or_one_on_every_datanode(tmp_path, datanodes, replication):
    files = site_files(Layout(tmp_path), itertools.count(20_000), gpus=1, datanodes=datanodes)
    assert files["hdfs-site.xml"]["dfs.replication"] == replication
