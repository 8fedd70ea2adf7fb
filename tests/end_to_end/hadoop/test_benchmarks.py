"""The benchmarks that need Hadoop, on the shared sandbox."""

import pytest
from benchmark_runs import medians, tiny

pytestmark = pytest.mark.hadoop


@pytest.mark.extended
def test_only_yarns_fifo_scheduler_double_books(yarn, tmp_path):
    arms = (f"--arm={name}" for name in ("yarn-fifo", "yarn-fair", "capacity", "gpu-fifo"))
    found = tiny("versus_fifo", tmp_path, "--sandbox", yarn.home, *arms)
    # It puts all six ranks of the gang on one node of four GPUs.
    shared = medians(found, "Double-booked GPUs")
    assert shared.pop("FifoScheduler") >= 2
    assert shared == {"Fair Scheduler": 0, "Capacity, FIFO": 0, "gpu-fifo": 0}
    assert yarn.rest("scheduler")["scheduler"]["schedulerInfo"]["type"] == "capacityScheduler"


@pytest.mark.extended
def test_chaos(yarn, tmp_path):
    found = tiny("chaos", tmp_path, "--sandbox", yarn.home, plot=False)
    assert (found["faults"], found["problems"]) == ({"rank": 1}, [])


@pytest.mark.extended
def test_mpi_cost(yarn, tmp_path):
    found = tiny("mpi_cost", tmp_path, "--sandbox", yarn.home)
    assert medians(found, "Memory, resident")["skein's master"] > 0


@pytest.mark.extended
def test_hdfs_clients(tmp_path):
    found = tiny("hdfs_clients", tmp_path)
    assert medians(found, "Writing").keys() == {"WebHDFS", "hdfs-native"}
    assert medians(found, "dead: writes that worked")["WebHDFS"] == 1


@pytest.mark.extended
def test_start_latency(yarn, tmp_path):
    found = tiny("start_latency", tmp_path, "--sandbox", yarn.home)
    assert len(medians(found, "A cold start")) == 3
    assert medians(found, "GPUs idle between a sweep's jobs").keys() == {"yarn-gpu"}
    assert len(found["targets"]) == 3


@pytest.mark.extended
def test_saves(yarn, tmp_path):
    # The DataNodes also count what YARN fetches for the containers, which must not outweigh it.
    found = tiny("saves", tmp_path, "--sandbox", yarn.home, "--mebibytes", "256")
    assert medians(found, "Saving").keys() == {"hdfs dfs -put", "one file", "40 files"}
    fetched = medians(found, "Fetched by 8 workers, over the checkpoint's size")
    assert 1 <= fetched["restore: own"] < 1.2


@pytest.mark.extended
def test_kept_files(yarn, tmp_path):
    found = tiny("kept_files", tmp_path, "--sandbox", yarn.home)
    assert medians(found, "A job that writes nothing").keys() >= {"release", "now"}


@pytest.mark.extended
def test_cached_data(yarn, tmp_path):
    found = tiny("cached_data", tmp_path, "--sandbox", yarn.home)
    assert medians(found, "Submit to running").keys() >= {"no data", "cached data"}
    assert len(found["targets"]) == 1


@pytest.mark.extended
def test_failover(yarn, tmp_path):
    found = tiny("failover", tmp_path, "--sandbox", yarn.home, "--others=0")
    assert len(medians(found, "Until it serves")) == 1
    assert found["problems"] == []
