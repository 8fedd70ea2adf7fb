"""However a plain program saves, and whenever it is stopped, it resumes from a whole save."""

import random
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import LocalCluster, processes_with
from trainers import names, suspend

pytestmark = pytest.mark.slow

# Saves its step in one of several ways, slowly enough to be caught at it. At its start it checks
# what it finds: every file of the newest save must be whole, and from one step.
SAVER = """
    import os, random, shutil, sys, time
    from pathlib import Path

    way, pace = sys.argv[1], float(sys.argv[2])
    os.chdir(os.environ["YARN_GPU_CHECKPOINT_DIR"] if sys.argv[3] == "dir" else ".")
    PARTS = ("model.bin", "optimizer", "step.txt")

    def write(path, step):
        with open(path, "w") as file:
            for half in ("%d " % step * 2000, "end"):
                file.write(half)
                file.flush()
                time.sleep(pace * random.random())

    def write_all(folder, step):
        Path(folder).mkdir(exist_ok=True)
        for part in PARTS:
            write(f"{folder}/{part}", step)
            time.sleep(pace * random.random())

    def numbered():
        return sorted(Path().glob("checkpoint-*"), key=lambda path: int(path.stem[11:]))

    def save(step):
        old = numbered()
        if way == "in-place":
            write_all("out", step)
        elif way == "one-file":
            write("model.tmp", step)
            os.replace("model.tmp", "model.pt")
        elif way == "numbered-files":
            write(f"checkpoint-{step}.pt", step)
            [path.unlink() for path in old]
        elif way == "numbered-folders":
            write_all(f"checkpoint-{step}", step)
            [shutil.rmtree(path) for path in old[:-1]]
        elif way == "renamed-folder":
            write_all("tmp", step)
            os.rename("tmp", f"checkpoint-{step}")
            [shutil.rmtree(path) for path in old]
        elif way == "deletes-first":
            [shutil.rmtree(path) for path in old]
            time.sleep(pace)
            write_all(f"checkpoint-{step}", step)

    def load():
        newest = [*filter(Path.exists, map(Path, ("out", "model.pt"))), *numbered()[-1:]]
        if not newest:
            return 0
        files = [newest[0] / part for part in PARTS] if newest[0].is_dir() else newest
        texts = {file.read_text() if file.exists() else f"no {file}" for file in files}
        text, *others = texts
        if others or not text.endswith("end"):
            print("BROKEN", [(each[:20], each[-5:]) for each in texts])
            time.sleep(600)
        return int(text.split()[0])

    step = load()
    print("start", step)
    log = open("train.log", "w")
    while True:
        time.sleep(8 * pace)
        step += 1
        print(step, file=log, flush=True)
        save(step)
        os.write(1, b"saved %d\\n" % step)
"""
WAYS = [
    ("in-place", 0.05, "work"),
    ("in-place", 0.03, "dir"),
    ("one-file", 0.001, "work"),
    ("numbered-files", 0.05, "dir"),
    ("numbered-folders", 0.05, "work"),
    ("renamed-folder", 0.03, "dir"),
    ("deletes-first", 0.05, "work"),
]


def numbers(cluster, job, word, **filters):
    lines = cluster.lines(job, **filters)
    assert not [line for line in lines if "BROKEN" in line or "Error" in line], lines[-20:]
    # A signal may cut a line short.
    return [int(match[1]) for line in lines if (match := re.fullmatch(rf"{word} (\d+)", line))]


def interrupt(cluster, seed, way, pace, where):
    rng = random.Random(seed)
    job = cluster.submit(
        f"exec python saver.py {way} {pace} {where}",
        {"saver.py": SAVER},
        checkpoint={"every": "1s", "keep": 1},
        retries=10,
        resources={"cpus": 1, "memory": "256MiB"},
    )
    start = 0
    for attempt, how in enumerate(rng.sample(["stop", "kill rank", "kill worker"], 3), 1):
        cluster.until(
            job, lambda s, n=attempt: s["attempts"][n - 1 :] and s["attempts"][-1]["saved"]
        )
        cluster.until(job, lambda _, n=attempt: numbers(cluster, job, "saved", attempt=n))
        time.sleep(rng.uniform(0, 1))
        if how == "stop":
            suspend(cluster, job)
            cluster.client.resume(job)
        else:
            rank = rng.choice(processes_with("YARN_GPU_JOB_ID", job))
            (rank if how == "kill rank" else rank.parent().parent()).kill()
        cluster.until(job, lambda _, n=attempt: len(numbers(cluster, job, "start")) == n + 1)
        before, start = start, numbers(cluster, job, "start", rank=0)[-1]
        last = numbers(cluster, job, "saved", attempt=attempt, rank=0)[-1]
        assert start >= max(before, 1), (way, how)
        # A save may be whole although its program had no time to say so.
        assert how != "stop" or start in (last, last + 1), way
    cluster.client.cancel(job)


@pytest.mark.parametrize("ways", [WAYS[:4], WAYS[4:]], ids=["files", "folders"])
def test_programs_that_are_stopped_and_killed_at_random_resume_from_whole_saves(tmp_path, ways):
    with LocalCluster(tmp_path / "home", local={"nodes": 8}) as cluster:
        with ThreadPoolExecutor(len(ways)) as pool:
            runs = [pool.submit(interrupt, cluster, seed, *way) for seed, way in enumerate(ways)]
        for run in runs:
            run.result()


def test_the_files_of_several_workers_are_those_of_one_moment(cluster):
    script = """
        import time
        from pathlib import Path
        from mpi4py import MPI

        world = MPI.COMM_WORLD
        shards = sorted(Path().glob("shard-*"))
        print("start", *(shard.read_text() for shard in shards))
        step = int(shards[0].read_text()) if shards else 0
        while True:
            time.sleep(0.5)
            step = world.allreduce(step + 1, MPI.MAX)
            Path(f"shard-{world.rank}").write_text(str(step))
            world.barrier()
            print("saved", step)
    """
    job = cluster.submit(
        "python t.py", {"t.py": script}, launcher="mpi", workers=2, checkpoint={"every": "1s"}
    )
    cluster.until(job, lambda _: names(cluster, job))
    name = names(cluster, job)[-1]
    stopped = suspend(cluster, job)["checkpoint"]["name"]
    for each in {name, stopped} & set(names(cluster, job)):
        content = b"".join(cluster.client.download_checkpoint(job, each)[1])
        assert content == content[: len(content) // 2] * 2 != b""
    cluster.client.resume(job)
    last = numbers(cluster, job, "saved", rank=0, attempt=1)[-1]
    # A save may be whole although its program had no time to say so.
    whole_saves = [[f"start {step} {step}"] * 2 for step in (last, last + 1)]
    assert cluster.until_printed(job, "start ", 2) in whole_saves


HALF_SAVES = {
    "folder": "mkdir checkpoint-20; echo 20 > checkpoint-20/model.bin",
    "open file": "mkdir checkpoint-20; exec 3> checkpoint-20/model.bin; echo 2 >&3",
    "single file": "exec 3> model-20.pt; echo 2 >&3",
}


@pytest.mark.parametrize("half", HALF_SAVES)
def test_a_stop_in_a_save_that_never_ends_goes_back_to_the_save_before(cluster, half):
    command = f"""
        [ -e checkpoint-10 ] && {{ echo found *-[12]0* *-[12]0*/*; exit; }}
        mkdir checkpoint-10; touch checkpoint-10/{{model.bin,state.json}} model-10.pt
        {HALF_SAVES[half]}; echo up; sleep 600
    """
    job = cluster.submit(command, checkpoint={"grace": "6s"})
    cluster.until_printed(job, "up")
    suspend(cluster, job)
    cluster.client.resume(job)
    assert len(cluster.succeeds(job)["attempts"]) == 2
    assert cluster.lines(job)[-1] == (
        "found checkpoint-10 model-10.pt checkpoint-10/model.bin checkpoint-10/state.json"
    )


def test_a_stop_lets_a_save_in_progress_finish(cluster, gate):
    command = f"""
        [ -e model.pt ] && {{ cat model.pt; exit; }}
        exec 3> model.pt; printf first >&3; echo up; until [ -e {gate} ]; do sleep 0.05; done
        echo ' half' >&3; exec 3>&-
        sleep 600
    """
    job = cluster.submit(command, checkpoint={})
    cluster.until_printed(job, "up")
    cluster.client.suspend(job)
    cluster.until(job, lambda status: status["unsaved"] > 4)
    gate.touch()
    cluster.until_state(job, "SUSPENDED")
    cluster.client.resume(job)
    cluster.succeeds(job)
    assert cluster.lines(job)[-1] == "first half"


def test_no_checkpoint_mixes_a_file_that_is_being_rewritten_with_newer_ones(cluster, gate):
    command = f"""
        cd "$YARN_GPU_CHECKPOINT_DIR"; [ -e step.txt ] && {{ echo found $(cat *); exit; }}
        echo 1 > model.bin; echo 1 > step.txt; until [ -e {gate} ]; do sleep 0.05; done
        echo 50 > model.bin; echo 50 > step.txt; exec 3> model.bin; echo saving; sleep 600
    """
    job = cluster.submit(command, checkpoint={"every": "1s", "grace": "8s"})
    cluster.until(job, lambda _: names(cluster, job))
    gate.touch()
    cluster.until_printed(job, "saving")
    warnings = suspend(cluster, job)["attempts"][0]["warnings"]
    assert warnings == [
        "Its last files are no checkpoint, since model.bin was still being written."
    ]
    cluster.client.resume(job)
    cluster.succeeds(job)
    assert cluster.lines(job)[-1] == "found 1 1"


def test_a_large_file_that_is_replaced_faster_than_it_uploads_is_still_saved(cluster):
    script = """
        import os
        for step in range(10**9):
            with open("model.tmp", "wb") as file:
                file.write(b"%8d" % step * 6_000_000)
            os.replace("model.tmp", "model.pt")
    """
    job = cluster.submit("python t.py", {"t.py": script}, checkpoint={"every": "1s"})
    cluster.until(job, lambda _: len(names(cluster, job)) >= 2)
    suspend(cluster, job)
    for name in names(cluster, job):
        checkpoint, pieces = cluster.client.download_checkpoint(job, name)
        assert checkpoint.files[0].path == "model.pt"
        content = b"".join(pieces)[: checkpoint.files[0].size_bytes]
        assert content == content[:8] * 6_000_000
