"""What a worker chooses to suit its node."""

import pytest

from yarn_gpu.worker.setup.network import nccl_interfaces
from yarn_gpu.worker.setup.scratch import scratch_parent


@pytest.mark.parametrize(
    ("names", "avoided", "chosen"),
    [
        ("eth0 docker0 virbr0", "docker0 virbr0", None),
        ("eth0 eth1 ib0", "eth1", None),
        ("eth10 eth1 eth0 virbr0", "eth1", "=eth0,eth10"),
        ("eth0 ib0 ib1", "ib0", "=ib1"),
        ("eth0 ib0", "ib0", "=eth0"),
    ],
)
def test_nccl_keeps_its_own_choice_of_interfaces_but_for_the_ambiguous(names, avoided, chosen):
    env = nccl_interfaces(names.split(), avoided.split(), "eth0")
    assert env.get("NCCL_SOCKET_IFNAME") == chosen


def test_sockets_are_kept_where_a_logout_cannot_delete_them(tmp_path):
    (tmp_path / "dev/shm").mkdir(parents=True)
    assert scratch_parent(1000, tmp_path).name == "shm"
    (tmp_path / "run/systemd/users").mkdir(parents=True)
    names = [scratch_parent(uid, tmp_path).name for uid in (0, 999, 65534, 1000)]
    assert names == ["shm", "shm", "shm", "tmp"]
