"""What an update may change, on a real journal and core, with nothing launched."""

import asyncio
import time
from datetime import UTC, datetime

import pytest
from msgspec.structs import force_setattr
from people import refused
from scheduler.submit.test_sweeps import ADMIN, OWNER, Site

from yarn_gpu.client.staging import update_request
from yarn_gpu.spec import CheckpointPolicy, ResourceRequest
from yarn_gpu.v1.job_pb2 import Job
from yarn_gpu_scheduler.access.audit import Audit, subject_of_request
from yarn_gpu_scheduler.config.file import Queue
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.jobs import EndReason, Gpu, State
from yarn_gpu_scheduler.reconcile.audit_replay import AuditReplay
from yarn_gpu_scheduler.state.audit_excerpts import AuditEntry, read_log

HOUR_S = 3600
WHOLE_NODE = ResourceRequest(gpus=4)


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path)
    queues = {
        "default": Queue(),
        "short": Queue(default_time_limit_s=HOUR_S, max_time_limit_s=4 * HOUR_S, max_priority=2),
        "closed": Queue(users=("other",)),
    }
    force_setattr(site.config, "queues", queues)
    yield site
    site.journal.close()


def request_for(site, job, keys):
    return update_request(Job(id=job.id, spec=site.engine.task(job.id).spec), keys)


def update(site, job, caller=OWNER, **keys):
    return asyncio.run(site.submissions.updates.update(request_for(site, job, keys), caller))


def run(site, job, for_s=0):
    """Start the job's ranks, as if `for_s` ago."""
    name = ev.AllocationId(job.id, job.allocations[-1].number)
    site.engine.handle(ev.GangReady(name, (tuple(Gpu(f"GPU-{n}") for n in range(4)),)))
    job.attempt.start_s -= for_s
    return job


def test_every_key_is_kept_across_a_restart_and_a_resume(site):
    site.submit(resources=WHOLE_NODE)
    job = site.submit(resources=WHOLE_NODE)
    arrival = job.arrival
    update(site, job, time_limit="2h", priority=2, retries=5, name="renamed", queue="short")
    site.restart()
    assert site.engine.job(job.id).arrival == arrival
    site.engine.handle(ev.CancelRequested(job.id))
    request = site.resume(job).request
    assert (request.time_limit_s, request.priority, request.retries) == (2 * HOUR_S, 2, 5)
    assert site.references.job("renamed", OWNER).id == job.id
    assert [each.id for each in site.journal.newest((), limit=9, queue="short")] == [job.id]


@pytest.mark.parametrize(
    ("keys", "reason", "said"),
    [
        ({"priority": 1}, "PRIORITY_NOT_ALLOWED", "only operators"),
        ({"priority": 3, "queue": "short"}, "PRIORITY_NOT_ALLOWED", "at most 2"),
        ({"queue": "closed"}, "QUEUE_NOT_ALLOWED", "not open to owner"),
        ({"queue": "nowhere"}, "QUEUE_NOT_FOUND", "Use one of"),
        ({"queue": "short", "time_limit": "5h"}, "TIME_LIMIT_NOT_ALLOWED", "at most 4h"),
        ({"workers": 2}, "BAD_INPUT", "To change workers, suspend it, and then run `yarn-gpu res"),
        ({"retries": -1}, "BAD_INPUT", "from 0 to 1000"),
        ({"time_limt": "1h"}, "BAD_INPUT", "time_limit"),
    ],
)
def test_a_refused_update_changes_nothing(site, keys, reason, said):
    site.submit(resources=WHOLE_NODE)
    job = site.submit(resources=WHOLE_NODE)
    before = job.copy(), site.engine.task(job.id)
    with refused(reason, said):
        update(site, job, name="renamed", **keys)
    assert (site.engine.job(job.id), site.engine.task(job.id)) == before


def test_a_new_time_limit_drops_the_warnings_about_the_old_one(site):
    object.__setattr__(site.engine.settings, "token_lifetime_s", HOUR_S / 2)
    job = site.submit(queue="short")
    assert len(job.status.warnings) == 2
    assert update(site, job, time_limit="10m").status.warnings == ()


def test_what_an_operator_gave_stays_while_the_owner_changes_the_rest(site):
    job = site.submit()
    update(site, job, ADMIN, priority=9)
    assert update(site, job, retries=1).request.priority == 9
    assert update(site, job, priority=5).request.priority == 5
    with refused("PRIORITY_NOT_ALLOWED"):
        update(site, job, priority=6)


def test_updates_cannot_go_past_the_queues_maximum_but_a_resume_starts_it_anew(site):
    job = run(site, site.submit(queue="short", checkpoint=CheckpointPolicy()), for_s=1800)
    assert "lets it run for 1h" in job.status.warnings[0]
    assert update(site, job, time_limit="4h").status.warnings == ()
    site.end(job, EndReason.NODE_LOST)
    with refused("TIME_LIMIT_NOT_ALLOWED", "at most 4h"):
        update(site, job, time_limit="4h10m")
    assert update(site, job, time_limit=None).request.time_limit_s == HOUR_S
    site.engine.handle(ev.CancelRequested(job.id))
    assert update(site, site.resume(job), time_limit="4h10m").request.time_limit_s == 15_000


def test_a_running_job_keeps_its_queue_and_is_not_ended_by_a_slip(site):
    job = run(site, site.submit(time_limit_s=2 * HOUR_S), for_s=HOUR_S)
    with refused("WRONG_STATE", "cancel it, which loses its work, and then run"):
        update(site, job, queue="short")
    with refused("TIME_LIMIT", "has run for 1h"):
        update(site, job, time_limit="30m")
    site.end(job)
    with refused("WRONG_STATE", f"`yarn-gpu resume {job.id} --from-start`"):
        update(site, job, name="late")


def test_only_an_operator_extends_a_job_into_a_drain_or_another_jobs_reservation(site):
    half = {"resources": ResourceRequest(gpus=2), "time_limit_s": 3 * HOUR_S}
    first, big = run(site, site.submit(**half)), site.submit(resources=WHOLE_NODE, time_limit_s=60)
    big.submit_s -= 2 * HOUR_S
    first.submit_s -= 3 * HOUR_S
    first.allocation.start_s -= 3 * HOUR_S
    site.engine.change_queues({})
    borrower = run(site, site.submit(**half | {"time_limit_s": 600}))
    update(site, borrower, time_limit="2h")
    with refused("TIME_LIMIT_NOT_ALLOWED", f"It passed job {big.id}"):
        update(site, borrower, time_limit="5h")
    site.engine.handle(ev.DrainPlanned("simulated-1", "Fans.", time.time() + 4 * HOUR_S))
    with refused("TIME_LIMIT_NOT_ALLOWED", "simulated-1 will be drained"):
        update(site, first, time_limit=None)
    for job in (borrower, first):
        assert update(site, job, ADMIN, time_limit="5h").request.time_limit_s == 5 * HOUR_S


def test_a_late_audit_log_undoes_nothing_that_was_done_since(site):
    def entry(second, action, job, **values):
        return AuditEntry(datetime.fromtimestamp(second, UTC), action, "OK", "", job.id, **values)

    resumed, cancelled = site.submit(), site.submit()
    lost = [
        entry(1, "SuspendJob", resumed),
        entry(2, "UpdateJob", resumed, time_limit="1m", name="lost"),
        entry(5, "CancelJob", cancelled),
    ]
    known = [
        entry(3, "ResumeJob", resumed),
        entry(3, "UpdateJob", resumed, time_limit="1d"),
        entry(4, "ResumeJob", cancelled),
    ]
    update(site, resumed, ADMIN, time_limit="1d")
    AuditReplay(site.engine, None, site.config).repeat_stops(lost, known)
    assert (resumed.state, resumed.request.time_limit_s) == (State.STARTING, 86400)
    assert (site.engine.task(resumed.id).spec.name, cancelled.state) == ("lost", State.CANCELLED)


def test_a_restore_repeats_updates_and_does_not_rerun_a_deleted_job(site, tmp_path):
    running = run(site, site.submit(resources=WHOLE_NODE, time_limit_s=60))
    waiting, deleted, previewed = (site.submit(resources=WHOLE_NODE) for _ in range(3))
    audit = Audit(tmp_path / "audit.log")
    for job, keys in (
        (running, {"time_limit": "1h"}),
        (running, {"time_limit": "1d", "name": "a: b"}),
        (waiting, {"queue": "short", "priority": 0, "time_limit": None}),
    ):
        audit.record("UpdateJob", OWNER, "", "OK", subject_of_request(request_for(site, job, keys)))
    audit.record("DeleteJob", OWNER, "", "OK", {"job_id": deleted.id})
    audit.record("DeleteJob", OWNER, "", "OK", {"job_id": previewed.id, "dry_run": "true"})
    replay = AuditReplay(site.engine, None, site.config)
    replay.repeat_stops(read_log(tmp_path / "audit.log", 0))
    assert (running.request.time_limit_s, site.engine.task(running.id).spec.name) == (86400, "a: b")
    replay.repeat_drains()
    assert (waiting.request.queue, waiting.request.time_limit_s) == ("short", HOUR_S)
    assert (deleted.state, previewed.state) == (State.CANCELLED, State.PENDING)
