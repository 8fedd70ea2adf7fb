"""Whole jobs on the local backend."""

import json
import stat
from pathlib import Path

import pytest
from harness import LocalCluster, until

pytestmark = pytest.mark.slow


def test_each_rank_gets_its_variables_and_its_workers_gpus(cluster):
    job = cluster.submit(
        "env -0 | tr '\\0' '\\n'", launcher="torch", workers=2, resources={"gpus": 3}
    )
    workers = cluster.succeeds(job)["attempts"][0]["workers"]
    env = dict(line.split("=", 1) for line in cluster.lines(job, rank=4) if "=" in line)
    assert {
        "RANK": "4",
        "WORLD_SIZE": "6",
        "LOCAL_RANK": "1",
        "LOCAL_WORLD_SIZE": "3",
        "NODE_RANK": "1",
        "GROUP_RANK": "1",
        "NNODES": "2",
        "YARN_GPU_HOSTS": "127.0.0.1,127.0.0.1",
        "YARN_GPU_JOB_ID": job,
        "TORCHELASTIC_RUN_ID": job,
        "YARN_GPU_ATTEMPT": "1",
        "CUDA_VISIBLE_DEVICES": ",".join(gpu["uuid"] for gpu in workers[1]["gpus"]),
    }.items() <= env.items()
    assert all(gpu["simulated"] for gpu in workers[1]["gpus"])


def test_jobs_that_share_a_node_see_different_gpus_and_one_without_sees_none(tmp_path, gate):
    with LocalCluster(tmp_path / "home", local={"nodes": 1, "gpus": 2}) as cluster:
        jobs = [
            cluster.gated(gate, resources={"gpus": n, "cpus": 1, "memory": "1G"}) for n in (1, 1, 0)
        ]
        first, second, none = (cluster.until_printed(job, "up")[0].split()[1:] for job in jobs)
        assert (len(first), len(second), none) == (1, 1, [])
        assert first != second


def test_files_are_frozen_at_submit_and_params_stay_text(cluster, gate):
    cluster.gated(gate, workers=2, resources={"gpus": 4})
    files = {"a.txt": "lr=${params.lr}\n", ".gitignore": "*.ckpt", "big.ckpt": ""}
    file = cluster.job_file(
        'cat a.txt; ls; echo "${params.lr}"',
        files,
        params={"lr": "1"},
        templates=["a.txt"],
        resources={"gpus": 1},
    )
    job = cluster.run("submit", file, "--set", 'params.lr=$(id) "1e-3"').stdout.strip()
    (file.parent / "a.txt").write_text("edited")
    gate.touch()
    folder = Path(cluster.succeeds(job)["folder"])
    assert cluster.lines(job) == ['lr=$(id) "1e-3"', "a.txt", "job.yaml", '$(id) "1e-3"']
    frozen = json.loads((folder / "job.json").read_text())
    assert (frozen["format"], frozen["spec"]["params"]) == (2, {"lr": '$(id) "1e-3"'})
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_a_secret_reaches_the_ranks_and_nothing_else(cluster):
    file = cluster.job_file('echo "$KEY"; echo "$KEY" | rev; echo "[$OTHER]"', secrets=["KEY"])
    job = cluster.run("submit", file, env={"KEY": "s3cr3t-value", "OTHER": "x"}).stdout.strip()
    cluster.succeeds(job)
    assert cluster.lines(job) == ["***", "eulav-t3rc3s", "[]"]
    until(lambda: not list((cluster.state_dir / "containers").iterdir()))
    stored = [path for path in cluster.home.rglob("*") if path.is_file()]
    assert [path for path in stored if b"s3cr3t-value" in path.read_bytes()] == []


@pytest.mark.parametrize(
    ("death", "exit_code", "signal"),
    [("exit 42", 42, None), ("kill -SEGV $$", None, "SIGSEGV"), ("exec nowhere", 127, None)],
)
def test_a_failing_rank_ends_the_gang_and_is_named(cluster, death, exit_code, signal):
    command = f"if [ $RANK = 3 ]; then echo last words; {death}; fi; sleep 600"
    job = cluster.submit(command, workers=2, ranks_per_worker=2, resources={"gpus": 4})
    assert "last words" in (done := cluster.run("wait", job, code=1)).stdout + done.stderr
    status = cluster.status(job)
    failure = status["attempts"][0]["failure"]
    assert (status["reason"], failure["rank"], failure["host"]) == ("RANK_FAILED", 3, "simulated-2")
    assert (failure["exit_code"], failure["signal"]) == (exit_code, signal)
    assert cluster.ranks(job) == []


def test_a_retry_is_a_new_attempt_with_its_own_log(cluster):
    job = cluster.submit("echo try $YARN_GPU_ATTEMPT; [ $YARN_GPU_ATTEMPT = 2 ]", retries=1)
    followed = cluster.run("logs", job, "--follow").stdout.splitlines()
    assert followed == ["[attempt 1 rank 0] try 1", "[attempt 2 rank 0] try 2"]
    assert [a["end_reason"] for a in cluster.status(job)["attempts"]] == [
        "RANK_FAILED",
        "COMPLETED",
    ]
    assert cluster.lines(job, attempt=2) == ["try 2"]


def test_the_time_limit_ends_a_job(cluster):
    job = cluster.submit("sleep 600", time_limit="1s", retries=3)
    status = cluster.until_state(job, "FAILED")
    assert (status["reason"], len(status["attempts"])) == ("TIME_LIMIT", 1)


STUBBORN = "trap '' TERM; (setsid sleep 600 &); echo up; sleep 600"


def test_cancel_leaves_no_process_even_one_that_hides(cluster):
    job = cluster.submit(STUBBORN, workers=2)
    cluster.until_printed(job, "up", 2)
    assert len(cluster.ranks(job)) >= 4
    cluster.run("cancel", job)
    assert (cluster.status(job)["state"], cluster.ranks(job)) == ("CANCELLED", [])


def test_a_finished_rank_takes_its_daemons_with_it(cluster):
    job = cluster.submit("(setsid sleep 600 &); printf 'no line end'")
    cluster.succeeds(job)
    assert (cluster.lines(job), cluster.ranks(job)) == (["no line end"], [])


@pytest.mark.parametrize(
    ("module", "reason"), [("yarn_gpu.worker", "NODE_LOST"), ("yarn_gpu.master", "MASTER_LOST")]
)
def test_no_rank_outlives_a_killed_container(cluster, module, reason):
    job = cluster.submit(f"[ $YARN_GPU_ATTEMPT = 2 ] || {{ {STUBBORN}; }}")
    cluster.until_printed(job, "up")
    ranks = cluster.ranks(job)
    for process in cluster.containers(module):
        process.kill()
    until(lambda: not set(ranks) & set(cluster.ranks(job)), 10)
    assert [a["end_reason"] for a in cluster.succeeds(job)["attempts"]] == [reason, "COMPLETED"]


def test_a_flood_is_followed_with_no_line_lost_or_repeated(cluster):
    job = cluster.submit("seq 100000", workers=2)
    followed = [(line.rank, line.text) for b in cluster.client.logs(job, follow=True) for line in b]
    expected = [str(number + 1) for number in range(100_000)]
    assert [text for rank, text in followed if rank == 1] == expected
    assert cluster.lines(job, rank=0) == expected
