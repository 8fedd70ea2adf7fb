import io
import tarfile
import urllib.request

import pytest
from browsing import chromium, downloaded, login, region, visit, window
from harness import until

pytestmark = pytest.mark.hadoop

TRAIN = """
    import pathlib
    from yarn_gpu import training

    run = training.attach()
    pathlib.Path("model:1.bin").write_bytes(b"model" * 1_000_000)
    for step in (1, 2):
        run.log(loss=1 / step)
        run.step_done(step)
    with run.checkpoint() as folder:
        pathlib.Path(folder, "weights").write_text("saved")
"""


def test_yarns_pages_for_the_application_lead_to_the_jobs_page(yarn, gate):
    # No other job has this size, so the application is started for it.
    job = yarn.gated(gate, resources={"memory": "1408MiB"})
    application = yarn.until_state(job, "RUNNING")["allocations"][-1]["application_id"]
    url, listed = login(yarn.client, job).url, yarn.rest(f"apps/{application}")["app"]
    assert url in listed["applicationTags"].split(",")

    def page(path):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(listed["trackingUrl"] + path, timeout=60) as response:
            return response.read().decode()

    until(lambda: "Job in yarn-gpu" in page(""))
    assert f'<a href="{url}">' in page("pages/job/")


def test_a_browser_gets_a_jobs_curve_outputs_and_checkpoint_from_hdfs(yarn):
    job = yarn.submit("python3 train.py", {"train.py": TRAIN}, checkpoint={})
    with chromium() as browser, window(browser) as page:
        yarn.succeeds(job)
        visit(page, login(yarn.client, job).link)
        until(lambda: page.locator(".chart .reading").inner_text() == "step 2 0.5")
        output = region(page, "Outputs").get_by_role("button", name="model:1.bin")
        assert downloaded(output)[1] == b"model" * 1_000_000
        checkpoints = region(page, "Checkpoints")
        checkpoints.get_by_role("button", name="step-2").click()
        _, content = downloaded(checkpoints.get_by_role("button", name="Download all"))
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        assert archive.extractfile(f"{job}-step-2/weights").read() == b"saved"
