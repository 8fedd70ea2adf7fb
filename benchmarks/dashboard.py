"""How long the dashboard's pages take to load on a large and busy scheduler.

    .venv/bin/python benchmarks/dashboard.py [--out DIR] [--tiny] [--rounds N]

The scheduler is real, on the local backend, with simulated nodes of 8 GPUs. Jobs of 4 GPUs fill
them. Those are admitted, but the backend starts no process for them, so they send no reports. They,
the waiting jobs and the large job's first attempt are written beforehand, in the scheduler's own
formats. So is a finished sweep, whose jobs each have a curve. The large job's second attempt really
runs, and prints ten lines a second. Meanwhile short jobs with no GPU are submitted one after
another, pass the queue and really run.

A page has loaded when every part of it has been drawn with its data, in a window whose cache is
empty; the queue's estimates follow, and are timed apart. The first round, which also finds the
scheduler's caches empty, counts like the rest.
"""

import concurrent.futures
import contextlib
import json
import math
import random
import subprocess
import sys
import threading
import time
from array import array
from pathlib import Path

import common
from browsing import chromium, login, visit, window
from harness import LocalCluster, until
from past import DAY, past_job

from yarn_gpu.errors import UnreachableError
from yarn_gpu.spec import JobSpec, ResourceRequest
from yarn_gpu.storage.job_folder import JobFolder
from yarn_gpu.storage.log_files import Line, encode_line
from yarn_gpu.storage.metrics import files
from yarn_gpu.storage.metrics.points import Points
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu_scheduler.core.model.gangs import Group
from yarn_gpu_scheduler.core.model.jobs import Job, JobRequest, State, Sweep
from yarn_gpu_scheduler.core.model.resources import Resources
from yarn_gpu_scheduler.core.model.training import Progress
from yarn_gpu_scheduler.state.journal import Journal

SERVE = "--as-the-scheduler"
POINTS_A_FILE = 131_072
SWEEP_POINTS = 10_000
CHUNK_BYTES = 1 << 20
TICKER = "import time\nwhile True: print('tick', time.time(), flush=True); time.sleep(0.1)"
# Once the page says that it has its data, and the next frame has been drawn.
LOADED = """new MutationObserver(() => requestAnimationFrame(() => setTimeout(() => {
  document.body.dataset.loadedMs ??= performance.now();
}))).observe(document, { subtree: true, attributeFilter: ["data-ready"] });"""


def main():
    parser = common.options(__doc__, rounds=5)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--points", type=int, default=1_000_000)
    parser.add_argument("--sweep-jobs", type=int, default=200)
    parser.add_argument("--log-mib", type=int, default=1024)
    parser.add_argument("--screenshots", action="store_true", help="save each page in --out")
    args = common.parse(parser, nodes=60, jobs=60, points=2000, sweep_jobs=10, log_mib=2)
    report = common.Report("dashboard", args)
    with common.scratch_home() as scratch:
        cluster = Prepared(scratch / "cluster", args)
        try:
            measure(cluster, args, report)
        finally:
            cluster.stop()
    for name in report.samples["Page load"]:
        report.target(
            f"Slowest load of {name}, s", max(report.samples["Page load"][name]), at_most=1
        )
    slowest = max(report.samples["Printed line to logs --follow"][""])
    report.target("Slowest printed line to logs --follow, s", slowest, at_most=1)
    report.finish("Page load")


def serve(config):
    """`yarn-gpu serve`, but the jobs that fill the cluster get no master."""
    from yarn_gpu_scheduler.backends.local import LocalBackend
    from yarn_gpu_scheduler.server.serve import serve

    launch, applications, idle = LocalBackend.launch, LocalBackend.applications, {}

    def launch_few(backend, order):
        if not order.task.spec.name.startswith("filler"):
            return launch(backend, order)
        idle[f"idle-{order.allocation}"] = order.label
        return f"idle-{order.allocation}"

    LocalBackend.launch = launch_few
    LocalBackend.applications = lambda backend, *_: applications(backend) | idle
    serve(Path(config))


class Prepared(LocalCluster):
    def __init__(self, home, args):
        self._args = args
        local = {"nodes": args.nodes, "gpus": 8}
        wrapper = (sys.executable, __file__, SERVE)
        super().__init__(home, wrapper=wrapper, local=local, start_timeout="1h")

    def start(self):
        self.state_dir.mkdir()
        path, holders = self.state_dir / "journal.db", 2 * self._args.nodes
        with contextlib.closing(Journal(path)) as journal, journal.transaction():
            self.large = self._large_job(journal)
            for number in range(2, holders + 1):
                self.last_holder = self._filler(journal, number, 1, 4)
            for number in range(holders + 1, holders + 1 + self._args.jobs):
                self._filler(journal, number, 1 + number % 4, 2 ** (number % 3 + 1))
            self._sweep(journal, holders + 1 + self._args.jobs)
        super().start()

    def _add(self, journal, job, spec):
        folder = f"{self.state_dir}/jobs/{job.id}"
        task = Task(job_id=job.id, owner=job.owner, spec=spec.to_proto(), folder=folder)
        journal.add(job, task, f"request-{job.id}")
        journal.save(job, "JobSubmitted", job.submit_s)
        return JobFolder(folder)

    def _filler(self, journal, number, workers, gpus):
        owner, size = f"user{number % 50}", Resources(gpus, gpus, 1024 * gpus)
        submit_s = time.time() - 3600 + number / 100
        job = Job(
            f"{number}-bcdfg",
            number,
            owner,
            submit_s,
            JobRequest((Group(workers, size),), time_limit_s=DAY),
        )
        asked = ResourceRequest(gpus=gpus)
        spec = JobSpec(name=f"filler-{number}", command="true", workers=workers, resources=asked)
        self._add(journal, job, spec)
        return job.id

    def _large_job(self, journal):
        job = past_job(1, state=State.PENDING, gpus=4, time_limit_s=2 * DAY)
        spec = JobSpec(
            name="large", command=("python", "-c", TICKER), resources=ResourceRequest(gpus=4)
        )
        folder, start_s = self._add(journal, job, spec), job.submit_s
        write_curve(folder, self._args.points, start_s)
        line = encode_line(Line(start_s, 0, "stdout", "step 123456 loss 0.4321 accuracy 0.8765"))
        chunk = line * -(-CHUNK_BYTES // len(line))
        for index in range(self._args.log_mib):
            folder.logs(1, 0).write(index * len(chunk), chunk)
        return job.id

    def _sweep(self, journal, first):
        size = self._args.sweep_jobs
        self.sweep = Sweep(f"sweep-{first}-bcdfg", "tuning", size, None, "loss", "min")
        self.swept = []
        for number in range(first, first + size):
            progress = Progress(SWEEP_POINTS, SWEEP_POINTS, {"loss": 1 / number})
            job = past_job(number, sweep=self.sweep, progress=progress)
            spec = JobSpec(name="tuning", command="true ${params.n}", params={"n": str(number)})
            write_curve(self._add(journal, job, spec), SWEEP_POINTS, job.submit_s)
            self.swept.append(job.id)

    def is_full(self):
        # Admitting a whole cluster's jobs at once can keep the scheduler from answering.
        with contextlib.suppress(UnreachableError):
            allocations = self.status(self.last_holder)["allocations"]
            launched = allocations and allocations[-1]["application_id"]
            return launched and self.status(self.large)["state"] == "RUNNING"
        return False

    def stop(self):
        """Without cancelling the jobs one by one."""
        self.kill()
        self.close()
        for module in ("yarn_gpu.master", "yarn_gpu.worker"):
            for process in self.containers(module):
                process.kill()


def write_curve(folder, total, start_s):
    folder.store.make_folder(0o700)
    chance = random.Random(1)
    for start in range(0, total, POINTS_A_FILE):
        steps = range(start + 1, min(total, start + POINTS_A_FILE) + 1)
        values = (math.exp(-4 * step / total) + chance.random() / 20 for step in steps)
        times = (start_s + 3600 * step / total for step in steps)
        points = Points(array("Q", steps), array("d", values), array("d", times))
        file = files.File(1, 0, start, steps[-1], files.digest_of(["loss"]))
        folder.store.create(file.path, files.encode({"loss": points}))


def measure(cluster, args, report):
    until(cluster.is_full)
    link = login(cluster.client)
    compared = [cluster.large, *cluster.swept[:4]]
    pages = {
        "the cluster": ("", ".node", args.nodes),
        "the queue": ("queue", "[aria-label=Waiting] tbody tr", 25),
        "the job": (f"jobs/{cluster.large}", ".log .row", 200),
        "the search": ("queue?text=FILLER-1", "tbody tr", 10),
        "the queues and users": ("usage", "[aria-label=Users] tbody tr", 50),
        "the sweep": (f"sweeps/{cluster.sweep.id}", ".readings li", 8),
        "the comparison": (f"compare?jobs={','.join(compared)}", ".readings li", len(compared)),
    }
    with chromium() as browser, window(browser) as page:
        page.add_init_script(LOADED)
        visit(page, link.link)
        devtools = page.context.new_cdp_session(page)
        with beside(submit_short_jobs, cluster, report), beside(follow, cluster, report):
            for _ in range(args.rounds):
                for name, (path, selector, least) in pages.items():
                    page.goto("about:blank")
                    devtools.send("Network.clearBrowserCache")
                    page.goto(link.url + path, wait_until="commit")
                    loaded_ms = float(
                        page.locator("[data-loaded-ms]").get_attribute("data-loaded-ms")
                    )
                    report.add("Page load", name, loaded_ms / 1000)
                    assert page.locator(selector).count() >= least, page.inner_text("main")
                    if path == "queue":
                        page.wait_for_selector("td.estimate:has-text('In about')")
                        report.add("First estimate", "", page.evaluate("performance.now()") / 1000)
                    if path.startswith("jobs"):
                        label = page.locator(".chart .plot").get_attribute("aria-label")
                        assert f"{args.points:,} points" in label, label
                    if args.screenshots and args.out:
                        page.screenshot(path=args.out / f"dashboard-{name.split()[1]}.png")


@contextlib.contextmanager
def beside(work, *args):
    """`work` runs until the event that it is given last is set."""
    done = threading.Event()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        running = pool.submit(work, *args, done)
        try:
            yield
        finally:
            done.set()
        running.result()


def submit_short_jobs(cluster, report, done):
    spec = JobSpec(command="true", time_limit_s=60).to_proto()
    while True:
        began_s = time.time()
        job = cluster.client.submit_message(spec)
        report.add("A short job", "submit answered", time.time() - began_s)
        started = cluster.client.wait(job.id).attempts[0].start_time
        report.add("A short job", "running", started.ToNanoseconds() / 1e9 - began_s)
        if done.wait(2):
            return


def follow(cluster, report, done):
    command = [cluster.program, "logs", cluster.large, "--follow", "--tail", "0", "--json"]
    options = {"env": cluster.env, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, **options) as reader:
        for line in reader.stdout:
            printed_s = float(json.loads(line)["text"].split()[1])
            report.add("Printed line to logs --follow", "", time.time() - printed_s)
            if done.is_set():
                break
        reader.kill()


if __name__ == "__main__":
    if sys.argv[1:2] == [SERVE]:
        serve(sys.argv[-1])
    else:
        main()
