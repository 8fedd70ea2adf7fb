"""The metrics of a real core, and the alerts and the dashboard that read them."""

import json
import re
import time

import pytest
import yaml
from harness import ROOT
from past import engine_on
from scraping import Scrape, promtool

from yarn_gpu.v1.api_pb2 import NodeState
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu.v1.job_pb2 import GpuUse
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.gangs import Group
from yarn_gpu_scheduler.core.model.jobs import EndReason, Gpu, Job, JobRequest, Outcome, State
from yarn_gpu_scheduler.core.model.resources import Resources
from yarn_gpu_scheduler.core.model.settings import QueueLimits
from yarn_gpu_scheduler.core.model.training import Checkpoint, Progress, Training
from yarn_gpu_scheduler.core.model.transitions import finish
from yarn_gpu_scheduler.operations.health import Health
from yarn_gpu_scheduler.operations.metrics import Metrics
from yarn_gpu_scheduler.state.failover_status import FailoverStatus

MONITORING = ROOT / "deploy" / "monitoring"
RULES = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())
QUERIES = [
    target["expr"].replace("$instance", "host").replace("$queue", ".*")
    for panel in DASHBOARD["panels"]
    for target in panel["targets"]
]


class Rig:
    def __init__(self, journal, monkeypatch):
        self.now_s = 1e9
        monkeypatch.setattr(time, "time", lambda: self.now_s)
        monkeypatch.setattr(time, "monotonic", lambda: self.now_s)
        self.engine = engine_on(journal)
        self.engine.change_queues({"default": QueueLimits(guaranteed_gpus=2)})
        self.metrics = Metrics(
            self.engine,
            unknown_applications=int,
            reload_failed=bool,
            limited_calls=lambda: 0,
            pruning_failed=bool,
        )

    def scrape(self):
        return Scrape(
            (
                Health(lambda: FailoverStatus(is_active=True)).render() + self.metrics.render()
            ).decode()
        )

    def submit(self, gpus):
        number = self.engine.last_number() + 1
        size = Resources(gpus, 1, 1024)
        job = Job(
            f"{number}-bcdfg",
            number,
            "user1",
            self.now_s,
            JobRequest((Group(1, size),), can_save=True),
        )
        self.engine.handle(ev.JobSubmitted(job), Task(job_id=job.id))
        return job

    def tell(self, job, event, *facts, after_s=0):
        self.now_s += after_s
        self.engine.handle(event(ev.AllocationId(job.id, job.allocation.number), *facts))

    def start(self, job, after_s=0):
        self.tell(job, ev.GangReady, (tuple(Gpu(f"GPU-{n}") for n in range(4)),), after_s=after_s)
        return job

    def train(self, job, step, saved, after_s):
        checkpoint = Checkpoint(f"step-{saved}", step=saved, attempt=job.attempt.number)
        training = Training(Progress(step), checkpoint)
        self.tell(job, ev.TrainingReported, training, job.attempt.number, after_s=after_s)

    def end(self, job, reason, after_s=0):
        outcome = Outcome(EndReason(reason), "", exits_confirmed=True)
        self.tell(job, ev.AllocationEnded, outcome, after_s=after_s)


@pytest.fixture
def rig(journal, monkeypatch):
    return Rig(journal, monkeypatch)


def test_a_gpu_with_no_reading_is_not_called_idle(rig):
    job = rig.start(rig.submit(3))
    rig.engine.gpu_use[job.id] = [GpuUse(uuid=f"GPU-{n}") for n in range(3)]
    seen = rig.scrape()
    assert (seen("allocated_gpus"), seen("measured_gpus"), seen("busy_gpus")) == (3, 0, None)
    rig.engine.gpu_use[job.id][0].busy_percent = 80
    rig.engine.gpu_use[job.id][1].busy_percent = 0
    seen = rig.scrape()
    assert (seen("measured_gpus"), seen("busy_gpus"), seen("free_gpus")) == (2, 0.8, 1)


def test_a_job_that_ends_as_it_is_submitted_is_counted(rig):
    job = Job("1-bcdfg", 1, "user1", rig.now_s, JobRequest((Group(1, Resources(1, 1, 1024)),)))
    finish(job, State.CANCELLED, EndReason.AFTER_UNMET, "", job.submit_s)
    rig.engine.handle(ev.JobSubmitted(job), Task())
    assert rig.scrape()("jobs_ended_total", queue="default", state="CANCELLED") == 1


def test_only_time_since_the_last_save_is_lost_and_only_time_in_the_queue_is_waited(rig):
    job = rig.start(rig.submit(2), after_s=7)
    rig.train(job, step=10, saved=10, after_s=100)
    rig.end(job, "TIME_SLICE", after_s=3)
    rig.start(job, after_s=20)
    rig.train(job, step=20, saved=20, after_s=100)
    rig.train(job, step=25, saved=20, after_s=40)
    rig.end(job, "NODE_LOST", after_s=10)
    rig.submit(3)
    rig.now_s += 300
    seen = rig.scrape()
    assert (
        seen("lost_gpu_seconds_total") == seen("lost_gpu_seconds_total", reason="NODE_LOST") == 100
    )
    assert (seen("wait_seconds_count"), seen("wait_seconds_sum")) == (2, 27)
    assert (seen("longest_wait_seconds"), seen("waiting_gpus")) == (300, 3)


def test_nothing_is_counted_twice_when_a_job_is_resumed(rig):
    job = rig.start(rig.submit(1))
    rig.end(job, "RANK_FAILED")
    rig.engine.handle(ev.JobResumed(job))
    rig.end(job, "NOT_GRANTED")
    seen = rig.scrape()
    assert seen("attempts_ended_total") == seen("attempts_ended_total", reason="RANK_FAILED") == 1
    assert seen("failed_starts_total") == seen("failed_starts_total", reason="NOT_GRANTED") == 1
    assert seen("jobs_ended_total") == seen("jobs_ended_total", state="FAILED") == 1


@pytest.fixture
def lively(rig):
    """Two scrapes, between which something of every kind has happened."""
    first = rig.scrape()
    failing, running = rig.start(rig.submit(1)), rig.start(rig.submit(1))
    rig.engine.gpu_use[running.id] = [GpuUse(uuid="GPU-1", busy_percent=50)]
    rig.end(failing, "RANK_FAILED", after_s=60)
    rig.end(rig.submit(1), "NOT_GRANTED")
    return first, rig.scrape()


def test_the_metrics_are_well_formed_and_all_in_the_manual(lively):
    manual = (ROOT / "docs" / "operating.md").read_text()
    names = set(re.findall(r"# TYPE yarn_gpu_(\w+)", lively[1].text))
    assert names == set(re.findall(r"^\| `yarn_gpu_(\w+)`", manual, re.MULTILINE))
    assert all(f"`{rule['alert']}`" in manual for rule in RULES)
    promtool("check", "metrics", stdin=lively[1].text)


def test_queries_name_only_metrics_labels_and_values_that_exist(lively):
    samples = lively[1].samples
    variables = [each["query"] for each in DASHBOARD["templating"]["list"][1:]]
    for query in [*QUERIES, *variables, *(rule["expr"] for rule in RULES)]:
        for name, filters in re.findall(r"((?:yarn_gpu|process)_\w+)(?:\{(.*?)\})?", query):
            series = [sample.labels for sample in samples if sample.name == name]
            assert series, query
            # Prometheus adds the first two.
            labels = {"job", "instance", *series[0]}
            used = re.findall(r"by \((.*?)\)", query)
            assert set(re.findall(r"\w+", " ".join(used))) <= labels, query
            for label, values in re.findall(r'(\w+)[=!]~?"(.*?)"', filters):
                assert label in labels, query
                known = {each.get(label) for each in series}
                if name == "yarn_gpu_node_state":
                    known = {state.removeprefix("NODE_STATE_") for state, _ in NodeState.items()}
                assert label not in ("state", "reason") or set(values.split("|")) <= known, query


def test_every_query_of_the_dashboard_finds_data_in_real_scrapes(lively, tmp_path):
    def series(sample):
        labels = ",".join(f'{key}="{value}"' for key, value in sample.labels.items())
        return f'{sample.name}{{instance="host",{labels}}}'

    first = {series(sample): sample.value for sample in lively[0].samples}
    inputs = [
        {"series": series(s), "values": f"{first.get(series(s), '_')} {s.value}"}
        for s in lively[1].samples
    ]
    found = {"eval_time": "1m", "exp_samples": [{"labels": "{}", "value": 1}]}
    checks = [{"expr": f"group(({query}) >= 0)", **found} for query in QUERIES]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": checks}
    (tmp_path / "test.yaml").write_text(json.dumps({"tests": [test]}))
    promtool("test", "rules", tmp_path / "test.yaml")


def test_every_alert_fires_when_it_should_and_not_before():
    cases = ROOT / "tests/scheduler/operations/alert_cases.yaml"
    promtool("check", "rules", MONITORING / "alerts.yaml")
    promtool("test", "rules", cases)
    assert all(f'alertname="{rule["alert"]}"' in cases.read_text() for rule in RULES)
