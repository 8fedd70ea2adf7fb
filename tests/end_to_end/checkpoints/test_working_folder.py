"""Programs that know nothing of yarn-gpu keep their files, and get them back."""

import json
import os
import stat
import textwrap
from pathlib import Path

import pytest
from harness import LocalCluster, read_tree
from trainers import names, suspend

pytestmark = pytest.mark.slow

# Counts in ./out, as a script that was written for a laptop does.
OWN_FOLDER = """
    import json, os, time
    os.makedirs("out", exist_ok=True)
    step = json.load(open("out/state.json")) if os.path.exists("out/state.json") else 0
    print("start", step)
    results = open("results.txt", "a", buffering=1)
    while not os.path.exists(os.environ["GATE"]):
        step += 1
        time.sleep(0.2)
        with open("out/state.json", "w") as file:
            json.dump(step, file)
        print("saved", step)
"""
# Every kind of entry and name, made in the current folder.
ODD_TREE = r"""
    mkdir -p empty 'run 10:30:00/50%' closed; echo w > 'run 10:30:00/50%/model.pt'
    echo x > $'\xff\n-'; echo long > "$(printf ':%.0s' {1..250})"; : > .snapshot
    echo 'echo hi' > run.sh; chmod 750 run.sh; echo s > closed/secret; chmod 500 closed
    ln -s 'run 10:30:00' latest; ln -s "$PWD/run.sh" absolute; ln -s nowhere dangling
"""
DESCRIBE = """
    import os, stat, sys
    def describe(top):
        found = {}
        for parent, folders, files in os.walk(top):
            for path in (os.path.join(parent, name) for name in (*folders, *files)):
                mode = os.lstat(path).st_mode
                leads_to = os.path.relpath(os.path.realpath(path), os.path.realpath(top))
                content = stat.S_ISREG(mode) and open(path).read()
                found[os.path.relpath(path, top)] = (stat.filemode(mode), leads_to, content)
        return ascii(sorted(found.items()))
    if __name__ == "__main__":
        print("tree", describe(sys.argv[1]))
"""


def outputs(cluster, job, tmp_path):
    return read_tree(Path(cluster.run("outputs", job, "--download", tmp_path).stdout.strip()))


def listed(cluster, job):
    return [file.path for file in cluster.client.list_outputs(job).files]


def printed(cluster, job, start, **filters):
    return [line[len(start) :] for line in cluster.lines(job, **filters) if line.startswith(start)]


def test_what_a_job_writes_in_its_folder_is_kept_and_its_code_and_scratch_are_not(
    cluster, tmp_path
):
    command = (
        "echo weights > model.pt; echo more >> changed.txt; rm gone.txt; echo x >> filled.txt;"
        "mkdir -p data/a runs .cache env __pycache__; touch data/a/x .cache/y __pycache__/z.pyc;"
        "touch env/pyvenv.cfg runs/x.tmp $HOME/h; echo big > data/keep; echo k > keep.tmp;"
        'cd "$YARN_GPU_OUTPUT_DIR"; echo own > own.tmp; ln -s "$OLDPWD/model.pt" best.pt;'
        'ln -s "$OLDPWD/data/keep" linked'
    )
    files = dict.fromkeys(("code.py", "changed.txt", "gone.txt", "filled.txt"), "old\n")
    job = cluster.submit(
        command, files, scratch=["data/", "*.tmp", "!keep.tmp"], templates=["filled.txt"]
    )
    status = cluster.succeeds(job)
    assert outputs(cluster, job, tmp_path) == {
        "model.pt": "weights\n",
        "best.pt": "weights\n",
        "changed.txt": "old\nmore\n",
        "keep.tmp": "k\n",
        "own.tmp": "own\n",
        "linked": "big\n",
    }
    assert (status["checkpoint"], status["attempts"][0]["warnings"]) == (None, [])
    assert "5 files, 27B" in cluster.run("status", job).stdout


def test_output_dir_narrows_the_outputs_and_scratch_can_keep_nothing_else(cluster, tmp_path):
    command = "echo a > other; mkdir real; echo b > real/w; echo c > out/c; ln -s ../real out/best"
    narrowed = cluster.submit(command, output_dir="out")
    clean = cluster.submit("echo a > other; echo c > out/c", output_dir="out", scratch=["*"])
    for job in (narrowed, clean):
        cluster.succeeds(job)
    assert outputs(cluster, narrowed, tmp_path) == {"c": "c\n", "best/w": "b\n"}
    assert cluster.status(clean)["kept_files"]["count"] == 1


def test_a_script_with_its_own_folder_goes_on_from_its_last_save(cluster, gate, tmp_path):
    job = cluster.submit(
        "python train.py", {"train.py": OWN_FOLDER}, checkpoint={}, env={"GATE": str(gate)}
    )
    cluster.until(job, lambda _: "results.txt" in listed(cluster, job))
    for attempt in (1, 2):
        cluster.until_printed(job, "start", attempt)
        cluster.until(job, lambda _, n=attempt: printed(cluster, job, "saved ", attempt=n))
        suspend(cluster, job)
        cluster.client.resume(job)
    cluster.until_printed(job, "start", 3)
    gate.touch()
    cluster.succeeds(job)
    saved = list(map(int, printed(cluster, job, "saved ")))
    assert saved == list(range(1, len(saved) + 1))
    assert outputs(cluster, job, tmp_path)["out/state.json"] == str(saved[-1])
    last = Path(cluster.run("checkpoints", job, "--download", tmp_path).stdout.strip())
    assert read_tree(last) == {"out/state.json": str(saved[-1]), "results.txt": ""}

    # The folder is all that the job saved, so another job starts from that.
    file = cluster.job_file("cat out/state.json results.txt", {"results.txt": "/mine"})
    other = cluster.run("submit", file, "--from", job).stdout.strip()
    cluster.succeeds(other)
    assert cluster.lines(other)[-1] == f"{saved[-1]}/mine"


@pytest.mark.parametrize("opened", ["for each row", "once"])
def test_rows_that_are_appended_over_several_slices_are_there_once_each(cluster, tmp_path, opened):
    script = f"""
        import time
        from yarn_gpu import training
        run = training.attach(total_steps=20)
        held = open("results/rows.csv", "a")
        for step in range(run.step + 1, 21):
            print("row", step, file=held if {opened == "once"} else open("results/rows.csv", "a"))
            if run.step_done(step):
                with run.checkpoint() as folder:
                    (folder / "w").write_text(str(step))
            time.sleep(0.2)
    """
    job = cluster.submit(
        "python t.py", {"t.py": script}, output_dir="results", checkpoint={}, time_slice="2s"
    )
    assert len(cluster.succeeds(job)["attempts"]) >= 2
    rows = "".join(f"row {step}\n" for step in range(1, 21))
    assert outputs(cluster, job, tmp_path) == {"rows.csv": rows}


def test_rows_after_the_last_save_do_not_come_back_after_a_crash(cluster, tmp_path):
    script = """
        import os
        from yarn_gpu import training
        import time
        run = training.attach(total_steps=9)
        for step in range(run.step + 1, 10):
            with open(f"rows-{run.rank}.csv", "a") as file:
                print(step, file=file)
            if step == 5 and not run.resume_from:
                time.sleep(600) if run.rank else None
                while not os.path.exists(os.environ["GATE"]):
                    time.sleep(0.05)
                raise SystemExit(1)
            if run.step_done(step):
                with run.checkpoint() as folder:
                    (folder / f"w-{run.rank}").write_text(str(step))
    """
    keys = {"checkpoint": {"every": "3 steps"}, "retries": 1, "ranks_per_worker": 2}
    job = cluster.submit("python t.py", {"t.py": script}, env={"GATE": str(tmp_path / "g")}, **keys)
    cluster.until(job, lambda _: names(cluster, job))
    (tmp_path / "g").touch()
    cluster.succeeds(job)
    rows = "".join(f"{step}\n" for step in range(1, 10))
    assert outputs(cluster, job, tmp_path) == {"rows-0.csv": rows, "rows-1.csv": rows}


@pytest.mark.parametrize("call", ["run.log(loss=0.5)", "run.step_done(step)"])
def test_a_script_that_uses_the_library_only_to_report_is_saved_like_any_other(cluster, call):
    script = f"""
        import os, pathlib, time
        from yarn_gpu import training
        run = training.attach()
        state = pathlib.Path(os.environ["YARN_GPU_CHECKPOINT_DIR"], "model.pt")
        if state.exists():
            print("found", state.read_text())
            state.write_text("last")
            raise SystemExit
        state.write_text("first")
        for step in range(1, 10**6):
            {call}
            print("up")
            time.sleep(0.1)
    """
    job = cluster.submit("python t.py", {"t.py": script}, checkpoint={"grace": "20s"})
    cluster.until_printed(job, "up")
    assert suspend(cluster, job)["attempts"][0]["warnings"] == []
    cluster.client.resume(job)
    cluster.succeeds(job)
    assert printed(cluster, job, "found ") == ["first"]
    assert b"".join(cluster.client.download_checkpoint(job, "last")[1]) == b"last"


@pytest.mark.parametrize("where", ["work", "output", "checkpoint", "library"])
def test_any_name_and_links_modes_and_empty_folders_come_back(cluster, tmp_path, where):
    folder = {
        "work": "$PWD/tree",
        "output": "$YARN_GPU_OUTPUT_DIR",
        "checkpoint": "$YARN_GPU_CHECKPOINT_DIR",
        "library": "$YARN_GPU_RESUME_FROM",
    }[where]
    save = """
        import subprocess
        from yarn_gpu import training
        with training.attach().checkpoint() as folder:
            subprocess.run(["bash", "make.sh", folder], check=True)
    """
    make = f'here=$PWD; mkdir -p "$1"; cd "$1"; {ODD_TREE}\npython "$here/describe.py" .'
    first = "python save.py" if where == "library" else f'bash make.sh "{folder}"'
    job = cluster.submit(
        f'if [ $YARN_GPU_ATTEMPT = 1 ]; then {first}; else python describe.py "{folder}"; fi',
        {"make.sh": make, "describe.py": DESCRIBE, "save.py": save},
        checkpoint={},
    )
    cluster.succeeds(job)
    if where in ("checkpoint", "library"):
        found = cluster.run("checkpoints", job, "--download", tmp_path).stdout.strip()
        scope = {}
        exec(textwrap.dedent(DESCRIBE), scope)
        assert [scope["describe"](found)] == printed(cluster, job, "tree ")
    else:
        found = Path(cluster.run("outputs", job, "--download", tmp_path).stdout.strip())
        found /= "tree" if where == "work" else ""
        assert (found / os.fsdecode(b"\xff\n-")).read_text() == "x\n"
        assert (found / "latest/50%/model.pt").read_text() == "w\n"
        assert stat.S_IMODE((found / "run.sh").stat().st_mode) == 0o750
    cluster.client.resume(job)
    cluster.succeeds(job)
    before, after = printed(cluster, job, "tree ")
    assert (before, "lrwx" in before) == (after, True)


def test_each_worker_gets_its_own_files_back_and_all_get_what_only_one_wrote(cluster):
    command = """
        echo "has $RANK:" $(cat own shared old 2> /dev/null) $(ls *.txt)
        case $YARN_GPU_ATTEMPT-$RANK in
          1-0) echo zero > own; echo v1 > shared; echo old > old; rm shipped.txt ;;
          1-1) echo one > own ;;
          2-0) echo v2 > shared; echo zero > own; rm old ;;
        esac
    """
    files = {"shipped.txt": "", "code.txt": ""}
    job = cluster.submit(command, files, workers=2, checkpoint={})
    for changes in ((), (), ("--set", "workers=3")):
        cluster.succeeds(job)
        cluster.run("resume", job, *changes)
    status = cluster.succeeds(job)
    assert [sorted(printed(cluster, job, "has ", attempt=n)) for n in (2, 3, 4)] == [
        ["0: zero v1 old code.txt", "1: one v1 old code.txt"],
        ["0: zero v2 code.txt", "1: one v2 code.txt"],
        ["0: zero v2 code.txt", "1: zero v2 code.txt", "2: zero v2 code.txt"],
    ]
    assert "got worker 0's version of" in status["attempts"][3]["warnings"][0]
    assert listed(cluster, job) == ["own", "shared", "worker-1/own"]


def test_each_worker_gets_its_own_file_of_a_library_save_back(cluster):
    script = """
        from yarn_gpu import training
        run = training.attach()
        if run.resume_from:
            print("loaded", run.rank, (run.resume_from / "state.txt").read_text())
        run.step_done(run.step + 1)
        with run.checkpoint() as folder:
            (folder / "state.txt").write_text(f"of-{run.rank}")
    """
    job = cluster.submit("python t.py", {"t.py": script}, workers=3, checkpoint={})
    cluster.succeeds(job)
    cluster.client.resume(job)
    cluster.succeeds(job)
    assert sorted(printed(cluster, job, "loaded ")) == ["0 of-0", "1 of-1", "2 of-2"]


HANDLER = """
    import signal, sys, time
    def save(*_):
        open("model.pt", "w").write("half trained")
        print("saved")
        sys.exit(0)
    signal.signal(getattr(signal, sys.argv[1]), save)
    print("up")
    time.sleep(600)
"""


@pytest.mark.parametrize(
    ("command", "signal"),
    [
        ("python t.py SIGTERM && echo PUBLISHED", "SIGTERM"),
        ("python t.py SIGINT | tee train.log; echo PUBLISHED", "SIGINT"),
        ("trap '' TERM; timeout 1h python t.py SIGUSR1 && echo PUBLISHED", "SIGUSR1"),
        ("trap 'rm -f x' EXIT; python t.py SIGTERM; echo PUBLISHED", "SIGTERM"),
        (
            "python -c \"import os; os.system('python t.py SIGTERM'); print('PUBLISHED')\"",
            "SIGTERM",
        ),
    ],
)
def test_nothing_runs_after_a_program_that_saved_for_a_stop(cluster, command, signal):
    job = cluster.submit(command, {"t.py": HANDLER}, checkpoint={"signal": signal})
    cluster.until_printed(job, "up")
    status = suspend(cluster, job)
    assert (cluster.lines(job), status["attempts"][0]["warnings"]) == (["up", "saved"], [])
    assert b"half trained" in b"".join(cluster.client.download_checkpoint(job, "last")[1])


def test_new_code_replaces_only_what_differs_and_never_what_the_job_changed(cluster):
    files = {"code": "1", "settings": "a", "notes": "n"}
    file = cluster.job_file(
        "echo has $(cat code settings notes); echo b >> settings; chmod +x code",
        files,
        checkpoint={},
    )
    job = cluster.run("submit", file).stdout.strip()
    cluster.succeeds(job)
    (file.parent / "code").write_text("2")
    cluster.run("resume", job, "--update-code", "--follow")
    assert printed(cluster, job, "has ") == ["1an", "2ab n"]
    (file.parent / "settings").write_text("z")
    said = cluster.run("resume", job, "--update-code", code=1).stderr
    assert "settings" in said
    assert cluster.status(job)["state"] == "SUCCEEDED"


def test_old_versions_are_pruned_with_their_checkpoints_and_nothing_is_stored_twice(cluster):
    command = """
        [ -e fixed.bin ] || head -c 5000000 /dev/urandom > fixed.bin
        ln -f fixed.bin "$YARN_GPU_OUTPUT_DIR/fixed.bin"
        head -c 6000000 /dev/urandom > model.pt; echo up; sleep 600
    """
    job = cluster.submit(command, checkpoint={"keep": 1})
    for attempt in (1, 2, 3):
        cluster.until_printed(job, "up", attempt)
        folder = Path(suspend(cluster, job)["folder"])
        assert sum(file.stat().st_size for file in folder.glob("files/attempt-*/*/*")) == 11_000_000
        cluster.client.resume(job)


def test_past_the_limit_the_newest_files_are_stored_and_no_job_succeeds_without_results(tmp_path):
    fill = "mkdir data; head -c 3000000 /dev/zero > data/big; sleep 0.05; echo w > model.pt"
    with LocalCluster(tmp_path / "home", max_kept_size="2MiB") as cluster:
        waits = cluster.submit(f"{fill}; sleep 600")
        fails = cluster.submit(fill)
        has_results = cluster.submit(f'{fill}; echo r > "$YARN_GPU_OUTPUT_DIR/r"')
        status = cluster.until(waits, lambda s: s["attempts"] and s["attempts"][0]["warnings"])
        assert "The largest: data/ (2.861MiB)" in status["attempts"][0]["warnings"][0]
        status = cluster.until_state(fails, "FAILED")
        assert (status["reason"], "scratch" in status["message"]) == ("FILES_NOT_STORED", True)
        assert listed(cluster, fails) == ["model.pt"]
        cluster.succeeds(has_results)
        assert listed(cluster, has_results) == ["model.pt", "r"]


def test_status_names_a_large_folder_that_looks_like_downloaded_data(cluster):
    job = cluster.submit("mkdir -p a/data; truncate -s 60M a/data/x model.pt")
    [warning] = cluster.succeeds(job)["attempts"][0]["warnings"]
    assert "a/data/ (60MiB), which looks like downloaded data" in warning
    assert json.loads(cluster.run("status", job, "--json").stdout)["kept_files"]["count"] == 2


def test_writes_through_a_memory_map_are_stored(cluster, tmp_path):
    script = """
        import mmap
        from yarn_gpu import training
        run = training.attach()
        with open("table.npy", "w+b") as file:
            file.truncate(2)
            table = mmap.mmap(file.fileno(), 0)
        for step in range(1, 11):
            table[:] = b"%02d" % step
            if run.step_done(step):
                with run.checkpoint() as folder:
                    (folder / "w").touch()
    """
    job = cluster.submit("python t.py", {"t.py": script}, checkpoint={"every": "3 steps"})
    cluster.succeeds(job)
    assert outputs(cluster, job, tmp_path) == {"table.npy": "10"}


def test_an_absolute_path_that_a_job_noted_leads_to_its_restored_file(cluster):
    command = """
        [ -e elsewhere ] && { cat "$(cat last_checkpoint)"; grep -c "$PWD" elsewhere; exit 0; }
        echo weights > epoch_1.pth; realpath epoch_1.pth > last_checkpoint; echo $PWD/x > elsewhere
    """
    job = cluster.submit(command, checkpoint={})
    cluster.succeeds(job)
    cluster.run("resume", job, "--follow")
    assert cluster.lines(job)[-2:] == ["weights", "0"]
