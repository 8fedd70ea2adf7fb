import urllib.request

import pytest
from browsing import login
from harness import until

pytestmark = pytest.mark.hadoop


def test_yarns_pages_for_the_application_lead_to_the_jobs_page(yarn, gate):
    job = yarn.gated(gate)
    application = yarn.until_state(job, "RUNNING")["allocations"][-1]["application_id"]
    url, listed = login(yarn.client, job).url, yarn.rest(f"apps/{application}")["app"]
    assert url in listed["applicationTags"].split(",")

    def page(path):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(listed["trackingUrl"] + path, timeout=60) as response:
            return response.read().decode()

    until(lambda: "Job in yarn-gpu" in page(""))
    assert f'<a href="{url}">' in page("pages/job/")
