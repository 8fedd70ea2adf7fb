"""A read through WebHDFS whose DataNode hangs up, as it does at a block with no good replica."""

import hashlib
import json

import pytest
import web_servers

from yarn_gpu.hadoop.conf import HadoopConf
from yarn_gpu.hadoop.site import Site
from yarn_gpu.storage.downloads import Reader
from yarn_gpu.storage.entries import DamagedError, Entry
from yarn_gpu.storage.hdfs import transfers
from yarn_gpu.storage.hdfs.store import HdfsStore
from yarn_gpu.storage.store import OutageError

PATH = "/webhdfs/v1/job/weights"
REPLICAS = [{"hostName": "localhost"}]


def located(is_corrupt, replicas):
    block = {"isCorrupt": is_corrupt, "locations": replicas}
    return {"LocatedBlocks": {"locatedBlocks": [block]}}


def refusal(kind):
    return 400, json.dumps({"RemoteException": {"exception": kind, "message": "no"}})


@pytest.mark.parametrize(
    "content", [(200, "", ("Content-Length", "4")), refusal("BlockMissingException")]
)
@pytest.mark.parametrize(
    ("blocks", "error"),
    [
        (located(True, REPLICAS), DamagedError),
        (located(False, REPLICAS), OutageError),
        (located(True, []), OutageError),
        (refusal("UnsupportedOperationException"), OutageError),
    ],
)
def test_only_a_corrupt_block_makes_a_file_damaged(tmp_path, monkeypatch, content, blocks, error):
    monkeypatch.setattr(transfers, "_failed_at_s", {})
    with web_servers.servers() as start:
        redirect = (307, start({PATH: content}).address)
        namenode = start({PATH: lambda asked: redirect if "OPEN" in asked.query["op"] else blocks})
        values = {"fs.defaultFS": "hdfs://127.0.0.1", "dfs.namenode.http-address": namenode.address}
        site = Site(HadoopConf(tmp_path, values))
        reader = Reader(lambda url: HdfsStore(url, settings=site), "hdfs:///job")
        checksum = hashlib.sha256(b"data").hexdigest()
        with pytest.raises(error):
            list(reader.read(Entry("a", size_bytes=4, sha256=checksum, stored_path="weights")))
