"""Real jobs' notices, through a real scheduler."""

import contextlib
import os
from pathlib import Path

import pytest
from harness import GATED, LocalCluster, until
from people import with_token
from receivers import mail_server, web_server

from yarn_gpu import JobSpec, Notify, Sweep
from yarn_gpu_scheduler.config.loading import load_config
from yarn_gpu_scheduler.operations.backup import back_up
from yarn_gpu_scheduler.operations.restore import restore
from yarn_gpu_scheduler.operations.stored_state import confirm
from yarn_gpu_scheduler.state.database.sqlite import read_only

pytestmark = pytest.mark.slow
COMMAND = "echo ${params.seed}"


@pytest.fixture(scope="module")
def box():
    with mail_server() as box:
        yield box


@pytest.fixture(scope="module")
def web():
    with web_server() as web:
        yield web


@pytest.fixture(scope="module")
def site(tmp_path_factory, box, web):
    mail = {"server": f"127.0.0.1:{box.port}", "sender": "gpu@a.test"}
    folder = tmp_path_factory.mktemp("site")
    config = {
        "notify": {"mail": mail, "webhooks": [f"{web.url}/ok"]},
        "job_root": str(folder / "jobs"),
        "dashboard": {"listen": "127.0.0.1:0"},
    }
    with LocalCluster(folder / "home", **config) as cluster:
        cluster.jobs = folder / "jobs"
        yield cluster


@pytest.fixture(scope="module")
def blocker(site):
    """A job that never ends. One that comes after it stays in the queue, and starts no process."""
    job = site.submit("sleep 9999")
    site.client.suspend(job)
    return job


@pytest.fixture
def queued(site, blocker, tmp_path):
    def submit(sweep=None, **notify):
        keys = {"workdir": str(tmp_path), "after": {"ended": blocker}, "sweep": sweep}
        keys["params"] = {"seed": "0"}
        return site.client.submit(JobSpec(command=COMMAND, notify=Notify(**notify), **keys))

    return submit


def settled(site, about):
    """Wait until the scheduler has dealt with every notice that it has made about a job."""

    def waiting():
        with read_only(site.state_dir / "journal.db") as db:
            return db.execute("SELECT 1 FROM notices WHERE about = ?", (about,)).fetchall()

    until(lambda: not waiting())


def states(posts):
    return [post["state"] for post in posts]


def test_a_failure_is_told_once_after_the_retries_and_the_url_stays_secret(site, box, web):
    owner, path = with_token(site, "owner"), "/ok/s3cret?key=s3cret"
    file = owner.job_file("exit 3", name="résnet", retries=1)
    notify = f"notify={{on: [FAILED], email: me@a.test, webhook: '{web.url}{path}'}}"
    job = owner.run("submit", file, "--set", notify).stdout.strip()
    owner.client.wait(job)
    settled(site, job)
    [mail], [post] = box.to("me@a.test"), web.to(path)
    assert mail["Subject"] == f"[yarn-gpu] Job {job} (résnet): FAILED"
    assert owner.status(job)["message"] == post["message"]
    assert post["message"] in mail.get_content()
    assert (post["job_id"], post["owner"], post["reason"]) == (job, "owner", "RANK_FAILED")
    assert post["url"].endswith(f"/jobs/{job}")

    # An operator's resume sends the hidden form back.
    site.run("resume", job, "--set", "command=true", "--set", "notify.on=SUCCEEDED")
    until(lambda: states(web.to(path)) == ["FAILED", "SUCCEEDED"])
    assert site.status(job)["spec"]["notify"]["webhook"] == f"{web.url}/***"
    # `rglob` would raise if it met a container's folder just as that is removed.
    folders = (*os.walk(site.home), *os.walk(site.jobs))
    for file in (Path(folder, name) for folder, _, names in folders for name in names):
        with contextlib.suppress(OSError):
            assert file.name.startswith("journal.db") or b"s3cret" not in file.read_bytes(), file


def test_a_receiver_that_is_not_allowed_is_refused_at_submit(site, web):
    file = site.job_file("true", notify={"webhook": f"{web.url}/other"})
    assert f"only certain URLs at {web.url}." in site.run("submit", file, code=1).stderr


def test_each_halt_is_told_once(site, web, queued):
    job = queued(webhook=f"{web.url}/ok/each").id
    for act in ("suspend", "suspend", "resume", "suspend", "cancel", "cancel"):
        getattr(site.client, act)(job)
    settled(site, job)
    assert states(web.to("/ok/each")) == ["SUSPENDED", "SUSPENDED", "CANCELLED"]


def test_a_resume_can_change_the_url_and_an_update_keeps_it(site, web, queued):
    job = site.client.suspend(queued(webhook=f"{web.url}/ok/before", on="CANCELLED")).id
    change = {"overrides": [f"notify.webhook={web.url}/ok/after"], "request_id": "once"}
    for _ in range(2):
        assert not site.client.resume(job, **change).warnings
    site.run("update", job, "--set", "name=renamed")
    site.client.cancel(job)
    settled(site, job)
    assert [post["name"] for post in web.to("/ok/after")] == ["renamed"]
    assert not web.to("/ok/before")


def test_a_sweep_that_is_cancelled_as_it_is_submitted_sends_one_notice(site, box, web, queued):
    cancelled = site.client.cancel(queued(email="unused@a.test", on="FAILED")).id
    keys = {"sweep": {"grid": {"seed": [1, 2, 3]}}, "after": {"succeeded": cancelled}}
    sweep = site.submit(COMMAND, notify={"webhook": f"{web.url}/ok/unmet"}, **keys)
    settled(site, sweep)
    assert [post["message"] for post in web.to("/ok/unmet")] == ["3 jobs: 3 cancelled."]
    assert not box.to("unused@a.test")


def test_a_receiver_that_hangs_delays_no_other_and_is_tried_again_after_a_crash(site, web, queued):
    web.statuses["/ok/slow"] = "hang"
    slow = [queued(webhook=f"{web.url}/ok/slow").id for _ in range(40)]
    quick = queued(webhook=f"{web.url}/ok/quick").id
    for job in (*slow, quick):
        site.client.cancel(job)
    until(lambda: web.to("/ok/quick") and web.to("/ok/slow"))
    # The quick one came before the slow ones had each timed out.
    assert len(web.to("/ok/slow")) < 30
    site.kill()
    del web.statuses["/ok/slow"]
    site.start()
    for job in slow:
        settled(site, job)
    posts = web.to("/ok/slow")
    assert {post["job_id"] for post in posts} == set(slow)
    assert len({post["id"] for post in posts}) == len(slow) < len(posts)


def test_failures_show_in_status_until_the_notice_arrives(site, web, queued):
    web.statuses |= {"/ok/down": 503, "/ok/moved": 307}
    down = queued(webhook=f"{web.url}/ok/down").id
    moved = queued(webhook=f"{web.url}/ok/moved", email="nobody@a.test").id
    for job in (down, moved):
        site.client.cancel(job)
    assert until(lambda: site.status(down)["warnings"]) == [
        f"The CANCELLED notice to {web.url}/*** has not arrived yet: it answered 503. "
        "It will be sent again."
    ]
    del web.statuses["/ok/down"]
    until(lambda: not site.status(down)["warnings"] and len(site.status(moved)["warnings"]) == 2)
    said = site.run("status", moved).stdout
    assert "given up at try 1: it answered 307, and redirects are not followed." in said
    assert "nobody@a.test was given up at try 1: the mail server answered 550 No such" in said
    assert not web.to("/elsewhere")
    assert "/ok/" not in (site.home / "scheduler.log").read_text()


def test_a_sweep_tells_of_its_first_failure_and_of_its_end(site, web):
    keys = {
        "sweep": {"grid": {"code": [3, 4, 0]}, "max_running": 1},
        "notify": {"webhook": f"{web.url}/ok/sweep"},
    }
    sweep = site.client.wait_for_sweep(site.submit("exit ${params.code}", **keys))
    settled(site, sweep.id)
    first, last = web.to("/ok/sweep")
    assert (first["event"], first["job_id"]) == ("first_failure", sweep.jobs[0].id)
    assert (last["event"], last["sweep_id"], last["state"]) == ("sweep", sweep.id, "FAILED")
    assert last["message"] == "3 jobs: 1 succeeded, 2 failed."


def test_a_sweep_that_is_stopped_job_by_job_still_sends_one_notice(site, web, queued):
    seeds = Sweep(grid={"seed": tuple(map(str, range(20)))})
    sweep = site.client.get_sweep(queued(seeds, webhook=f"{web.url}/ok/many"))
    for act in (site.client.suspend, site.client.cancel):
        for job in sweep.jobs:
            act(job.id)
    settled(site, sweep.id)
    said = [post["message"] for post in web.to("/ok/many")]
    assert said == ["20 jobs: 20 suspended.", "20 jobs: 20 cancelled."]


def test_a_restore_sends_what_was_missed_and_nothing_again(site, web, queued, tmp_path):
    """At the backup, the notice of `stuck` waits. It and that of `told` then arrive, and `missed`
    ends while the scheduler is down. The journal and the audit log are lost."""

    def running(name):
        notify = {"webhook": f"{web.url}/ok/{name}"}
        job = site.submit(GATED, env={"GATE": str(tmp_path / name)}, notify=notify)
        site.until_printed(job, "up")
        return job

    web.statuses["/ok/stuck"] = 503
    stuck = site.client.cancel(queued(webhook=f"{web.url}/ok/stuck")).id
    told, missed = running("told"), running("missed")
    config = load_config(site.home / "scheduler.yaml")
    back_up(config, tmp_path / "backup")
    del web.statuses["/ok/stuck"]
    (tmp_path / "told").touch()
    until(lambda: all(list(site.jobs.glob(f"{job}/notices/job-*[0-9]")) for job in (stuck, told)))
    tries = len(web.to("/ok/stuck"))
    site.kill()
    (tmp_path / "missed").touch()
    for name in ("journal.db", "journal.db-wal", "journal.db-shm", "audit.log"):
        (site.state_dir / name).unlink(missing_ok=True)
    restore(config, tmp_path / "backup")
    site.start()
    confirm(config)
    for job in (stuck, told, missed):
        site.client.wait(job)
        settled(site, job)
    assert len(web.to("/ok/stuck")) == tries
    assert states(web.to("/ok/told")) == states(web.to("/ok/missed")) == ["SUCCEEDED"]

    site.client.resume(told, from_start=True)
    until(lambda: len(web.to("/ok/told")) == 2)
