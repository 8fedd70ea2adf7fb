"""How the commands print a job with roles, and one whose size changes."""

from fake_scheduler import make_job

from yarn_gpu.cli.render import explanation
from yarn_gpu.cli.render import jobs as render
from yarn_gpu.v1.api_pb2 import ExplainJobResponse, LogLine


def group(workers, gpus, **fields):
    resources = {"gpus": gpus, "cpus": 2, "memory_mib": 2048}
    return {"workers": workers, "resources": resources, "ranks_per_worker": 1, **fields}


GROUPS = [group(1, 4, role="chief"), group(2, 1, role="ps", helper=True)]


def job_with_roles(**fields):
    roles = [{"name": "ps", "shell": "serve \\\n  --all"}, {"name": "chief"}]
    spec = {"name": "roles", "shell": "train", "roles": roles}
    return make_job(spec=spec, groups=GROUPS, workers=3, **fields)


def words(lines):
    return [" ".join(line.split()) for line in lines]


def test_status_has_a_row_for_each_role_and_names_the_role_of_a_failed_rank():
    workers = [
        {"index": 0, "node": "n1", "role": "chief", "ranks": 1},
        {"index": 1, "node": "n2", "role": "ps", "first_rank": 1, "ranks": 1},
        {"index": 2, "node": "n2", "role": "ps", "role_index": 1, "first_rank": 2, "ranks": 1},
    ]
    failure = {"rank": 2, "host": "n2", "exit_code": 1}
    job = job_with_roles(attempts=[{"number": 1, "workers": workers, "failure": failure}])
    assert {
        "Workers 3 in 2 roles, with 6 GPUs in all",
        "chief 1 1 rank, 4 GPUs, 2 CPUs, 2GiB train",
        "ps (helper) 2 1 rank, 1 GPU, 2 CPUs, 2GiB serve \\ --all",
        "Worker 2 (ps 1) on n2: no GPUs",
        "Rank 2 (ps 1) on n2 exited with code 1. It printed nothing.",
    } <= set(words(render.status(job)))


def test_list_has_a_column_of_roles_only_if_a_job_has_some():
    plain = make_job("2-abcd", groups=[group(2, 4)])
    assert "ROLES" not in render.job_table([plain])[0]
    rows = [line.split()[4:6] for line in render.job_table([job_with_roles(), plain])]
    assert rows == [["GPUS", "ROLES"], ["6", "chief:1,ps:2"], ["8", "-"]]


def test_an_elastic_job_shows_its_range_and_the_size_of_each_attempt():
    attempts = [
        {"number": 1, "workers": [{}] * 4, "end_reason": "END_REASON_RESIZED"},
        {"number": 2, "workers": [{}] * 2},
    ]
    spec = {"name": "a", "shell": "train", "workers": 4, "min_workers": 1, "elastic": {}}
    job = make_job(spec=spec, groups=[group(2, 3)], workers=2, attempts=attempts)
    assert {
        "Workers 2 (elastic, from 1 to 4), each with 1 rank, 3 GPUs, 2 CPUs, 2GiB",
        "Attempt 1: RESIZED after 0s, with 4 workers",
        "Attempt 2: running for 0s, with 2 workers",
    } <= set(words(render.status(job)))
    assert render.job_table([job])[1].split()[4] == "6"


def test_why_gives_the_nodes_of_each_role_once_they_are_known():
    why = ExplainJobResponse(job_id="1-abcd", position=1, reason="NO_ROOM", groups=GROUPS)
    assert explanation.of_job(why)[-1] == "  ps: 2 workers, each with 1 GPU, 2 CPUs, 2GiB"
    why.nodes.extend(["n1", "n2", "n3"])
    assert explanation.of_job(why)[-2:] == [
        "  chief: 1 worker, each with 4 GPUs, 2 CPUs, 2GiB, on n1",
        "  ps: 2 workers, each with 1 GPU, 2 CPUs, 2GiB, on n2, n3",
    ]


def test_a_line_of_the_log_names_its_role():
    lines = [
        LogLine(attempt=1, worker=2, text="a", **fields)
        for fields in ({}, {"rank": 0}, {"role": "ps"}, {"role": "ps", "role_index": 1, "rank": 0})
    ]
    assert list(map(render.log_line, lines)) == [
        "[attempt 1 worker 2] a",
        "[attempt 1 rank 0] a",
        "[attempt 1 ps 0] a",
        "[attempt 1 ps 1 rank 0] a",
    ]
