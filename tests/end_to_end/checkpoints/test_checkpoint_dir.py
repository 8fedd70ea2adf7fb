import pytest

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.worker.files.checkpoint_dir import CheckpointDir


def test_a_worker_that_wakes_up_late_leaves_the_folder_of_a_later_allocation_alone(tmp_path):
    def in_container(name, allocation):
        (tmp_path / name).mkdir()
        folder = CheckpointDir("1-abcde", allocation)
        folder.path = tmp_path / "node" / "checkpoint"
        folder.target = tmp_path / name / folder.target.name
        return folder

    first, late = in_container("a", 1), in_container("b", 2)
    owner, neighbour = in_container("c", 3), in_container("d", 3)
    for folder in (first, owner, neighbour):
        folder.link()
    with pytest.raises(YarnGpuError, match="a later start"):
        late.link()
    for folder in (first, late):
        folder.unlink()
    assert (owner.is_owner, neighbour.is_owner) == (True, False)
    assert owner.path.readlink() == owner.target
