"""The pages of a job with roles, and of an elastic job, in real Chromium."""

import re

import pytest
from browsing import downloaded, login, region, visit
from dashboard_scene import python
from harness import GATED, until
from playwright.sync_api import expect

pytestmark = pytest.mark.slow

SAVING = """
    import time
    from yarn_gpu import training

    run = training.attach()
    for step in range(run.step + 1, 10**9):
        time.sleep(0.05)
        if run.step_done(step):
            with run.checkpoint() as folder:
                (folder / "step").write_text(str(step))
"""


def test_roles_are_shown_counted_and_chosen(served, page, gate):
    roles = {
        "trainer": {"resources": {"gpus": 1}},
        "ps": {"workers": 2, "resources": {"gpus": 2}, "helper": True},
        "watcher": {"command": "echo watching; sleep 3000", "helper": True},
    }
    command = f"echo $YARN_GPU_ROLE > role.txt; {GATED}; [ $YARN_GPU_ROLE != ps ] || sleep 3000"
    job = served.submit(command, roles=roles, env={"GATE": str(gate)})
    served.until_printed(job, "up", 3)
    link = login(served.client)
    visit(page, link.link)
    expect(page.locator(".node .gpu.held")).to_have_count(5)
    expect(page.locator("ul.rows li", has_text=job).last).to_contain_text("5 GPUs")

    visit(page, f"{link.url}jobs/{job}")
    expect(region(page, "Summary")).to_contain_text("GPUs54 workers in 3 roles")
    expect(region(page, "Details")).to_contain_text("ps2 helpers, each with 2 GPUs")
    expect(region(page, "Attempts")).to_contain_text("4 ranks and 5 GPUs")
    rows = region(page, "Log lines").locator(".row")
    expect(rows).to_have_count(4)
    page.get_by_label("Rank", exact=True).select_option("0")
    page.get_by_label("Role", exact=True).select_option("watcher")
    expect(rows).to_have_text(["watching"])
    expect(rows).to_have_attribute("data-tag", re.compile("#1 watcher 0 r3$"))

    gate.touch()
    served.succeeds(job)
    outputs = region(page, "Outputs")
    expect(outputs).to_contain_text("worker-1/")
    page.get_by_label("Outputs of roles").select_option("ps")
    expect(outputs).not_to_contain_text("worker-1/")
    assert downloaded(outputs.get_by_role("button", name="role.txt")) == ("role.txt", b"ps\n")


def test_the_timeline_shows_each_change_of_size(served, page, gate):
    # If an earlier test's node were not back yet, the job would start with one worker.
    until(lambda: [node.free.gpus for node in served.client.list_nodes()] == [4, 4])
    keys = {"min_workers": 1, "elastic": {"grow_after": "1s"}, "checkpoint": {}}
    job = served.submit(python(SAVING), workers=2, resources={"gpus": 4}, **keys)
    served.until(job, lambda status: status["progress"])
    served.gated(gate, resources={"gpus": 4}, priority=1)
    served.until(job, lambda status: len(status["attempts"]) == 2)
    visit(page, login(served.client, job).link)
    expect(region(page, "Summary")).to_contain_text("GPUs4On 1 worker · elastic, 1 to 2")
    assert "Workers      1 (elastic, from 1 to 2)" in served.run("status", job).stdout

    attempts = region(page, "Attempts")
    expect(attempts.locator("li")).to_contain_text(
        ["Shrank from 2 to 1 worker · 1 rank and 4 GPUs", "2 workers · 2 ranks and 8 GPUs"]
    )
    expect(attempts.locator(".pill.stopping")).to_have_text("Resized")
    expect(attempts.locator(".failed")).to_have_count(0)
    first, second = (bar.bounding_box()["height"] for bar in attempts.locator(".span").all())
    assert first == pytest.approx(2 * second, abs=1)

    ended = served.client.cancel(job, wait=True)
    assert (ended.workers, ended.groups[0].workers) == (1, 1)
