"""A scheduler with two users, two queues, and a job for each thing that the dashboard shows."""

import contextlib
import sys
import textwrap
from types import SimpleNamespace

from harness import ENDED, LocalCluster, until
from people import with_token

from yarn_gpu.spec import load_spec
from yarn_gpu.v1.api_pb2 import ResumeJobRequest
from yarn_gpu.v1.api_pb2_grpc import SchedulerServiceStub

LONG_NAME = "Überlang-fine-tuning-of-the-multilingual-encoder-on-the-second-clicks-data-set-final"
PAGE = "<script>alert(1)</script>"
ODD_NAME = 'a "b";\r\nSet-Cookie: c=ü.html'
BIG = bytes(range(256)) * 20_000
TRAINED = f"""
    import math, os, pathlib, random
    from yarn_gpu import training

    out = pathlib.Path(os.environ["YARN_GPU_OUTPUT_DIR"])
    (out / "samples").mkdir()
    for number in range(60):
        (out / f"samples/{{number:02}}.txt").write_text(str(number) * number)
    (out / "page.html").write_text({PAGE!r})
    (out / {ODD_NAME!r}).write_text({PAGE!r})
    (out / os.fsdecode(b"latin-\\xe9")).write_text("old")
    (out / "big.bin").write_bytes(bytes(range(256)) * 20_000)
    run, chance = training.attach(total_steps=20_000), random.Random(1)
    for step in range(1, 20_001):
        loss = 2 * math.exp(-step / 5000) + 0.1 + chance.random() / 50
        run.log(loss=math.nan if chance.random() < 0.01 else loss)
        if step % 1000 == 0:
            run.log(accuracy=0.99999, delta=1 - step / 15_000)
            run.log(**{{f"grad_{{layer}}": 10.0 ** (-layer * step / 4000) for layer in range(8)}})
        run.step_done(step)
    with run.checkpoint() as folder:
        os.chdir(folder)
        os.makedirs("shards/empty")
        pathlib.Path("shards/0.bin").write_bytes(b"zero" * 1000)
        pathlib.Path("blank").touch()
        pathlib.Path("load.sh").write_text("echo load")
        os.chmod("load.sh", 0o755)
        os.symlink("shards/0.bin", "latest")
"""
TUNED = """
    import math, sys
    from yarn_gpu import training

    run, rate = training.attach(), float(sys.argv[1])
    for step in range(1, 201):
        run.log(loss=0.5 + math.exp(-rate * step) + rate / 10_000)
        run.step_done(step)
    if rate > 1:
        print(*["\\x1b[35m  File 'train.py', in forward\\x1b[0m"] * 30, sep="\\n", file=sys.stderr)
        print("\\x1b[1;35mValueError\\x1b[0m: the rate is <b>too high", file=sys.stderr)
        sys.exit("[W101] The process group was not destroyed.")
"""
COUNTED = """
    import os, pathlib
    from yarn_gpu import training

    run, attempt = training.attach(), os.environ["YARN_GPU_ATTEMPT"]
    pathlib.Path("result.txt").write_text(f"of attempt {attempt}")
    run.log(score=int(attempt))
    run.step_done(1)
"""


def python(program, *arguments):
    return [sys.executable, "-c", textwrap.dedent(program), *arguments]


def spec_of(person, **keys):
    return load_spec(person.job_file(**{"queue": "research", **keys})).to_proto()


def submit(person, name, command, **keys):
    """Submit through the API, since the command line would take a second for each job."""
    return person.client.submit_message(spec_of(person, name=name, command=command, **keys))


def resume_from_start(person, job, **changes):
    spec = spec_of(person, **person.status(job)["spec"] | changes)
    request = ResumeJobRequest(job_id=job, spec=spec, from_start=True)
    person.client.unary(person.client.stub(SchedulerServiceStub).ResumeJob, request)


@contextlib.contextmanager
def dashboard_scene(home):
    queues = {"research": {"guaranteed_gpus": 2}, "product": {"guaranteed_gpus": 2, "max_gpus": 6}}
    queues["short"] = {"max_time_limit": "2s"}
    with LocalCluster(home, listen="127.0.0.1:0", queues=queues, max_grace="10m") as cluster:
        one, two = with_token(cluster, "user1"), with_token(cluster, "user2")
        scene = SimpleNamespace(cluster=cluster, one=one, two=two)
        holding = {"resources": {"gpus": 2}, "time_limit": "2h", "avoid_nodes": ["simulated-2"]}
        scene.holder = submit(one, "pretrain", "echo up; sleep 3000", **holding).id
        scene.trained = submit(one, "resnet", python(TRAINED), checkpoint={}).id
        grid = {"params": {"lr": 0}, "sweep": {"grid": {"lr": [0.2, 0.1, 2]}}}
        scene.sweep = submit(one, "tuning", python(TUNED, "${params.lr}"), **grid).sweep_id
        scene.counted = submit(one, "counted", python(COUNTED)).id
        said = 'echo "rank $RANK at ${params.lr}"'
        scene.changed = submit(one, "changed", said, params={"lr": 0.1}, ranks_per_worker=2).id
        later = {"after": {"ended": scene.holder}}
        scene.cancelled = submit(one, LONG_NAME, "true", **later).id
        one.client.cancel(scene.cancelled)
        # It shares a node with the other holder.
        scene.neighbour = submit(two, "embed", "sleep 3000", **holding).id
        gang = {"workers": 2, "resources": {"gpus": 3}, "queue": "product"}
        scene.waiting = submit(one, "large", "true", **gang).id
        grid = {"params": {"seed": 0}, "sweep": {"grid": {"seed": list(range(27))}}}
        submit(two, "seeds", "true ${params.seed}", after={"ended": scene.neighbour}, **grid)

        def have_ended():
            return all(one.status(str(number))["state"] in ENDED for number in range(2, 9))

        until(have_ended)
        one.until_printed(scene.holder, "up")
        resume_from_start(one, scene.changed, params={"lr": 0.5}, ranks_per_worker=1)
        one.succeeds(scene.changed)
        one.succeeds(scene.trained)
        scene.best, scene.faster, scene.failed = (one.status(number)["id"] for number in "435")
        yield scene
        one.close()
        two.close()
