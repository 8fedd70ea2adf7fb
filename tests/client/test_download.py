import hashlib

import pytest

from yarn_gpu.client.downloads import write_checkpoint
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint, CheckpointFile


@pytest.mark.parametrize(
    ("name", "path"),
    [("step-1", "../../../out"), ("step-1", "TMP/out"), ("../out", "a"), ("TMP/out", "a")],
)
def test_a_download_cannot_write_outside_its_folder(tmp_path, name, path):
    name, path = (text.replace("TMP", str(tmp_path)) for text in (name, path))
    file = CheckpointFile(path=path, size_bytes=1, sha256=hashlib.sha256(b"x").hexdigest())
    with pytest.raises(YarnGpuError, match="its manifest has the path"):
        write_checkpoint(Checkpoint(name=name, files=[file]), iter([b"x"]), tmp_path / "here")
    assert list(tmp_path.rglob("*")) == [tmp_path / "here"]
