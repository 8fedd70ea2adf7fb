"""What people come to the dashboard for, on a laptop and on a phone, in real Chromium."""

import contextlib
import http.client
import io
import json
import re
import signal
import tarfile
import time

import pytest
from browsing import SCREENS, Session, downloaded, login, region, visit, window
from dashboard_scene import BIG, LONG_NAME, ODD_NAME, PAGE, dashboard_scene, submit
from harness import until
from playwright.sync_api import expect

pytestmark = pytest.mark.slow

# The share of a chart's columns, between the ends of its curve, in which the curve is missing.
GAPS = """canvas => {
  const { data, width, height } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  const isBlue = (at) => data[at + 3] > 100 && data[at + 2] - data[at] > 100;
  const columns = Array.from({ length: width }, (_, x) =>
    Array.from({ length: height }, (_, y) => 4 * (y * width + x)).some(isBlue));
  const inner = columns.slice(columns.indexOf(true), columns.lastIndexOf(true));
  return inner.length < width / 2 ? 1 : inner.filter((drawn) => !drawn).length / inner.length;
}"""  # noqa: E501
# Draws each list of values on both scales, and returns the caption's value.
DRAWN = """async (lists) => {
  const { element, draw } = (await import("/static/charts/chart.js")).chart("odd", () => {});
  document.body.append(element);
  const read = [];
  for (const values of lists) {
    const steps = [...values.keys()];
    for (const log of [true, false]) {
      draw([{ colour: 0, steps, values, attempts: steps, times: steps, total_points: 1 }], log);
      await new Promise(requestAnimationFrame);
    }
    read.push(element.querySelector(".reading").lastChild.textContent);
  }
  return read;
}"""


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    with dashboard_scene(tmp_path_factory.mktemp("scene") / "home") as made:
        yield made


@pytest.fixture(params=SCREENS)
def page(browser, request):
    with window(browser, viewport=SCREENS[request.param]) as opened:
        yield opened


@pytest.fixture
def both(browser):
    """For a test whose steps on the scheduler are too slow to take twice."""
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(window(browser, viewport=size)) for size in SCREENS.values()]


def go(page, person, path):
    """Sign in and open a page, which must not be wider than the screen."""
    visit(page, login(person.client).link.replace("/#", f"/{path}#"))
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    wide = "all => all.filter(each => each.scrollWidth > each.clientWidth).length"
    assert page.locator(".scroller").evaluate_all(wide) == 0


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def row(page, title, text):
    return region(page, title).locator("tbody tr", has_text=text)


def ids(page, title):
    return region(page, title).locator("a.mono")


def chart(page, name):
    return page.get_by_role("figure", name=name, exact=True)


@contextlib.contextmanager
def damaged(scene, content):
    """Change the last byte of `content` where the job's folder stores it."""
    stored = (scene.cluster.state_dir / "jobs" / scene.trained).glob("*/**/*")
    (file,) = (each for each in stored if each.is_file() and content in each.read_bytes())
    whole = file.read_bytes()
    file.chmod(0o600)
    file.write_bytes(whole.replace(content, content[:-1] + b"?"))
    try:
        yield
    finally:
        file.write_bytes(whole)


def test_an_operator_sees_who_uses_what_and_which_queue_is_over_its_guarantee(scene, page):
    go(page, scene.cluster, "usage")
    research = row(page, "Queues", "research")
    for text in (
        "4 GPUs",
        "2 over its guarantee",
        re.compile(r"user1\s2"),
        re.compile(r"user2\s2"),
    ):
        expect(research).to_contain_text(text)
    expect(row(page, "Queues", "product")).to_contain_text("2 under its guarantee")
    expect(row(page, "Users", "user2")).to_contain_text("27 jobs")
    research.get_by_role("link", name="user2").click()
    expect(ids(page, "Running")).to_have_text([scene.neighbour])
    expect(row(page, "Running", "embed")).to_contain_text("research")

    go(page, scene.one, "usage")
    expect(row(page, "Queues", "research")).to_contain_text("4 GPUs")
    assert "user2" not in page.content()


def test_outputs_and_checkpoints_are_downloaded_whole_or_by_file(scene, page):
    go(page, scene.one, f"jobs/{scene.trained}")
    outputs, checkpoints = region(page, "Outputs"), region(page, "Checkpoints")
    assert downloaded(button(outputs, "big.bin")) == ("big.bin", BIG)
    assert downloaded(button(outputs, "page.html")) == ("page.html", PAGE.encode())
    name, content = downloaded(outputs.get_by_role("button", name="Download all"))
    assert name == f"{scene.trained}-outputs.tar"
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        found = {each.name.partition("/")[2]: archive.extractfile(each).read() for each in archive}
    samples = {f"samples/{number:02}.txt": str(number).encode() * number for number in range(60)}
    pages = dict.fromkeys(("page.html", ODD_NAME), PAGE.encode())
    assert found == {**samples, **pages, "big.bin": BIG, "latin-\udce9": b"old"}

    button(outputs, "samples/").click()
    assert downloaded(button(outputs, "00.txt")) == ("00.txt", b"")
    for shown in ("16\N{EN DASH}30", "31\N{EN DASH}45", "46\N{EN DASH}60"):
        button(outputs, "Next page of files").click()
        expect(outputs).to_contain_text(f"{shown} of 60")
    assert downloaded(button(outputs, "59.txt")) == ("59.txt", b"59" * 59)

    button(checkpoints, "step-20000").click()
    assert downloaded(button(checkpoints, "load.sh")) == ("load.sh", b"echo load")
    name, content = downloaded(checkpoints.get_by_role("button", name="Download all"))
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        top = name.removesuffix(".tar")
        assert top == f"{scene.trained}-step-20000"
        assert archive.getmember(f"{top}/latest").linkname == "shards/0.bin"
        assert archive.extractfile(f"{top}/latest").read() == b"zero" * 1000
        assert archive.getmember(f"{top}/load.sh").mode == 0o755
        assert archive.getmember(f"{top}/shards/empty").isdir()
        assert archive.getmember(f"{top}/blank").size == 0


def test_a_damaged_file_is_named_and_never_saved(scene, page):
    go(page, scene.one, f"jobs/{scene.trained}")
    outputs, checkpoints = region(page, "Outputs"), region(page, "Checkpoints")
    button(checkpoints, "step-20000").click()
    for content, card, pressed, path in (
        (BIG, outputs, "big.bin", "big.bin"),
        (BIG, outputs, "Download all", "big.bin"),
        (b"echo load", checkpoints, "load.sh", "load.sh"),
    ):
        with damaged(scene, content):
            with page.expect_download() as download:
                card.get_by_role("button", name=pressed).click()
            expect(card.get_by_role("alert")).to_contain_text(f"{path} does not match its checksum")
            assert download.value.failure()
    assert downloaded(button(outputs, "big.bin"))[1] == BIG
    expect(outputs.get_by_role("alert")).to_have_count(0)


def test_a_download_is_for_one_session_once_and_can_never_be_a_page(scene):
    own, again = Session(login(scene.one.client).link), Session(login(scene.one.client).link)
    other = Session(login(scene.two.client).link)

    def offer(session=own, headers=None, **fields):
        body = {"job_id": scene.trained, **fields}
        return session.send("POST", "/downloads", body, **headers or {})

    assert offer(other).status == 403
    for headers in ({"Cookie": None}, {"X_Session_Key": None}):
        assert offer(headers=headers).status == 401
    assert offer(headers={"Origin": "http://127.0.0.1:1"}).status == 403
    for bad in ({"attempt": 0}, {"attempt": 2**40}, {"path": "\ud800"}, {"paths": []}):
        assert offer(**bad).status == 400, bad

    url = json.load(offer(path=ODD_NAME))["url"]
    assert own.send("GET", url, Cookie=None).status == 401
    for session in (other, again):
        assert json.load(session.send("GET", url))["error"]["reason"] == "DOWNLOAD_NOT_FOUND"
    assert json.load(other.send("GET", f"{url}/state"))["error"]["reason"] == "DOWNLOAD_NOT_FOUND"
    answer = own.send("GET", url, X_Session_Key=None)
    assert answer.read() == PAGE.encode()
    assert answer.getheader("Content-Disposition") == (
        "attachment; filename*=UTF-8''a%20%22b%22%3B%0D%0ASet-Cookie%3A%20c%3D%C3%BC.html"
    )
    assert answer.getheader("Content-Type") == "application/octet-stream"
    assert answer.getheader("X-Content-Type-Options") == "nosniff"
    assert own.send("GET", url).status == 400

    for fields, said in (
        ({"path": "../job.json"}, "has no output"),
        ({"checkpoint": "last", "path": "../../job.json"}, "has no file"),
        ({"checkpoint": "step-1"}, "has no checkpoint"),
        ({"attempt": 9}, "has no attempt 9"),
    ):
        url = json.load(offer(**fields))["url"]
        assert said in json.load(own.send("GET", url))["error"]["message"]
        assert said in json.load(own.send("GET", f"{url}/state"))["message"]
    with damaged(scene, BIG), pytest.raises((http.client.IncompleteRead, ConnectionError)):
        own.send("GET", json.load(offer(path="big.bin"))["url"]).read()

    for name in ("FindJobs", "ListQueue"):
        assert other.call(name, filter={"owner": "user1"})["error"]["reason"] == "NOT_OPERATOR"
    for text in ("resnet", scene.trained, "2", scene.sweep):
        assert other.call("FindJobs", filter={"text": text})["jobs"] == []


def test_a_sweep_shows_its_curves_its_best_job_and_why_one_failed(scene, page):
    go(page, scene.one, f"sweeps/{scene.sweep}")
    best = region(page, "Best job")
    # The sweep names no metric. Its two best values differ only in the fifth digit.
    expect(best).to_contain_text(f"Lowest loss0.50001At step 200Best job{scene.best}lr=0.1")
    expect(best).to_be_in_viewport(ratio=1)
    expect(row(page, "Jobs", scene.faster)).to_contain_text("0.50002")
    expect(row(page, "Jobs", scene.failed)).to_contain_text("ValueError: the rate is <b>too high")
    readings = chart(page, "loss").locator(".readings li")
    expect(readings).to_have_text(["lr=0.10.50001", "lr=0.20.50002", "lr=20.5002"])
    page.get_by_label("Order").select_option("MAX")
    expect(best).to_contain_text("Highest loss0.50002")
    page.get_by_label(f"Draw {scene.failed}").uncheck()
    expect(readings).to_have_count(2)

    page.get_by_role("link", name="Compare with others").click()
    page.get_by_label("Add a job").fill("RESN")
    button(page, f"Add {scene.trained}").click()
    expect(readings.last).to_contain_text(f"{scene.trained} resnet")
    expect(chart(page, "loss").locator("canvas")).to_have_count(1)
    button(page, f"Remove {scene.faster}").click()
    expect(readings).to_have_count(2)

    go(page, scene.one, f"compare?jobs={scene.best},{scene.neighbour},{scene.faster}")
    expect(page.get_by_role("alert")).to_contain_text("is not user1's")
    expect(page.locator(".setting")).to_have_text(["params.lr=0.1", "params.lr=0.2"])


def test_a_failed_job_shows_its_error_and_the_next_step_first(scene, page):
    go(page, scene.one, f"jobs/{scene.failed}")
    failure = region(page, "Failure")
    expect(failure.locator(".error")).to_have_text("ValueError: the rate is <b>too high")
    expect(failure.locator(".error")).to_be_in_viewport(ratio=1)
    command = failure.get_by_text(f"yarn-gpu resume {scene.failed} --update-code")
    expect(command).to_be_in_viewport(ratio=1)
    failure.get_by_text("The last lines of rank 0").click()
    expect(failure).to_contain_text("in forward\nValueError: the rate")
    button(page, "Run again").click()
    expect(page.get_by_role("dialog")).to_contain_text("with the same code and settings")


def test_running_a_job_again_asks_first_and_keeps_its_results_in_reach(scene, both):
    for page in both:
        go(page, scene.one, f"jobs/{scene.trained}")
        button(page, "Resume").click()
        expect(page.get_by_role("dialog")).to_contain_text("although it succeeded")
        go(page, scene.one, f"jobs/{scene.counted}")
        button(page, "Run again").click()
        expect(page.get_by_role("dialog")).to_contain_text("again from the start?")
        button(page, "Leave it").click()
    assert scene.one.status(scene.counted)["state"] == "SUCCEEDED"
    assert len(scene.one.status(scene.counted)["attempts"]) == 1

    button(page, "Run again").click()
    button(page, "Yes, run it again").click()
    for page in both:
        expect(chart(page, "score").locator(".reading b")).to_have_text("2")
        expect(page.get_by_role("status", name="State")).to_have_text("Succeeded")
        assert downloaded(button(page, "result.txt"))[1] == b"of attempt 2"
        page.get_by_label("Curves of attempts").select_option("1")
        expect(chart(page, "score").locator(".reading b")).to_have_text("1")
        page.get_by_label("Outputs of attempts").select_option("1")
        assert downloaded(button(page, "result.txt"))[1] == b"of attempt 1"


def test_each_attempt_shows_what_it_ran_with(scene, page):
    go(page, scene.one, f"jobs/{scene.changed}")
    second, first = region(page, "Attempts").locator("li").all()
    expect(first.locator(".setting")).to_have_text(["params.lr=0.1", "ranks_per_worker=2"])
    expect(second.locator(".setting")).to_have_text(["params.lr=0.5", "ranks_per_worker=1"])
    page.get_by_label("Rank", exact=True).select_option("1")
    expect(page.locator(".log .row")).to_have_text(["rank 1 at 0.1"])


def test_jobs_are_found_by_a_part_of_their_name_and_filtered(scene, page):
    go(page, scene.cluster, "")
    page.locator("#find").fill("überLANG")
    page.keyboard.press("Enter")
    expect(ids(page, "Recent")).to_have_text([scene.cancelled])
    name = region(page, "Recent").get_by_text(LONG_NAME)
    assert name.evaluate("cell => cell.scrollWidth <= cell.clientWidth")
    expect(region(page, "Waiting")).to_be_hidden()
    text = page.get_by_label("Part of a name, or an id")
    text.fill("%")
    expect(page.get_by_text("No job matches.")).to_be_visible()

    text.fill("")
    expect(ids(page, "Recent").nth(6)).to_be_attached()
    ended = [scene.one.client.get_job(job) for job in ids(page, "Recent").all_inner_texts()]
    assert ended == sorted(ended, key=lambda job: -job.end_time.ToNanoseconds())
    order = [job.id for job in ended]
    # It was submitted before the other, and resumed after the other's end.
    assert order.index(scene.changed) < order.index(scene.cancelled)
    page.get_by_label("State").select_option("FAILED")
    expect(ids(page, "Recent")).to_have_text([scene.failed])
    page.get_by_label(f"Compare {scene.failed}").check()
    expect(page.get_by_role("link", name="Compare 1")).to_be_visible()
    page.get_by_label("State").select_option("PENDING")
    page.get_by_label("Queue", exact=True).select_option("product")
    expect(ids(page, "Waiting")).to_have_text([scene.waiting])
    page.get_by_label("Queue", exact=True).select_option("")
    page.get_by_label("Owner").fill("user2")
    expect(region(page, "Waiting")).to_contain_text("25 of 27")

    button(page, "Next page of waiting jobs").click()
    expect(ids(page, "Waiting")).to_have_count(2)
    ids(page, "Waiting").last.click()
    expect(page.locator("h1")).to_have_text("seeds")
    page.go_back()
    expect(region(page, "Waiting")).to_contain_text("27 of 27")
    expect(page.get_by_label("Owner")).to_have_value("user2")


def test_the_reason_for_a_wait_and_a_nodes_details_are_in_sight(scene, page):
    go(page, scene.one, "queue")
    reason = row(page, "Waiting", scene.waiting).locator("td.wide")
    expect(reason).to_contain_text("It needs 6 GPUs")
    expect(reason).to_be_in_viewport(ratio=1)
    go(page, scene.one, "")
    page.locator(".node").last.click()
    details = region(page, "Selected node")
    expect(details.get_by_role("heading")).to_have_text("simulated-2")
    expect(details.locator(".facts")).to_be_in_viewport(ratio=1)


def test_curves_and_numbers_are_readable_and_right(scene, page):
    go(page, scene.one, f"jobs/{scene.trained}")
    expect(page.locator(".chart").first).to_have_attribute("aria-label", "loss")
    until(lambda: chart(page, "loss").locator("canvas").evaluate(GAPS) == 0)
    expect(chart(page, "loss")).to_contain_text("NaN or infinite")
    expect(chart(page, "accuracy").locator(".reading b")).to_have_text("0.99999")
    expect(chart(page, "delta").locator(".marks")).to_be_empty()
    button(page, "Log scale").click()
    expect(chart(page, "delta")).to_contain_text("0 or less, which a log scale cannot show")
    page.get_by_label("Filter the metrics").fill("_7")
    expect(page.locator(".chart .reading b")).to_have_text(["1e-35"])

    page.locator(".chart").scroll_into_view_if_needed()
    box = page.locator(".u-over").bounding_box()
    page.mouse.move(box["x"] + box["width"] / 4, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 50, steps=3)
    page.mouse.up()
    expect(page.locator(".plot")).to_have_attribute("aria-label", re.compile("grad_7: 5 points"))

    written = """async (lists) => lists.map((await import("/static/common/format.js")).numbers)"""
    lists = [
        [1.00001],
        [-0.9999996],
        [0.1 + 0.2],
        [1e9 + 1],
        [9.99999e-5, 1e-4],
        [12345.6, 12345.7],
    ]
    assert page.evaluate(written, lists) == [
        ["1.00001"],
        ["-0.9999996"],
        ["0.3"],
        ["1,000,000,001"],
        ["9.99999e-5", "0.0001"],
        ["12,345.6", "12,345.7"],
    ]

    odd = [[], [None], [0], [5e-324, 1.7e308], [-1.7e308, 1.7e308], [1, 1 + 1e-15], [1e20, 1e20]]
    read = ["No points", "not finite", "0", "1.7e+308", "1.7e+308", "1", "1e+20"]
    assert page.evaluate(DRAWN, odd) == read

    go(page, scene.one, f"jobs/{scene.holder}")
    ((line,),) = scene.one.client.logs(scene.holder)
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(line.time.seconds))
    expect(page.locator(".log .row")).to_have_attribute("data-tag", f"{when} #1 r0")


def test_all_tabs_agree_on_who_is_signed_in_and_signing_out_works_offline(scene, page):
    go(page, scene.one, "queue")
    second = page.context.new_page()
    go(second, scene.one, "")
    expect(ids(page, "Running")).to_have_text([scene.holder])
    go(second, scene.two, "")
    expect(page.locator("#user")).to_have_text("user2")
    expect(ids(page, "Running")).to_have_text([scene.neighbour])

    page.context.set_offline(True)
    button(second, "Sign out").click()
    expect(second.get_by_role("alert")).to_contain_text("The scheduler did not answer")
    expect(page.get_by_role("alert")).to_have_text("You have signed out in another tab.")
    assert scene.neighbour not in page.content()
    page.context.set_offline(False)
    for tab in (page, second):
        tab.reload()
        expect(tab.locator("h1")).to_have_text("Sign in from your terminal")


def test_a_frozen_scheduler_does_not_look_live_and_a_notice_ends_with_its_cause(scene, both):
    refusal = {"error": {"reason": "STORAGE", "message": "The store is out."}}
    for page in both:
        go(page, scene.one, f"jobs/{scene.holder}")
        expect(region(page, "Log").locator("header")).to_contain_text("Live")
        # It has no `checkpoint`.
        expect(button(page, "Suspend")).to_have_count(0)
        page.route("**/api/Get*", lambda route: route.fulfill(status=409, json=refusal))
    for page in both:
        expect(page.get_by_role("alert")).to_have_text(["The store is out."] * 2)
        page.unroute("**/api/Get*")
    for page in both:
        expect(page.get_by_role("alert")).to_have_count(0)

    scene.cluster.scheduler.send_signal(signal.SIGSTOP)
    try:
        for page in both:
            expect(page.locator("#offline")).to_contain_text(re.compile(r"is from .*, \d.*s ago"))
            expect(page.locator("#offline")).to_be_in_viewport()
            expect(region(page, "Log").locator("header")).to_contain_text("Not connected")
            expect(button(page, "Cancel job")).to_be_disabled()
    finally:
        scene.cluster.scheduler.send_signal(signal.SIGCONT)
    for page in both:
        expect(page.locator("#offline")).to_be_hidden()
        expect(region(page, "Log").locator("header")).to_contain_text("Live")


def test_the_time_limit_that_a_failed_job_is_advised_is_one_that_its_queue_accepts(scene, both):
    job = submit(scene.one, "late", "sleep 3000", queue="short").id
    scene.one.until_state(job, "FAILED")
    for page in both:
        go(page, scene.one, f"jobs/{job}")
        command = region(page, "Failure").locator("pre.command").first.inner_text()
        assert re.fullmatch(f"yarn-gpu resume {job} --set time_limit=[34]s", command)
    # On a busy machine the stop can take so long that the job has used that limit up too.
    resumed = scene.one.run(*command.split()[1:], code=None)
    assert resumed.returncode == 0 or "has used all of its time limit" in resumed.stderr
    scene.one.client.cancel(job, wait=True)

    advised = """async (cases) => {
      const { longerLimit } = await import("/static/job/failure.js");
      return cases.map(([checkpoint, maxS]) =>
        longerLimit({ checkpoint, time_limit: 7200, attempts: [{ run_time: 7205 }] }, maxS));
    }"""
    cases = [[True, None], [False, None], [True, 3600], [False, 7200]]
    assert page.evaluate(advised, cases) == ["240m", "360m", "180m", "240m"]


def test_the_map_agrees_with_nodes_while_a_job_preempts_another(scene, both):
    cluster = scene.cluster
    slow = 'trap "" TERM; echo up; sleep 3000'
    victim = submit(scene.one, "victim", slow, resources={"gpus": 2}, checkpoint={"grace": "5m"}).id
    cluster.until_printed(victim, "up")
    urgent = submit(
        cluster, "urgent", "true", resources={"gpus": 4}, priority=9, queue="product"
    ).id
    try:
        until(lambda: cluster.status(urgent)["reason"] == "PREEMPTING")
        assert [node.free.gpus for node in cluster.client.list_nodes()] == [0, 0]
        for page in both:
            go(page, cluster, "")
            expect(page.locator(".map .gpu.free")).to_have_count(0)
            expect(page.locator(".map .gpu.kept")).to_have_count(2)
            expect(page.locator(".legend")).to_contain_text("Reserved for a waiting job")
            shared = page.locator(".node", has_text="pretrain").locator(".swatch")
            colours = shared.evaluate_all(
                "all => all.map(e => getComputedStyle(e).backgroundColor)"
            )
            assert len(set(colours)) == 2
        crowded = """async () => {
          const holders = Array.from({ length: 20 }, (_, id) => ({ id, nodes: ["one"] }));
          (await import("/static/cluster/tiles.js")).assignColours(holders, []);
          return new Set(holders.map(({ colour }) => colour)).size;
        }"""
        assert page.evaluate(crowded) == 20
        cluster.client.update(scene.neighbour, overrides=["name=renamed"])
        expect(page.locator(".chip", has_text="renamed")).to_be_visible()
    finally:
        for job in (urgent, victim):
            cluster.client.cancel(job)
        for rank in cluster.ranks(victim):
            rank.kill()
