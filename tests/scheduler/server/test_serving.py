"""One running scheduler, watched, reloaded and asked for its usage."""

import contextlib
import json
import signal
import socket
import time
from datetime import datetime

import psutil
import pytest
from harness import LocalCluster, until
from past import DAY, HOUR, past_job, record
from people import refused, with_token
from scraping import Scrape, get, log_of, port_of

from yarn_gpu.spec import JobSpec
from yarn_gpu_scheduler.state.journal import Journal

pytestmark = pytest.mark.slow
MARCH_S = datetime.fromisoformat("2024-03-01T00:00Z").timestamp()


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(folder / "notify"))
        systemd.settimeout(60)
        with LocalCluster(
            folder / "home",
            env={"NOTIFY_SOCKET": str(folder / "notify")},
            monitoring={"listen": "127.0.0.1:0", "log_format": "json"},
            retention={"jobs": "30d", "environments": "30d"},
            queues={"default": {}, "old": {"max_gpus": 1}},
        ) as cluster:
            assert systemd.recv(100) == b"READY=1"
            cluster.kill()
            with contextlib.closing(Journal(cluster.state_dir / "journal.db")) as journal:
                past = [
                    past_job(1, end_s=MARCH_S + HOUR, run_s=3 * HOUR),
                    past_job(2, end_s=MARCH_S + DAY, gpus=8),
                    past_job(3, end_s=MARCH_S + DAY, owner="user2", queue="old"),
                    *(past_job(n, end_s=MARCH_S - DAY, owner=f"u{n}") for n in range(4, 1100)),
                ]
                record(journal, past, folder / "jobs")
            cluster.start()
            yield cluster
            assert log_of(cluster), "every line is JSON"


def scrape(cluster):
    return Scrape(get(port_of(cluster))[1])


def reload(cluster, **changes):
    def answers():
        said = (entry["message"] for entry in log_of(cluster))
        return [message for message in said if message.startswith(("Reloaded", "Keeping"))]

    path, before = cluster.home / "scheduler.yaml", len(answers())
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    cluster.scheduler.send_signal(signal.SIGHUP)
    return until(lambda: answers()[before:])[0]


def test_no_port_is_open_by_default(cluster):
    assert not psutil.Process(cluster.scheduler.pid).net_connections("inet")


def test_callers_that_say_nothing_or_nonsense_do_not_stop_scrapes(watched):
    port = port_of(watched)
    with contextlib.ExitStack() as stack:
        for said in (b"", b"\xff" * 40_000, b"POST /metrics HTTP/1.1\r\n\r\n"):
            stack.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(said)
        assert (get(port)[0], get(port, "/")[0]) == (200, 404)
    assert scrape(watched)("node_state", state="READY") == 2


def test_usage_is_cut_to_the_period_outlives_pruning_and_is_private(watched):
    def hours(person, *period):
        report = json.loads(person.run("usage", "--json", *period).stdout)
        return {(r["user"], r["queue"]): (r["jobs"], r["gpu_hours"]) for r in report["usage"]}

    until(lambda: "Pruned 1099 jobs" in str(log_of(watched)))
    with refused("JOB_NOT_FOUND"):
        watched.status("1")
    march = ("--since", "2024-03-01", "--until", "2024-04-01")
    assert hours(watched, *march) == {("user1", "default"): (2, 10), ("user2", "old"): (1, 2)}
    assert hours(with_token(watched, "user2"), *march) == {("user2", "old"): (1, 2)}
    table = watched.run("usage", "--until", "2024-03-01T01:00+01:00").stdout.splitlines()
    assert (len(table), table[-1].split()) == (1099, ["Total", "2196.00"])
    assert "2026-03-01" in watched.run("usage", "--since", "March", code=2).stderr


def test_queues_follow_a_reload_and_jobs_run_on(watched, gate):
    def spec(**keys):
        return JobSpec(command="true", **keys).to_proto()

    user, began_s = with_token(watched, "user1"), time.time()
    runs = watched.gated(gate, queue="old", resources={"gpus": 1})
    waits = watched.submit("true", queue="old", resources={"gpus": 1})
    watched.until_state(runs, "RUNNING")
    seen = scrape(watched)
    assert (seen("jobs", queue="old", state="PENDING"), seen("allocated_gpus")) == (1, 1)
    assert seen("busy_gpus") is None, "simulated GPUs have no utilisation"

    assert "must be at least 0" in reload(watched, queues={"default": {"max_gpus": -1}})
    assert scrape(watched)("reload_failed") == 1
    assert watched.status(waits)["reason"] == "QUEUE_CAP"

    new = {"users": ["user2"], "time_slice": "1h"}
    reload(watched, queues={"default": {}, "new": new}, policy="fair")
    assert "Only a restart changes policy" in str(log_of(watched))
    assert scrape(watched)("reload_failed") == 0
    with refused("QUEUE_NOT_FOUND"):
        user.client.submit_message(spec(queue="old"))
    with refused("QUEUE_NOT_ALLOWED"):
        user.client.submit_message(spec(queue="new"))
    user.close()
    usage = json.loads(watched.run("usage", "--since", "1h", "--json").stdout)
    assert 0 < usage["gpu_hours"] * HOUR < time.time() - began_s
    gate.touch()
    assert len(watched.succeeds(runs)["attempts"]) == 1
    assert watched.status(waits)["reason"] == "QUEUE_REMOVED"

    watched.client.suspend(waits)
    watched.run("resume", waits, "--set", "queue=new")
    assert "time slices of 1h" in watched.succeeds(waits)["warnings"][0]
    assert scrape(watched)("attempts_ended_total", reason="COMPLETED") == 2
    entry = [entry for entry in log_of(watched) if entry.get("job") == waits][-1]
    assert (entry["level"], entry["state"], entry["reason"]) == ("INFO", "SUCCEEDED", "COMPLETED")


def test_a_port_that_is_taken_or_a_damaged_journal_ends_the_start_plainly(watched, tmp_path):
    def serve(**keys):
        path = tmp_path / "scheduler.yaml"
        path.write_text(json.dumps({"state_dir": "state", "backend": "local", **keys}))
        said = watched.run("serve", "--config", path, code=1).stderr
        assert "Traceback" not in said
        return said

    taken = {"listen": f"127.0.0.1:{port_of(watched)}"}
    assert "Change monitoring.listen" in serve(monitoring=taken)
    (tmp_path / "state/journal.db").write_bytes(b"x" * 8192)
    assert "yarn-gpu restore" in serve()
    assert (tmp_path / "state/journal.db").read_bytes() == b"x" * 8192
