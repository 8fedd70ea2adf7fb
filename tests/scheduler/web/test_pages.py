"""Each page in real Chromium, while real jobs run."""

import json
import re

import pytest
from browsing import login, region, visit, window
from harness import GATED, LocalCluster, until
from nvml_stub import Driver
from people import audited, with_token
from playwright.sync_api import expect

from yarn_gpu.spec import JobSpec, ResourceRequest

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)><b>&amp;"
# It prints what is in the file $SAY.
TRAIN = """
    import os, pathlib, time
    from yarn_gpu import training

    say = pathlib.Path(os.environ["SAY"])
    run = training.attach(total_steps=10**6)
    pathlib.Path(os.environ["YARN_GPU_OUTPUT_DIR"], "<i>.txt").write_text("kept")
    if not run.step:
        print(*(f"line {number}" for number in range(800)), sep="\\n", flush=True)
    step = run.step
    while True:
        if say.exists():
            print(say.read_text(), flush=True)
            say.unlink()
        step += 1
        run.log(**{"<u>loss": 1 / step})
        if run.step_done(step):
            with run.checkpoint() as folder:
                pathlib.Path(folder, "weights").write_text("w")
        time.sleep(0.3)
"""


def press(page, name):
    """By keyboard alone."""
    page.get_by_role("button", name=name, exact=True).press("Enter")


def queue_job(person, gpus, workers=1, **keys):
    spec = JobSpec(
        command="sleep 600", workers=workers, resources=ResourceRequest(gpus=gpus), **keys
    )
    return person.client.submit_message(spec.to_proto()).id


def test_open_keeps_the_link_out_of_the_browsers_arguments(served, page, tmp_path):
    (program := tmp_path / "browser").write_text(f'#!/bin/sh\nprintf %s "$*" > {tmp_path}/given\n')
    program.chmod(0o700)
    user = with_token(served, "user1")
    link = user.run("dashboard", "--open", env={"BROWSER": str(program)}).stdout.strip()
    given = (tmp_path / "given").read_text()
    assert link.partition("#")[2] not in given
    assert (user.home / "dashboard" / "sign-in.html").stat().st_mode & 0o77 == 0
    page.goto(given)
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()


def test_a_link_signs_one_browser_in_until_it_signs_out_or_its_token_ends(served, browser, page):
    user = with_token(served, "user1")
    printed = user.run("dashboard")
    link, url = printed.stdout.strip(), printed.stdout.partition("#")[0]
    assert "Do not pass it on" in printed.stderr

    visit(page, f"{url}jobs/7-bcdfg")
    expect(page.locator("pre")).to_have_text("yarn-gpu dashboard 7-bcdfg")
    visit(page, f"{url}jobs/7;reboot")
    expect(page.locator("pre")).to_have_text("yarn-gpu dashboard")
    visit(page, link)
    expect(page.locator("#user")).to_have_text("user1")
    assert page.url == url
    (cookie,) = page.context.cookies()
    assert (cookie["httpOnly"], cookie["sameSite"]) == (True, "Strict")

    with window(browser) as other:
        visit(other, link)
        expect(other.get_by_role("alert")).to_contain_text("This link has been used")
        # Pasted over the page that is open, which by itself loads nothing.
        other.goto(login(user.client).link)
        press(other, "Sign out")
        expect(other.get_by_role("alert")).to_have_text("You have signed out.")
        other.reload()
        expect(other.locator("h1")).to_have_text("Sign in from your terminal")

    expect(page.locator("h1")).to_have_text("Cluster")
    served.run("token", "revoke", user.token_id)
    expect(page.get_by_role("alert")).to_contain_text("was revoked")
    expect(page.locator(".node")).to_have_count(0)


def test_the_cluster_and_the_queue_follow_jobs_and_hide_those_of_others(served, page):
    user, other = with_token(served, "user1"), with_token(served, "user2")
    visit(page, (first := login(user.client)).link)
    expect(page.locator(".title")).to_contain_text("Simulated GPUs")
    expect(page.locator(".map .gpu.free")).to_have_count(8)

    page.locator(".node").first.focus()
    theirs = queue_job(other, 4, name="hidden-name", time_limit_s=3600)
    own = queue_job(user, 3, name=MARKUP, time_limit_s=3600)
    expect(page.locator(".map .gpu.held")).to_have_count(3)
    expect(page.locator(".map .gpu.hidden")).to_have_count(4)
    expect(page.locator(".chip")).to_have_text(MARKUP)
    # The focus has outlived those updates.
    expect(region(page, "Selected node")).to_contain_text(theirs)
    page.keyboard.press("ArrowRight")
    expect(region(page, "Selected node").get_by_role("link")).to_have_text([own] * 3)
    assert not re.search("hidden-name|user2", page.content())
    page.get_by_label("Filter the nodes").fill("<img")
    expect(page.locator(".node b")).to_have_text(["simulated-2"])

    queue_job(other, 4, name="hidden-name", time_limit_s=3600)
    waiting = queue_job(user, 4, workers=2, name=MARKUP)
    visit(page, f"{first.url}queue")
    row = region(page, "Waiting").locator("tbody tr")
    expect(row.locator("td").first).to_have_text("2")
    for text in (waiting, MARKUP, "It needs 8 GPUs", re.compile("In about [12]h")):
        expect(row).to_contain_text(text)
    expect(region(page, "Running").get_by_role("link")).to_have_text([own])
    visit(page, f"{first.url}jobs/{waiting}")
    expect(region(page, "Summary")).to_contain_text("Number 2 in the queue")
    visit(page, f"{first.url}queue")
    user.client.cancel(waiting)
    expect(region(page, "Waiting")).to_contain_text("No job is waiting")
    expect(region(page, "Recent").locator("tbody tr").first).to_contain_text("Cancelled")
    assert not re.search("hidden-name|user2", page.content())
    expect(page.locator("main img")).to_have_count(0)

    page.keyboard.press("/")
    page.keyboard.type(f"{theirs}\n")
    expect(page.locator("h1")).to_have_text("This job is not yours")
    assert audited(served, action="GetJob", caller="user1", outcome="NOT_OWNER", job_id=theirs)

    swept = served.submit(
        "true ${params.lr}",
        params={"lr": 0},
        sweep={"grid": {"lr": list(range(26))}},
        workers=2,
        resources={"gpus": 4},
    )
    visit(page, login(served.client).link.replace("/#", "/queue#"))
    expect(region(page, "Running")).to_contain_text("hidden-name")
    press(page, "Next page of waiting jobs")
    expect(region(page, "Waiting").locator("tbody td b")).to_have_text(["Sweep turn"] * 2)
    region(page, "Waiting").locator("a.mono").last.press("Enter")
    expect(region(page, "Sweep")).to_contain_text(swept)
    expect(region(page, "Sweep").locator("[aria-current]")).to_contain_text("lr=25")
    expect(page.locator("main")).to_contain_text("Its sweep takes turns with other jobs")
    for url in (f"{first.url}jobs/{swept}", served.run("dashboard", "last").stdout.strip()):
        page.goto(url, wait_until="commit")
        expect(region(page, "Jobs").locator("td.mono")).to_have_text(list(map(str, range(26))))
        assert page.url == f"{first.url}sweeps/{swept}"


def test_a_job_is_watched_suspended_resumed_and_cancelled_by_keyboard(served, page, tmp_path):
    user, say = with_token(served, "user1"), tmp_path / "say"
    job = user.submit(
        "python train.py",
        {"train.py": TRAIN},
        name=MARKUP,
        resources={"gpus": 2},
        checkpoint={},
        env={"SAY": str(say)},
    )
    user.until_printed(job, "line 799")
    visit(page, json.loads(user.run("dashboard", "last", "--json").stdout)["link"])
    state, lines = page.get_by_role("status", name="State"), page.locator(".log .row")
    expect(page.locator("h1")).to_have_text(MARKUP)
    expect(region(page, "GPU use")).to_contain_text("Simulated")
    expect(lines).to_have_text([f"line {number}" for number in range(600, 800)])

    (tmp_path / "next").write_text(f"\x1b[31m{MARKUP}</div><script>alert(2)</script>\x1b[0m")
    (tmp_path / "next").replace(say)
    expect(lines.last).to_have_text(f"{MARKUP}</div><script>alert(2)</script>")
    press(page, "Load earlier lines")
    expect(lines.first).to_have_text("line 100")
    press(page, "Load earlier lines")
    expect(lines).to_have_count(801)
    assert lines.all_inner_texts()[:800] == [f"line {number}" for number in range(800)]
    expect(page.get_by_text("Load earlier lines")).to_be_hidden()
    assert user.run("logs", job, "--tail", "2").stdout.splitlines()[0].endswith("line 799")

    chart = page.locator(".chart")
    expect(chart.locator("figcaption")).to_contain_text("<u>lossstep ")
    press(page, "Suspend")
    expect(state).to_have_text("Suspended")
    expect(region(page, "Checkpoints")).to_contain_text(user.status(job)["checkpoint"]["name"])
    with page.expect_download() as download:
        press(page, "<i>.txt")
    assert download.value.path().read_text() == "kept"

    press(page, "Resume")
    expect(page.locator(".track .span")).to_have_count(2)
    expect(lines.last).to_contain_text("Resuming from checkpoint")
    chart.locator(".plot").press("Home")
    page.keyboard.press("ArrowRight")
    expect(chart.locator(".reading")).to_have_text(re.compile(r"step 2 · #1 · .* 0\.5"))
    until(lambda: page.keyboard.press("End") or "#2" in chart.locator(".reading").inner_text())
    page.keyboard.press("+")
    expect(page.get_by_role("button", name="Show all steps")).to_be_visible()
    page.get_by_label("Attempt", exact=True).select_option("2")
    expect(lines.first).to_contain_text("Resuming from checkpoint")
    expect(page.locator("main img, main script, main u")).to_have_count(0)

    press(page, "Cancel job")
    page.keyboard.press("Escape")
    expect(page.locator("dialog")).to_have_count(0)
    assert not audited(served, action="CancelJob", job_id=job)
    press(page, "Cancel job")
    press(page, "Yes, cancel it")
    expect(state).to_have_text("Cancelled")
    (entry,) = audited(served, action="CancelJob", job_id=job, outcome="OK", caller="user1")
    assert (entry["credential"], entry["peer"]) == (user.token_id, "dashboard:127.0.0.1")

    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    light = background()
    press(page, "Switch between light and dark")
    page.reload()
    assert background() != light


def test_one_machine_shows_how_busy_its_gpus_are_and_keeps_its_port(page, tmp_path, gate):
    driver = Driver(tmp_path / "nvml")
    driver.reset(2)
    for device, busy in ((1, 37), (2, 81)):
        driver.set(device, busy=busy, memory="81920 222 0")
    with LocalCluster(tmp_path / "home", env=driver.env, local=None, simulated_gpus=False) as alone:
        job = alone.submit(GATED, env={"GATE": str(gate)}, resources={"gpus": 2})
        assert not (alone.state_dir / "dashboard.json").exists()
        visit(page, (first := login(alone.client)).link)
        expect(page.locator(".map .gpu")).to_have_text(["37", "81"])
        expect(page.locator(".stats")).to_contain_text("59%")
        region(page, "Jobs on the cluster").get_by_role("link", name=job).click()
        expect(region(page, "GPU use").locator("li").last).to_contain_text("81%222 MiB of 80 GiB")

        alone.scheduler.terminate()
        assert alone.scheduler.wait() == 0
        expect(page.locator("#offline")).to_be_visible()
        alone.start()
        expect(page.locator(".lone pre")).to_have_text(f"yarn-gpu dashboard {job}")
        assert page.url.startswith(first.url)
