"""Hadoop's own daemons die under running jobs."""

import contextlib
import getpass

import pytest
from harness import processes_with, until
from trainers import counter, steps, until_stepping

from yarn_gpu_scheduler.state.journal import Journal

pytestmark = pytest.mark.hadoop

EVERY_10_STEPS = {"every": "10 steps"}


def until_saved_again(yarn, job):
    step = (yarn.status(job)["checkpoint"] or {}).get("step", 0)
    # One save may have been on its way already.
    return yarn.until(job, lambda s: s["checkpoint"] and s["checkpoint"]["step"] > step + 10)


def test_a_job_notices_no_restart_of_the_scheduler_the_resource_manager_or_hdfs(yarn):
    def outages_logged():
        return yarn.daemons.log("scheduler").read_text().count("Nothing can start")

    job = counter(yarn, {"step_s": 0.1}, EVERY_10_STEPS, workers=2, resources={"gpus": 3})
    until_saved_again(yarn, job)
    # Earlier tests have written to the same log.
    before = outages_logged()
    yarn.kill("resourcemanager")
    until(lambda: outages_logged() > before)
    waits = yarn.submit("true")
    assert yarn.status(waits)["reason"] == "CLUSTER_UNREACHABLE"
    yarn.kill("scheduler")
    yarn.heal()
    yarn.succeeds(waits)

    yarn.kill("namenode")
    yarn.until(job, lambda status: status["reason"] == "AWAITING_STORAGE")
    waits = yarn.submit("true")
    yarn.until(waits, lambda status: "cannot be written" in status["message"])
    yarn.heal()
    yarn.succeeds(waits)
    [attempt] = until_saved_again(yarn, job)["attempts"]
    assert not attempt["warnings"]
    taken = steps(yarn, job, rank=1)
    assert taken == list(range(1, len(taken) + 1))


@pytest.mark.extended
def test_a_job_whose_node_loses_power_goes_on_elsewhere_and_spends_no_retry(yarn):
    job = counter(yarn, {"step_s": 0.1}, EVERY_10_STEPS, resources={"gpus": 4})
    node = until_saved_again(yarn, job)["attempts"][0]["workers"][0]["node"]
    yarn.kill(node, containers=True)
    yarn.until(job, lambda status: len(status["attempts"]) == 2, 300)
    until_stepping(yarn, job, attempt=2)
    lost, running = yarn.status(job)["attempts"]
    # YARN may have put the master on the same node.
    assert lost["end_reason"] in ("NODE_LOST", "MASTER_LOST")
    assert running["workers"][0]["node"] != node
    assert steps(yarn, job, attempt=2)[0] > 10
    assert "DOWN" in yarn.run("nodes").stdout


def test_a_job_whose_master_is_killed_does_not_wait_for_its_workers_leases(yarn):
    job = counter(yarn, {"step_s": 0.1}, EVERY_10_STEPS, workers=2, resources={"gpus": 3})
    until_saved_again(yarn, job)
    application_id = yarn.status(job)["allocations"][0]["application_id"]

    def first_allocation():
        with contextlib.closing(Journal(yarn.state_dir / "journal.db")) as journal:
            return journal.job(job).allocations[0]

    # On a slow machine, YARN could kill a worker before it has returned its lease.
    for name in yarn.named("nodemanager"):
        yarn.freeze(name)
    for process in processes_with("SKEIN_APPLICATION_ID", application_id):
        if "yarn_gpu.master" in process.cmdline():
            process.kill()
    until(lambda: first_allocation().gone_workers == (0, 1))
    yarn.heal()
    yarn.until(job, lambda status: len(status["attempts"]) == 2)
    assert first_allocation().outcome.reason == "MASTER_LOST"


def test_skeins_uploads_are_removed_when_an_application_ended_in_safe_mode(yarn, gate):
    staging = yarn.store(f"/user/{getpass.getuser()}/.skein")
    staging.create("application_1_0001/.skein.proto", b"somebody else's")
    job = yarn.gated(gate)
    yarn.until_printed(job, "up")
    [application] = (each["application_id"] for each in yarn.status(job)["allocations"])
    yarn.enter_safe_mode()
    yarn.hadoop("yarn", "application", "-kill", application)
    yarn.run("cancel", job)
    assert application in staging.names("")
    yarn.leave_safe_mode()
    until(lambda: application not in staging.names(""))
    assert "application_1_0001" in staging.names("")
