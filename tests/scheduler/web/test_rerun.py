"""The dashboard asks before it runs a finished job again."""

import pytest
from browsing import login, visit
from playwright.sync_api import expect

pytestmark = pytest.mark.slow


def test_resume_asks_before_it_runs_a_finished_job_from_the_start(served, page):
    job = served.submit("echo done")
    served.succeeds(job)
    visit(page, login(served.client, job).link)
    resume, dialog = page.get_by_role("button", name="Resume"), page.get_by_role("dialog")
    resume.click()
    expect(dialog).to_contain_text(f"Run job {job} again from the start?")
    dialog.get_by_role("button", name="Leave it").click()
    expect(dialog).to_have_count(0)
    status = served.status(job)
    assert (status["state"], len(status["attempts"])) == ("SUCCEEDED", 1)

    resume.click()
    dialog.get_by_role("button", name="Yes, run it again").click()
    expect(page.locator(".track .span")).to_have_count(2)
    served.succeeds(job)
    assert served.lines(job) == ["done", "done"]
