"""Updating and deleting, where applications are YARN's and job folders are on HDFS."""

import pytest

pytestmark = pytest.mark.hadoop


def test_a_job_gets_more_time_and_is_deleted_as_soon_as_it_has_ended(yarn, gate):
    job = yarn.gated(gate, time_limit="1h")
    yarn.until_printed(job, "up")
    yarn.until_master_has_limit(job, "2h")
    assert next(yarn.client.list_jobs(with_storage=True)).stored_bytes > 0
    gate.touch()
    yarn.client.wait(job, check=True)
    assert yarn.client.delete(job).stored_bytes > 0
    assert job not in yarn.hdfs("-ls", "/yarn-gpu")
