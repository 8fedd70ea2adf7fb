"""Each benchmark that needs no Hadoop. tests/end_to_end/hadoop has the others."""

import shutil

import pytest
from benchmark_runs import FOLDER, medians, result, run, tiny
from harness import ROOT, need

from yarn_gpu_scheduler.core.policies import POLICIES

pytestmark = [pytest.mark.slow, pytest.mark.extended]


def test_every_benchmark_is_in_the_suite_and_has_a_test():
    from suite import BENCHMARKS

    scripts = {path.stem for path in FOLDER.glob("*.py") if "Report(" in path.read_text()}
    assert scripts <= BENCHMARKS.keys()
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    ran = {name for name in scripts if f'tiny("{name}"' in tests or f'result("{name}"' in tests}
    assert ran == scripts


def test_the_suite_goes_on_after_a_failure_and_says_so(tmp_path):
    done = run("suite", "--tiny", "--out", tmp_path, "prediction", "event_cost", code=1)
    assert "prediction: FAILED" in done.stdout
    assert "is not a result of versus_fifo.py" in done.stderr
    events = medians(result("event_cost", tmp_path), "Events")
    assert {case.partition(",")[0] for case in events} == set(POLICIES)
    assert all(events.values())


def test_our_arms_against_fifo_and_their_prediction(tmp_path):
    found = tiny("versus_fifo", tmp_path, "--no-hadoop", "--arm=fifo", "--arm=gpu-fifo-no-saves")
    arms = {"fifo", "gpu-fifo, no saves"}
    assert medians(found, "Double-booked GPUs") == dict.fromkeys(arms, 0)
    predicted = tiny("prediction", tmp_path, tmp_path / "versus_fifo.json")
    assert medians(predicted, "Mean wait, measured") == pytest.approx(medians(found, "Mean wait"))
    # Both jobs fit at once, so each is predicted to wait only for its launch.
    launch_s = pytest.approx(predicted["launch_delay_s"])
    assert medians(predicted, "Mean wait, predicted") == dict.fromkeys(arms, launch_s)


def test_a_stretch_of_a_trace(tmp_path):
    rows = ["job,submit_s,duration_s,gpus,user,queue", "801977,0,9,16,a,vcEwI", "2,1,9,1,b,vcEwI"]
    (tmp_path / "venus.csv").write_text("\n".join(rows))
    found = tiny("versus_trace", tmp_path, tmp_path, "--no-hadoop", "--arm=fair")
    assert [row["gpus"] for row in found["runs"][0]["jobs"]] == [4, 1]
    assert medians(found, "Double-booked GPUs") == {"fair": 0}


def test_mpi_cost(tmp_path):
    found = tiny("mpi_cost", tmp_path, "--no-hadoop")
    assert (found["setting"]["ranks"], found["setting"]["ranks_sharing_memory"]) == (2, 1)
    assert len(found["ratios"]) == len(found["targets"]) == 4
    memory = medians(found, "Memory, resident")
    assert memory.keys() == {
        "yarn-gpu's worker",
        "yarn-gpu's shims on a worker",
        "yarn-gpu's master",
    }
    assert all(memory.values())


def test_traces(tmp_path):
    # The second job needs the whole cluster, and the third fits beside the first.
    rows = ["job,submit_s,duration_s,gpus", "a,0,100,8", "b,1,100,176", "c,2,10,1"]
    (tmp_path / "itp-03.csv").write_text("\n".join(rows))
    delays_s = medians(tiny("traces", tmp_path, tmp_path, "--case=itp-03"), "Mean delay, itp-03")
    assert {name.partition(",")[0] for name in delays_s} == {*POLICIES, "first-fit"}
    assert [delays_s[name] for name in ("fifo", "first-fit", "gpu-fifo, 0% saving")] == [99, 33, 33]
    assert "venus.csv" in run("traces", tmp_path, code=2).stderr


def test_elastic(tmp_path):
    # The first job leaves a quarter of the cluster, where the others can start only if they shrink.
    rows = ["job,submit_s,duration_s,gpus", "a,0,900,456", *(f"{n},1,10,304" for n in range(8))]
    (tmp_path / "itp-04.csv").write_text("\n".join(rows))
    waits_s = medians(tiny("elastic", tmp_path, tmp_path, "--case=itp-04"), "Mean wait")
    assert waits_s["itp-04, gpu-fifo, elastic"] < waits_s["itp-04, gpu-fifo, rigid"]


def test_resize(tmp_path):
    found = tiny("resize", tmp_path, "--no-hadoop")
    assert medians(found, "Ranks idle").keys() > {"shrink", "grow"}
    assert len(found["targets"]) == 4


def test_checkpoints(tmp_path):
    found = tiny("checkpoints", tmp_path, "--no-hadoop")
    assert medians(found, "Steps lost")["to a stop"] == 0
    assert len(medians(found, "Worker's peak memory")) == 2


def test_saves(tmp_path):
    found = tiny("saves", tmp_path, "--no-hadoop")
    for measure in ("Saving", "Restoring", "Restoring on the same node"):
        assert medians(found, measure).keys() == {"one file", "40 files"}


def test_kept_files(tmp_path):
    found = tiny("kept_files", tmp_path, "--no-hadoop")
    assert medians(found, "Storing").keys() == {"100 files of 2 kB", "0.02 GB in 8 files"}
    assert 20 < medians(found, "Worker's peak memory")["0.02 GB"] < 500


def test_recovery(tmp_path):
    found = tiny("recovery", tmp_path, "--no-hadoop")
    assert medians(found, "Until status shows it").keys() == {"a killed worker"}


def test_history(tmp_path):
    assert medians(tiny("history", tmp_path), "List by state").keys() == {"new", "200 jobs"}


def test_state_store(tmp_path):
    found = tiny("state_store", tmp_path)
    assert medians(found, "32 callers").keys() == {"SQLite", "PostgreSQL"}
    assert {"Takeover after a kill", "Planned handover"} <= found["measures"].keys()


def test_simulation(tmp_path):
    found = tiny("simulation", tmp_path, plot=False)
    assert (found["seeds"], found["failed"]) == (2, 0)
    assert found["faults"]


def test_dashboard(tmp_path):
    need(shutil.which("chromium"), "Chromium")
    found = tiny("dashboard", tmp_path)
    assert len(medians(found, "Page load")) >= 3
    assert "Printed line to logs --follow" in found["measures"]


def test_port_forward(tmp_path):
    found = tiny("port_forward", tmp_path)
    assert medians(found, "Download").keys() == {"direct", "forwarded"}
    assert len(found["targets"]) == 2
