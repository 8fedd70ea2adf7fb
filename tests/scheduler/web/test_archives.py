"""Archives of checkpoints whose manifests, which their owners can write, do not tell the truth."""

import pytest

from yarn_gpu.storage.entries import DamagedError
from yarn_gpu.v1.api_pb2 import DownloadCheckpointResponse as Part
from yarn_gpu_scheduler.web.archives import Archive


def link(path, target):
    return {"path": path, "kind": "FILE_KIND_LINK", "target": target}


@pytest.mark.parametrize(
    ("manifest", "pieces", "problem"),
    [
        ({"files": [{"path": "../a"}]}, [], "has the path"),
        ({"files": [{"path": "/a"}]}, [], "has the path"),
        ({"files": [{"path": "a", "size_bytes": 3}]}, [b"12"], "size that is listed"),
        ({"files": [{"path": "a", "size_bytes": 3}]}, [b"12", b"34"], "size that is listed"),
        ({"links_and_folders": [link("a", b"/etc"), link("a/b", b"c")]}, [], "below a link"),
    ],
)
def test_an_archive_that_could_write_outside_its_folder_is_refused(manifest, pieces, problem):
    archive = Archive("top", "")

    def content():
        for part in (Part(checkpoint=manifest), *(Part(data=piece) for piece in pieces)):
            yield from archive.add(part)
        yield from archive.end()

    with pytest.raises(DamagedError, match=problem):
        list(content())
