"""NVML's own Python binding, over a library that stands in for the driver's."""

import json
import os
import subprocess
import sys

import pytest
from nvml_stub import (
    BLOCK,
    CARDS,
    FORBIDDEN,
    INSTANCES,
    LOST,
    NOT_SUPPORTED,
    RESET_REQUIRED,
    Driver,
)

from yarn_gpu.gpu.device_lists import named_devices, visible_devices
from yarn_gpu.gpu.memory_sizes import nominal_mib

LIST = """
import json, sys
from yarn_gpu import errors
from yarn_gpu.gpu import discovery as gpus
from yarn_gpu.protocol.plain import to_plain
for name in sys.argv[1:]:
    setattr(gpus, name, 1)
try:
    found = map(to_plain, gpus.visible_gpus("n", may_simulate=False))
    print(json.dumps([visible.pop("gpu") | visible for visible in found]))
except errors.YarnGpuError as error:
    print(json.dumps(str(error)))
"""
# It changes the answers itself, and waits until the readings follow.
WATCH = """
import os, pathlib, time
from yarn_gpu.protocol.plain import to_plain
from yarn_gpu.v1.job_pb2 import Gpu
from yarn_gpu.worker.metrics import gpu_watch
gpu_watch.READ_EVERY_S = 0.05
watch = gpu_watch.GpuWatch([Gpu(uuid="GPU-2"), Gpu(uuid="GPU-1", simulated=True)])
for answer, busy in [("0", 0), ("error 4", None), ("70", 70), ("block", None)]:
    pathlib.Path(os.environ["NVML_STUB"], "2.busy").write_text(answer)
    wanted = [["GPU-2", busy, 2000], ["GPU-1", None, None]]
    while [list(to_plain(use).values())[:3] for use in watch.latest()] != wanted:
        time.sleep(0.01)
    print(answer)
watch.close()
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return Driver(tmp_path_factory.mktemp("nvml"))


def run(driver, program, *arguments):
    # A node may simulate only where its scheduler allows it.
    env = {**os.environ, **driver.env, "YARN_GPU_SIMULATED_GPUS": "8"}
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.check_output(command, env=env, text=True, timeout=60)


def found(driver, *keys, shortened=()):
    gpus = json.loads(run(driver, LIST, *shortened))
    return gpus if isinstance(gpus, str) else [[gpu[key] for key in keys] for gpu in gpus]


def test_gpus_are_found_by_uuid_and_described_as_far_as_the_driver_allows(driver):
    driver.reset(4)
    driver.set(1, topology=30, nvlink=4)
    driver.set(2, handle=FORBIDDEN)
    driver.set(3, name=NOT_SUPPORTED, topology=30)
    driver.set(4, memory=FORBIDDEN, nvlink=1)
    assert found(driver, "uuid", "model", "simulated", "memory_mib", "distances") == [
        ["GPU-1", "H100", False, 81920, [0, 30, 5]],
        ["GPU-3", "", False, 81920, [30, 0, 30]],
        ["GPU-4", "H100", False, 0, [5, 60, 0]],
    ]


def test_only_a_present_fault_is_a_defect(driver):
    cases = [
        ({"ecc": "900 9000 0 7", "rows": "3 2 0 0"}, ""),
        ({"rows": "1 0 1 0"}, ""),
        ({"ecc": NOT_SUPPORTED, "rows": FORBIDDEN, "mode": 3}, ""),
        ({"ecc": "0 0 2 2"}, "has 2 uncorrectable memory errors since its last reset"),
        ({"rows": "0 1 1 0"}, "needs a reset to remap bad memory"),
        ({"rows": "0 8 0 1"}, "has bad memory that it could not remap"),
        ({"ecc": LOST}, "has fallen off the bus"),
        ({"rows": RESET_REQUIRED}, "needs a reset"),
        ({"mode": 2}, "has the compute mode Prohibited"),
    ]
    driver.reset(len(cases))
    for device, (answers, _) in enumerate(cases, start=1):
        driver.set(device, **answers)
    assert found(driver, "defect") == [[defect] for _, defect in cases]


def test_memory_of_the_driver_a_desktop_or_an_idle_context_occupies_nothing(driver):
    driver.reset(4)
    driver.set(1, memory="81920 600 900")
    driver.set(2, memory="8192 2100 0", graphics=2000)
    driver.set(3, memory="81920 12288 500")
    driver.set(4, memory="8192 6096 0", graphics=2000)
    assert found(driver, "occupied") == [[""], [""], ["has 12GiB in use"], ["has 4GiB in use"]]


def test_an_old_driver_still_tells_its_memory(driver):
    driver.reset(1)
    driver.set("all", memory_v2=NOT_SUPPORTED)
    driver.set(1, memory="16384 2048 0")
    assert found(driver, "memory_mib", "occupied") == [[16384, "has 2GiB in use"]]


def test_a_query_that_blocks_costs_only_its_own_answer(driver):
    driver.reset(3)
    driver.set("all", shutdown=BLOCK)
    driver.set(1, name=BLOCK, nvlink=BLOCK, ecc="0 0 1 1")
    driver.set(2, uuid=BLOCK)
    driver.set(3, memory=BLOCK, ecc=BLOCK)
    shortened = ("LIST_TIMEOUT_S", "DETAILS_TIMEOUT_S")
    assert found(driver, "uuid", "model", "memory_mib", "defect", shortened=shortened) == [
        ["GPU-1", "", 81920, "has 1 uncorrectable memory error since its last reset"],
        ["GPU-3", "H100", 0, ""],
    ]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [(BLOCK, "did not answer within 1s"), (FORBIDDEN, "failed: Insufficient Permissions")],
)
def test_a_driver_that_lists_nothing_is_named(driver, answer, cause):
    driver.reset(1)
    driver.set("all", init=answer)
    shortened = ["LIST_TIMEOUT_S"] if answer == BLOCK else []
    assert found(driver, shortened=shortened) == (
        f"NVML {cause}. Check the driver with nvidia-smi."
    )


def test_a_reading_is_unavailable_while_its_query_fails_or_blocks(driver):
    driver.reset(2)
    driver.set(2, memory="81920 2000 500")
    assert run(driver, WATCH).splitlines() == ["0", "error 4", "70", "block"]


def test_each_mig_instance_is_a_device_with_its_own_memory_and_its_cards_faults(driver):
    driver.plug_in(["3g.20gb", "1g.5gb", "1g.5gb"], "T4", [], ["1g.5gb"])
    driver.set(101, handle=FORBIDDEN)
    driver.set(2, mig="0 1")
    driver.set(4, rows=RESET_REQUIRED)
    no_instance = "is in MIG mode, with no instance to use"
    assert found(driver, "uuid", "index", "model", "memory_mib", "defect") == [
        ["MIG-100", 0, "NVIDIA A100-SXM4-40GB MIG 3g.20gb", 20096, ""],
        ["GPU-2", 1, "Tesla T4", 15360, ""],
        ["GPU-3", 2, "NVIDIA A100-SXM4-40GB", 0, no_instance],
        ["MIG-400", 3, "NVIDIA A100-SXM4-40GB MIG 1g.5gb", 4864, "needs a reset"],
        ["MIG-102", 0, "NVIDIA A100-SXM4-40GB MIG 1g.5gb", 4864, ""],
    ]


def test_a_list_of_devices_can_name_an_instance():
    uuids = ("MIG-100", "GPU-2", "MIG-102")
    assert named_devices("MIG-102,1", uuids) == ("MIG-102", "GPU-2")
    assert visible_devices("MIG-102", uuids) == ("MIG-102",)


@pytest.mark.parametrize(("name", "mib", "sold_as_gib"), [*CARDS.values(), *INSTANCES.values()])
def test_a_card_has_the_memory_that_it_is_sold_with(name, mib, sold_as_gib):
    assert nominal_mib(mib) == nominal_mib(sold_as_gib * 1024) == sold_as_gib * 1024
    if name in (card[0] for card in CARDS.values()):
        # YARN's plugin leaves out what the driver reserves.
        assert nominal_mib(mib - 600) == sold_as_gib * 1024


def test_a_card_of_an_odd_size_is_not_taken_for_a_larger_one():
    assert [nominal_mib(gib * 1024) // 1024 for gib in (0, 11, 20, 40)] == [0, 11, 20, 40]
