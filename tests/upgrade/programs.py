"""Jobs that are written as the release's manual says. Each runs until the file $GATE exists."""

ODD_NAME = "eval 12:30 100%.txt"

# Takes at least four steps.
LIBRARY = f"""
    import itertools, json, os, pathlib, sys, time
    from yarn_gpu import training

    run = training.attach()
    if run.resume_from:
        files = sorted(path for path in run.resume_from.rglob("*") if path.is_file())
        state = {{str(path.relative_to(run.resume_from)): path.read_text() for path in files}}
        print("resumed", run.step, json.dumps(state))
    last = run.step + 4
    for step in itertools.count(run.step + 1):
        run.log(loss=abs(step - 2))
        if run.step_done(step):
            with run.checkpoint() as folder:
                (folder / "shards").mkdir(exist_ok=True)
                (folder / f"shards/{{run.rank}}").write_text(f"weights of step {{step}}")
                (folder / "rng.txt").write_text(f"of rank {{run.rank}}")
        if step == last:
            print("up")
        if step >= last:
            if os.path.exists(os.environ["GATE"]):
                break
            time.sleep(0.2)
    if os.environ.get("FAILING_ATTEMPT") == os.environ["YARN_GPU_ATTEMPT"]:
        sys.exit(3)
    outputs = pathlib.Path(os.environ["YARN_GPU_OUTPUT_DIR"])
    (outputs / "{ODD_NAME}").write_text("accuracy 0.97")
    (outputs / "rank.txt").write_text(str(run.rank))
    print("finished")
"""

# Only its first attempt writes `data/table`, so later checkpoints refer to the first one's copy.
PLAIN = """
    import os, pathlib, time

    folder = pathlib.Path(os.environ["YARN_GPU_CHECKPOINT_DIR"])
    count = 1
    if "YARN_GPU_RESUME_FROM" in os.environ:
        count += int((folder / "count").read_text())
        print("resumed", count - 1, (folder / "data/table").read_text())
    else:
        (folder / "data").mkdir()
        (folder / "data/table").write_text("written once")
    (folder / "count").write_text(str(count))
    print("step", count, "score", count)
    print("up")
    while not os.path.exists(os.environ["GATE"]):
        time.sleep(0.1)
    os.makedirs("results/plots", exist_ok=True)
    pathlib.Path("results/plots/a:b.txt").write_text(f"count {count}")
    print("finished")
"""
