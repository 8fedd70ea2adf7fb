import pytest
from harness import ROOT

from yarn_gpu.errors import BadInputError
from yarn_gpu.spec import JobSpec, load_spec
from yarn_gpu.spec.job_file import override_spec

JOB = """\
command: train --lr ${params.lr} --depth ${params.depth} --seed ${params.seed}
params: {lr: 1, depth: 18, seed: 0}
"""


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        (tmp_path / "job.yaml").write_text(text)
        return load_spec(tmp_path / "job.yaml", overrides)

    return load


def points(spec):
    return [" ".join(value for _, value in sorted(job.params.items())) for job in spec.jobs()]


def test_each_entry_of_a_list_goes_with_each_point_of_a_grid(load):
    spec = load(JOB + "sweep: {grid: {seed: [1, 2], lr: [1e-3, 0.10]}, list: [{}, {depth: 050}]}")
    grid = ["1e-3 1", "1e-3 2", "0.10 1", "0.10 2"]
    assert points(spec) == [f"{depth} {point}" for depth in ("18", "050") for point in grid]
    assert points(JobSpec.from_proto(spec.to_proto())) == points(override_spec(spec, []))
    assert points(JobSpec.from_proto(spec.to_proto())) == points(spec)
    assert not any(job.sweep for job in spec.jobs())


def test_set_makes_changes_and_removes_a_sweep(load):
    assert points(load(JOB, "sweep.grid.lr=[2, 3]")) == ["18 2 0", "18 3 0"]
    swept = JOB + "sweep: {grid: {lr: [2, 3]}}"
    assert load(swept, "sweep.max_running=1").sweep.max_running == 1
    assert points(load(swept, "sweep=null", "params.lr=5")) == ["18 5 0"]


def test_a_param_may_be_defined_by_the_sweep_alone(load, tmp_path):
    (tmp_path / "net.txt").write_text("${params.width}")
    text = "command: a ${params.lr}\ntemplates: [net.txt]\nsweep: {list: [{lr: 1, width: 2}]}"
    assert points(load(text)) == ["1 2"]


def test_after_takes_one_or_many(load):
    spec = load(JOB + "after: {succeeded: prepare, ended: [7, last]}", "after.failed=9-bcdfg")
    named = [("succeeded", "prepare"), ("failed", "9-bcdfg"), ("ended", "7"), ("ended", "last")]
    assert list(spec.after.conditions()) == named


@pytest.mark.parametrize(
    ("text", "overrides", "said"),
    [
        ("sweep:", [], "sweep.grid: nothing varies"),
        ("sweep: {grid: {lr: []}}", [], "sweep.grid.lr: has no values"),
        ("sweep: {grid: {lr: 0.1}}", [], "sweep.grid.lr: expected a list"),
        ("sweep: {grid: {lr: [1, 1]}}", [], "'1' is listed twice"),
        ("sweep: {grid: {sead: [1]}}", [], "does not use the param 'sead'; did you mean 'seed'"),
        ("sweep: {grid: {lr: [1]}, list: [{lr: 2}]}", [], r"list\[0\].lr: is also under 'grid'"),
        ("sweep: {list: [{lr: 2}, {lr: 2}]}", [], r"list\[1\]: is the same as list\[0\]"),
        ("env: {A: '${params.a}'}\nsweep: {list: [{a: 2}, {lr: 2}]}", [], r"list\[1\]: has no a"),
        ("sweep: {grid: {lr: [1]}, max_running: 0}", [], "max_running: must be from 1"),
        ("sweep: {grid: {lr: [1]}, best: {metric: a}}", [], "direction: this key is required"),
        ("sweep: {grid: {lr: [1, 2]}}", ["params.lr=3"], "the sweep sets this param"),
        (
            f"sweep: {{grid: {{lr: {[*range(40)]}, seed: {[*range(40)]}}}}}",
            [],
            "1,600 jobs, and the limit is 1,000",
        ),
        ("after: prepare", [], "after: expected a mapping"),
        ("after: {success: prepare}", [], "succeeded"),
        ("", ["after.succeeded="], "after.succeeded: must name a job"),
        (f"after: {{ended: {[*range(101)]}}}", [], "at most 100"),
    ],
)
def test_mistakes_are_named(load, text, overrides, said):
    with pytest.raises(BadInputError, match=said):
        load(JOB + text, *overrides)


def test_the_example_is_a_sweep():
    spec = load_spec(ROOT / "examples/digits/sweep.yaml")
    assert len(set(points(spec))) == 6
