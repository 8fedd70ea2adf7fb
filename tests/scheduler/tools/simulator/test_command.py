import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest
from fake_scheduler import FakeScheduler, make_job

from yarn_gpu.cli.main import run
from yarn_gpu_scheduler.tools.simulator.synthetic import make_workload

# On one node, `big` must wait for `first`, and `small` fits beside `first`.
TRACE = """\
job,submit_s,duration_s,gpus,queue
first,0,1000,4,vision
big,10,100,8,vision
small,20,50,1,vision
"""


@pytest.fixture
def simulate(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("t.csv").write_text(TRACE)

    def call(line):
        code = run(["simulate", *line.split()])
        return subprocess.CompletedProcess(line, code, *capsys.readouterr())

    return call


@pytest.fixture
def figures(simulate):
    return lambda line: json.loads(simulate(f"{line} --json").stdout)


@pytest.mark.parametrize(("scaling", "end_s"), [("1", 1550), ("0.5", 1458.9), ("0", 1330)])
def test_an_elastic_job_shrinks_and_grows_as_worked_out_on_paper(figures, scaling, end_s):
    """`big` runs on one node from 100 to 600, and pays 60 s after each of its two stops."""
    Path("t.csv").write_text("job,submit_s,duration_s,gpus\nbig,0,1210,16\nsmall,100,200,8\n")
    found = figures(f"t.csv --nodes 2 --elastic-share 1 --scaling {scaling}")
    assert (found["stops"], found["mean_wait_s"]) == (2, 0)
    assert found["mean_completion_s"] == pytest.approx((end_s + 200) / 2, abs=0.1)


def test_a_note_says_that_no_job_could_be_made_elastic(simulate):
    assert "made no job elastic" in simulate("t.csv --nodes 2 --elastic-share 1").stderr
    assert not simulate("t.csv --nodes 2 --gpus-per-node 4 --elastic-share 1").stderr


def test_fifo_gives_the_figures_and_the_schedule_worked_out_on_paper(figures):
    assert figures("t.csv --nodes 1 --policy fifo --schedule out.csv") == {
        "policy": "fifo",
        "jobs": 3,
        "mean_completion_s": round((1000 + 1090 + 1130) / 3, 3),
        "mean_wait_s": (990 + 1080) / 3,
        "mean_delay_s": (990 + 1080) / 3,
        "mean_delay_saving_s": (990 + 1080) / 3,
        "mean_delay_not_saving_s": None,
        "p95_delay_s": 1080,
        "max_delay_s": 1080,
        "stops": 0,
        "utilisation": round(4850 / (8 * 1150), 4),
    }
    header, *rows = csv.reader(Path("out.csv").read_text().splitlines())
    assert header == ["job", "attempt", "node", "gpus", "start_s", "end_s"]
    assert len({row.pop(2) for row in rows}) == 1
    assert sorted(rows) == [
        ["big", "1", "8", "1000", "1100"],
        ["first", "1", "4", "0", "1000"],
        ["small", "1", "1", "1100", "1150"],
    ]


@pytest.mark.parametrize(
    ("flags", "mean_delay_s"),
    [
        ("--nodes 1", 990 / 3),
        ("--nodes 1 --checkpoint-share 0", 990 / 3),
        ("--nodes 1 --checkpoint-share 0 --reserve-after never", 990 / 3),
        ("--nodes 1 --checkpoint-share 0 --reserve-after 11s", 990 / 3),
        ("--nodes 1 --checkpoint-share 0 --reserve-after 10", (990 + 1080) / 3),
        ("--nodes 1 --checkpoint-share 0 --reserve-after strict", (990 + 1080) / 3),
        ("--nodes 1 --gpus-per-node 16", 0),
        ("--nodes 2 --launch-delay 1m", 60),
        ("--partitions vision=1,speech=1", 990 / 3),
        ("--partitions vision=1,speech=1 --lend", 0),
    ],
)
def test_each_option_reaches_the_replay(figures, flags, mean_delay_s):
    assert figures(f"t.csv {flags}")["mean_delay_s"] == mean_delay_s


def test_a_wrong_reserve_after_names_what_is_allowed(simulate):
    result = simulate("t.csv --nodes 1 --reserve-after soon")
    assert (result.returncode, "strict or never" in result.stderr) == (2, True)


def test_jobs_that_save_and_those_that_do_not_each_have_their_delay(simulate, figures):
    # This seed lets only `big` save.
    line = "t.csv --nodes 1 --checkpoint-share 0.5 --seed 10"
    found = figures(line)
    assert (found["mean_delay_saving_s"], found["mean_delay_not_saving_s"]) == (990, 0)
    assert "Mean delay, jobs that save  990 s" in simulate(line).stdout


def test_a_stop_lengthens_the_next_attempt(figures):
    Path("t.csv").write_text(TRACE.replace("20,50,", "20,5000,"))
    usual, dear = figures("t.csv --nodes 1"), figures("t.csv --nodes 1 --stop-cost 70")
    assert usual["stops"] == dear["stops"] == 1
    assert dear["mean_delay_s"] - usual["mean_delay_s"] == pytest.approx((70 - 40) / 3)


def test_a_spreadsheet_will_not_run_a_name_in_the_schedule(simulate):
    Path("t.csv").write_text('job,submit_s,duration_s,gpus\n"=SUM(1,2)",0,1.5,1\n')
    assert "Mean completion      1.5 s" in simulate("t.csv --nodes 1 --schedule out.csv").stdout
    assert Path("out.csv").read_text().splitlines()[1].startswith('"\'=SUM(1,2)",1,')


def test_a_spreadsheet_that_splits_at_semicolons_will_not_run_a_name_either(simulate):
    Path("t.csv").write_text("job,submit_s,duration_s,gpus\na;=1+1,0,1.5,1\n")
    simulate("t.csv --nodes 1 --schedule out.csv")
    assert Path("out.csv").read_text().splitlines()[1].startswith("a;'=1+1,1,")


def test_a_seed_fixes_a_made_up_workload(figures):
    first = figures("--synthetic 200 --nodes 2 --seed 1")
    assert first["jobs"] == 200
    assert first == figures("--synthetic 200 --nodes 2 --seed 1")
    assert first != figures("--synthetic 200 --nodes 2 --seed 2")


def test_made_up_jobs_fit_their_partitions_and_offer_the_load_asked_for():
    jobs = make_workload(2000, {"a": 4, "b": 60}, load=0.5, seed=0)
    assert max(job.gpus for job in jobs if job.queue == "a") == 4
    offered = sum(job.gpus * job.duration_s for job in jobs) / (64 * jobs[-1].submit_s)
    assert offered == pytest.approx(0.5, rel=0.01)


def test_history_replays_the_time_that_finished_jobs_ran(figures, monkeypatch):
    def job(name, state, submit_s, gpus, *spans):
        workers = [{"gpus": [{"uuid": "x"}] * gpus}] * 2
        attempts = [
            {"start_time": {"seconds": start}, "end_time": {"seconds": end}, "workers": workers}
            for start, end in spans
        ]
        return make_job(name, state, submit_time={"seconds": submit_s}, attempts=attempts)

    scheduler = FakeScheduler()
    try:
        monkeypatch.setenv("YARN_GPU_ADDRESS", scheduler.address)
        monkeypatch.setenv("YARN_GPU_TOKEN", scheduler.endpoint.token)
        assert figures("--history --nodes 1")["error"]["reason"] == "NO_HISTORY"
        scheduler.put(job("1-a", "SUCCEEDED", 5000, 4, (5000, 5060), (6000, 6040)))
        scheduler.put(job("2-b", "FAILED", 5010, 1, (7000, 7020)))
        scheduler.put(job("3-c", "SUCCEEDED", 5010, 0, (7000, 7020)))
        scheduler.put(job("4-d", "RUNNING", 5020, 1, (7000, 0)))
        scheduler.put(job("5-e", "CANCELLED", 5030, 1))
        replay = figures("--history --nodes 1 --policy fifo")
    finally:
        scheduler.stop()
    assert (replay["jobs"], replay["max_delay_s"], replay["mean_completion_s"]) == (2, 90, 105)


def test_the_plot_is_a_picture_of_the_kind_that_its_name_says(simulate):
    assert simulate("t.csv --nodes 1 --plot out.png").returncode == 0
    assert Path("out.png").read_bytes().startswith(b"\x89PNG")
    simulate("t.csv --nodes 1 --plot out.svg")
    assert "2 to 8 GPUs (2 jobs)" in Path("out.svg").read_text()


def test_without_matplotlib_only_the_plot_is_refused(simulate, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in simulate("t.csv --nodes 1 --plot out.png").stderr
    assert simulate("t.csv --nodes 1").returncode == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--nodes 1", "Give one of TRACE, --synthetic and --history"),
        ("t.csv", "Give either --nodes or --partitions"),
        ("none.csv --nodes 1", "none.csv cannot be read"),
        ("t.csv --nodes 1 --policy best", "Use fifo, gpu-fifo, fair"),
        ("t.csv --nodes 1 --gpus-per-node 4", "8 GPUs, and the cluster has 4. Change the job or"),
        ("t.csv --partitions Vision=1", "'vision', which is not among the partitions: Vision"),
        ("t.csv --partitions vision", "is not NAME=NODES"),
        ("t.csv --nodes 1 --checkpoint-share nan", "must be a number"),
        ("t.csv --nodes 1 --launch-delay -1", "is not a duration"),
        ("t.csv --nodes 1 --schedule ./t.csv", "the same file as TRACE"),
        ("t.csv --nodes 1 --plot no/out.png", "there is no folder"),
        ("t.csv --nodes 1 --plot out.doc", "end the name with one of .png"),
    ],
)
def test_bad_input_says_what_to_do_and_changes_no_file(simulate, line, message):
    Path("out.csv").write_text("earlier")
    refusal = simulate(f"--schedule out.csv {line}")
    assert refusal.returncode == 2
    assert message in refusal.stderr
    files = {path.name: path.read_text() for path in Path().iterdir()}
    assert files == {"t.csv": TRACE, "out.csv": "earlier"}
