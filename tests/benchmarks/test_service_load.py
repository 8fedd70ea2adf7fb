"""The benchmark of the service itself fails if an acknowledged job is lost, or a master is."""

import pytest
from benchmark_runs import medians, tiny
from harness import need

pytestmark = [pytest.mark.slow, pytest.mark.extended]


def test_service_load(tmp_path):
    from load import slurm

    found = tiny("service_load", tmp_path)
    size = found["at_the_end"]["yarn-gpu, 2 nodes"]
    assert size["masters"] >= 3
    assert size["waiting"] >= 15
    assert len(medians(found, "Status call, 99th percentile")) == 1
    need("loopback" in slurm.obstacle() or not slurm.obstacle(), "Slurm")
    if obstacle := slurm.obstacle():
        pytest.skip(f"Slurm was left out: {obstacle}")
    assert len(medians(found, "Submits a second")) == 3
    assert medians(found, "Submit to command running, idle node").keys() >= {"Slurm"}
