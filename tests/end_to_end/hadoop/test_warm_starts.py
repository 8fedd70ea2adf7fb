import re
import urllib.request

import pytest
from harness import until
from warm_starts import WHOLE, application_of, hand_over

pytestmark = pytest.mark.hadoop


def applications(yarn, job):
    """The state of each, oldest first."""
    found = sorted(yarn.rest("apps")["apps"]["app"], key=lambda each: each["id"])
    return [each["state"] for each in found if job in each["name"]]


def test_a_waiting_jobs_master_is_replaced_after_a_restart_and_then_serves_it(yarn, gate):
    first = yarn.gated(gate, **WHOLE)
    yarn.until_state(first, "RUNNING")
    # No other job has these sizes, so no other master could serve them.
    waiting, cancelled = (
        yarn.submit("true", workers=2, resources={"gpus": 4, "cpus": cpus}) for cpus in (5, 7)
    )
    until(lambda: applications(yarn, waiting) == applications(yarn, cancelled) == ["RUNNING"])
    assert (yarn.status(waiting)["reason"], yarn.gpus_in_use()) == ("GPUS", [4, 4])

    yarn.client.cancel(cancelled)
    until(lambda: applications(yarn, cancelled) != ["RUNNING"])
    yarn.restart("scheduler")
    until(lambda: applications(yarn, waiting) == ["FINISHED", "RUNNING"])

    gate.touch()
    assert len(yarn.succeeds(waiting)["attempts"]) == 1
    # On a busy machine the master may be too slow to answer, and is then rightly replaced.
    log = yarn.daemons.log("scheduler").read_text()
    application = application_of(yarn, waiting)
    was_slow = re.search(r"Giving up the master in \w+: it does not answer", log)
    tags = yarn.rest(f"apps/{application}")["app"]["applicationTags"]
    assert was_slow or f"{waiting}-1.early" in tags


def test_one_application_serves_a_queued_job_and_then_a_later_one(yarn, tmp_path):
    first, second = hand_over(yarn, tmp_path)
    application = application_of(yarn, second)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    link = yarn.rest(f"apps/{application}")["app"]["trackingUrl"] + "pages/job/"
    with direct.open(link, timeout=60) as page:
        assert f'/jobs/{second}"' in page.read().decode()
    yarn.client.delete(first)

    (tmp_path / "gate").touch()
    until(lambda: yarn.gpus_in_use() == [0, 0])
    used = {application}

    def starts_warm():
        """On a busy machine, a master may rightly be given up."""
        yarn.succeeds(job := yarn.submit("true", resources={"gpus": 4}))
        is_known = application_of(yarn, job) in used
        used.add(application_of(yarn, job))
        return is_known

    assert any(starts_warm() for _ in range(4))


@pytest.mark.extended
def test_a_job_gets_a_file_that_was_replaced_after_the_last_job(yarn):
    store = yarn.store("/replaced")
    for content in ("old", "new"):
        store.remove("table")
        store.create("table", content.encode())
        job = yarn.submit("cat table", runtime={"files": {"table": f"{store.url}/table"}})
        assert (len(yarn.succeeds(job)["allocations"]), yarn.lines(job)) == (1, [content])
