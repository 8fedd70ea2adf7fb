"""`update`, `cancel` and `delete`, as users of a shared scheduler give them."""

import asyncio
import contextlib
import json
import subprocess
from pathlib import Path

import pytest
from harness import GATED, LocalCluster, until
from people import audited, with_token

from yarn_gpu import AsyncClient, JobSpec, Sweep
from yarn_gpu.errors import YarnGpuError

pytestmark = pytest.mark.slow
# A job with this as its `after` waits for the job named "holder", and so starts no process.
AFTER_HOLDER = {"succeeded": "holder"}


@pytest.fixture(scope="module")
def _site(tmp_path_factory):
    home = tmp_path_factory.mktemp("managing") / "home"
    with LocalCluster(home, listen="127.0.0.1:0") as cluster:
        yield cluster


@pytest.fixture
def site(_site):
    yield _site
    _site.cancel_all()


def answer(person, text, *args):
    command = [person.program, *args]
    return subprocess.run(command, env=person.env, input=text, capture_output=True, text=True)


def test_a_running_job_takes_a_new_limit_at_its_master_with_no_restart(site, gate):
    job = site.gated(gate, time_limit="1h")
    site.until_printed(job, "up")
    done = site.run("update", job, "--set", "time_limit=2d", "--set", "name=longer")
    assert done.stdout.endswith(
        "name longer, queue default, priority 0, retries 0 and time_limit 2d.\n"
    )
    assert audited(site, action="UpdateJob", job_id=job, time_limit="172800.000s", name="longer")
    site.until_master_has_limit(job, "2d")
    site.kill()
    site.start()

    def shorten():
        ran_s = site.status("longer")["attempts"][0]["run_time"]
        # On a busy machine, the job may have run that long by the time of the call.
        with contextlib.suppress(YarnGpuError):
            return site.client.update(job, overrides={"time_limit": f"{int(ran_s) + 2}s"})

    until(shorten, 60)
    ended = site.until_state(job, "FAILED")
    assert (ended["reason"], len(ended["attempts"])) == ("TIME_LIMIT", 1)


def test_many_jobs_are_changed_cancelled_and_deleted(site, gate, tmp_path):
    def submit(person, **keys):
        spec = JobSpec(**{"command": "echo ${params.n}", "params": {"n": 0}, **keys})
        return person.client.submit(spec, overrides={"workdir": tmp_path})

    owner, other = with_token(site, "owner"), with_token(site, "other")
    (tmp_path / "data").write_text("shipped")
    gated = {"command": GATED, "env": {"GATE": str(gate)}}
    holder = submit(owner, name="holder", **gated)
    first = submit(owner, name="tuning", after=AFTER_HOLDER, sweep=Sweep(grid={"n": [1, 2]}))
    single, theirs = submit(owner, name="x", after=AFTER_HOLDER), submit(other, name="x", **gated)
    changed = json.loads(owner.run("update", "tuning", "--set", "retries=2", "--json").stdout)
    assert [job["spec"]["retries"] for job in changed["jobs"]] == [2, 2]

    assert "There is no job" in owner.run("cancel", "tuning", "typo", code=1).stderr
    asked = answer(site, "", "cancel", "--name", "x")
    assert (asked.returncode, "Cancel 2 jobs, including 2 of other" in asked.stderr) == (1, True)
    assert len(list(site.client.list_jobs(["CANCELLED"], name="x"))) == 0
    assert owner.run("cancel", "--name", "x").stdout.startswith(f"Job {single.id}: CANCELLED")
    cancelled = json.loads(owner.run("cancel", "holder", "tuning", "--json").stdout)["jobs"]
    assert [owner.client.wait(job["id"]).reason for job in cancelled] == ["CANCELLED"] * 3
    assert site.status(theirs.id)["state"] != "CANCELLED"

    sizes = {job.id: job.stored_bytes for job in owner.client.list_jobs(with_storage=True)}
    usage = json.loads(owner.run("usage", "--storage", "--json").stdout)["usage"]
    assert [(row["user"], row["jobs"]) for row in usage] == [("owner", 4)]
    assert min(sizes.values()) > 0
    assert "is not other's" in other.run("delete", holder.id, "--yes", code=1).stderr
    declined = answer(owner, "n\n", "delete", "tuning", "holder")
    assert (declined.returncode, declined.stderr.endswith("Nothing was deleted.\n")) == (1, True)
    assert holder.folder in declined.stderr
    gone = json.loads(answer(owner, "y\n", "delete", "tuning", "holder", "--json").stdout)[
        "deleted"
    ]
    freed = sum(each["stored_bytes"] for each in gone if each["job_id"] != holder.id)
    held = sum(size for job, size in sizes.items() if job not in (holder.id, single.id))
    assert (len(gone), freed) == (3, pytest.approx(held, abs=1))
    assert [job.id for job in owner.client.list_jobs()] == [single.id]
    root = Path(holder.folder).parent
    assert not any((root / name).exists() for name in (holder.id, first.id, first.sweep_id))

    async def delete():
        async with AsyncClient(owner.endpoint) as client:
            return await client.delete(single)

    assert asyncio.run(delete()).stored_bytes == sizes[single.id]
    assert audited(site, action="DeleteJob", job_id=single.id, caller="owner", outcome="OK")
    owner.close()
    other.close()


def test_a_request_id_that_is_used_for_something_else_gets_a_warning(site, tmp_path):
    def submit(**overrides):
        spec = JobSpec(command="sleep 60", workdir=str(tmp_path))
        job = site.client.submit(spec, request_id="once", overrides=overrides)
        return job.id, " ".join(each for each in job.warnings if "request id" in each)

    def resume(**overrides):
        return " ".join(site.client.resume(job, request_id="again", overrides=overrides).warnings)

    (tmp_path / "train.py").write_text("one")
    job, _ = submit()
    site.client.update(job, overrides={"retries": 1})
    assert submit() == (job, "")
    assert f"for job {job} with another spec" in submit(retries=1)[1]
    (tmp_path / "train.py").write_text("two")
    assert "with other files" in submit()[1]
    site.client.cancel(job, wait=True)
    assert "request id" not in resume(retries=2) + resume(retries=2)
    assert "with another spec" in resume(retries=3)
