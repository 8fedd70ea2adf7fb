import re

import pytest
from harness import until

pytestmark = pytest.mark.hadoop

WHOLE = {"workers": 2, "resources": {"gpus": 4}}


def applications(yarn, job):
    """The state of each, oldest first."""
    found = sorted(yarn.rest("apps")["apps"]["app"], key=lambda each: each["id"])
    return [each["state"] for each in found if job in each["name"]]


def test_a_waiting_jobs_master_is_replaced_after_a_restart_and_then_serves_it(yarn, gate):
    first = yarn.gated(gate, **WHOLE)
    yarn.until_state(first, "RUNNING")
    waiting, cancelled = (yarn.submit("true", **WHOLE) for _ in range(2))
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
    causes = re.findall(rf"Job {waiting}: giving up its early master: (.*)", log)
    assert causes in ([], ["it does not answer"])
    assert len(applications(yarn, waiting)) == 2 + len(causes)
