"""How long a gang takes to start, and how long GPUs stand idle between gangs, beside plain skein.

    .venv/bin/python benchmarks/start_latency.py [--short] [--rounds N] [--out DIR]

A gang is two containers of 4 GPUs, which fill the cluster and note the time as they start and end.
The contenders take turns on one Hadoop. A turn begins with a cold start, on a cluster with no
application. In yarn-gpu's turn a matching gang is then queued behind the first, as in a sweep, and
a third is submitted once the cluster is idle again. Without --short, a gang of another size is
queued next, and an urgent one preempts that. A running gang ends only once the master of the one
behind it is up. A first round of starts warms the caches, and is discarded.
"""

import contextlib
import fcntl
import itertools
import json
import random
import shlex
import sys
import tempfile
import time
from pathlib import Path

import common

from yarn_gpu.containers.skein_library import skein
from yarn_gpu.storage.store import open_store
from yarn_gpu_scheduler.backends.yarn.driver import Driver
from yarn_gpu_scheduler.backends.yarn.job_root import publish_master_jar
from yarn_gpu_scheduler.hadoop.java import MASTER_JAR, MASTER_VARIABLES

OURS, PLAIN, TUNED = "yarn-gpu", "plain skein", "skein with our tuning"
START, NEXT = "A cold start", "A user's next job"
SWEEP, GAP = "GPUs idle between a sweep's jobs", "GPUs idle between other queued gangs"
PREEMPTION = "GPUs idle in a preemption"
PHASES = (
    "1. Submitting the application",
    "2. Until its master is launched",
    "3. Until its containers are launched",
    "4. Until their code runs",
)
_CPUS = 12
# It takes `save_s` to save, and notes when it has.
SAVER = """
import os, pathlib, sys, time
from yarn_gpu import training
run, rank = training.attach(), os.environ["RANK"]
for step in range(run.step + 1, 10**9):
    time.sleep(0.1)
    if run.step_done(step):
        with run.checkpoint() as folder:
            time.sleep(float(sys.argv[1]))
            pathlib.Path(folder, rank).write_text(str(step))
            pathlib.Path(sys.argv[2], f"end-{rank}").touch()
"""


def main():
    parser = common.options(__doc__, rounds=5, sandbox=True)
    parser.add_argument("--save-s", type=float, default=5, help="how long a preempted gang saves")
    parser.add_argument("--short", action="store_true", help="only what the targets need")
    args = common.parse(parser)
    report = common.Report("start_latency", args)
    with common.hadoop_sandbox(args) as yarn, contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="yarn-gpu-")))
        # Both baselines get a warm driver with our HDFS settings, and start no command.
        driver = stack.enter_context(contextlib.closing(Driver(scratch / "driver")))
        bench = Bench(yarn, scratch, stack.enter_context(driver.client()), args.save_s)
        contenders = [OURS, PLAIN, TUNED]
        for name in () if args.tiny else (OURS, TUNED):
            bench.start_cold(name, lambda *_: None)
            bench.clear()
        for number in range(args.rounds):
            # Each round has another order, so that none always follows the same.
            shift = number % len(contenders)
            for name in contenders[shift:] + contenders[:shift]:
                bench.turn(name, report.add, is_short=args.short or args.tiny)
            report.save()
    plain, tuned = report.median(START, PLAIN), report.median(START, TUNED)
    report.target(f"{START}, over {TUNED}", report.median(START, OURS) / tuned, at_most=1.1)
    for measure, at_most in ((NEXT, 0.3), (SWEEP, 0.1)):
        ratio = report.median(measure, OURS) / plain
        report.target(f"{measure}, over plain skein's start", ratio, at_most=at_most)
    report.finish(START, NEXT, SWEEP, *PHASES)


class Gang:
    """Its containers run until `end` is called."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        self._gate = (folder / "gate").open("w")
        fcntl.flock(self._gate, fcntl.LOCK_EX)
        here = shlex.quote(str(folder))
        self.starting = f"touch {here}/start-$$"
        self.command = f"{self.starting}; flock -s {here}/gate touch {here}/end-$$"

    def end(self):
        self._gate.close()

    def when_both(self, mark):
        """When the later of its two containers started or ended."""
        until(lambda: len(list(self.folder.glob(f"{mark}-*"))) >= 2, f"a gang's {mark}")
        return max(path.stat().st_mtime for path in self.folder.glob(f"{mark}-*"))


class Bench:
    def __init__(self, yarn, scratch, client, save_s):
        self._yarn, self._scratch, self._client, self._save_s = yarn, scratch, client, save_s
        self._gangs = []
        self._nodes = [node.name for node in yarn.resource_manager.nodes()]
        folder = f"{yarn.conf.get('fs.defaultFS')}/benchmark"
        self._jar = f"{folder}/{publish_master_jar(open_store(folder), 0.2)}"

    def turn(self, name, add, *, is_short):
        running = self.start_cold(name, add)
        if name == OURS:
            running, idle_s = self._hand_over(name, running)
            add(SWEEP, name, idle_s)
            running.end()
            until(lambda: not any(self._yarn.gpus_in_use()), "idle GPUs")
            _between_heartbeats()
            submit_s = self._submit(name, running := self._new_gang())
            add(NEXT, name, running.when_both("start") - submit_s)
        if name != TUNED and not is_short:
            running, idle_s = self._hand_over(name, running, cpus=_CPUS - 1, saves=name == OURS)
            add(GAP, name, idle_s)
        if name == OURS and not is_short:
            time.sleep(1)
            self._submit(name, urgent := self._new_gang(), cpus=_CPUS - 2, priority=1)
            add(PREEMPTION, name, urgent.when_both("start") - running.when_both("end"))
        self.clear()

    def start_cold(self, name, add):
        submit_s = self._submit(name, gang := self._new_gang())
        running_s = gang.when_both("start")
        add(START, name, running_s - submit_s)
        moments = [submit_s, *self._moments(gang), running_s]
        for phase, (from_s, to_s) in zip(PHASES, itertools.pairwise(moments), strict=True):
            add(phase, name, to_s - from_s)
        return gang

    def _hand_over(self, name, running, **keys):
        """Queues a gang and ends the running one. Returns the new one, and how long GPUs idled."""
        self._submit(name, queued := self._new_gang(), **keys)
        until(lambda: self._master_waits(queued), "a queued gang's master", 0.5)
        _between_heartbeats()
        running.end()
        return queued, queued.when_both("start") - running.when_both("end")

    def _new_gang(self):
        self._gangs.append(Gang(self._scratch / f"gang{len(self._gangs):03}"))
        return self._gangs[-1]

    def _submit(self, name, gang, *, cpus=_CPUS, saves=False, priority=0):
        """Returns when it began."""
        if name != OURS:
            spec = self._skein_spec(gang, tuned=name == TUNED)
            began_s = time.time()
            self._client.submit(spec)
            return began_s
        job = {"command": gang.command, "workers": 2, "resources": {"gpus": 4, "cpus": cpus}}
        path = gang.folder / "job" / "job.yaml"
        path.parent.mkdir()
        if saves:
            path.with_name("saver.py").write_text(SAVER)
            saver = shlex.join([sys.executable, "saver.py", str(self._save_s), str(gang.folder)])
            job |= {"command": f"{gang.starting}; exec {saver}", "checkpoint": {}}
        path.write_text(json.dumps(job | {"name": gang.folder.name, "priority": priority}))
        began_s = time.time()
        common.yarn_gpu("submit", path)
        return began_s

    def _skein_spec(self, gang, *, tuned):
        resources = skein.Resources(30720, _CPUS, gpus=4)
        services = {
            f"node{number}": skein.Service(resources, gang.command, nodes=[node])
            for number, node in enumerate(self._nodes)
        }
        master = skein.Master()
        if tuned:
            env = dict(MASTER_VARIABLES)
            master = skein.Master(files={MASTER_JAR: self._jar}, env=env)
        return skein.ApplicationSpec(services, master=master, name=f"skein {gang.folder.name}")

    def _unfinished(self):
        reply = self._yarn.rest("apps?states=NEW,NEW_SAVING,SUBMITTED,ACCEPTED,RUNNING")
        return (reply["apps"] or {}).get("app", [])

    def _application(self, gang):
        named = (each for each in self._unfinished() if each["name"].endswith(gang.folder.name))
        return next(named, {})

    def _master_waits(self, gang):
        application = self._application(gang)
        if application.get("state") != "RUNNING":
            return False
        # Only ours has a script beside skein's Java, and that writes a line once it is up.
        logs = self._yarn.layout.logs.glob(f"*/{application['id']}/*/application.driver.log")
        return application["name"].startswith("skein ") or any(log.stat().st_size for log in logs)

    def _moments(self, gang):
        """When YARN got its application, launched its master, and launched its last container."""
        application = self._application(gang)
        # A NodeManager's launch script creates this file first of all, and leaves it empty.
        files = self._yarn.layout.logs.glob(f"*/{application['id']}/*/prelaunch.err")
        launches_s = sorted(path.stat().st_mtime for path in files)
        return application["startedTime"] / 1000, launches_s[0], launches_s[-1]

    def clear(self):
        """Until the cluster has no application, not even a lingering master."""
        for job in self._yarn.client.list_jobs():
            if not job.HasField("end_time"):
                self._yarn.client.cancel(job.id)
                self._yarn.client.wait(job.id)
        for application in self._unfinished():
            self._client.kill_application(application["id"])
        for gang in self._gangs:
            gang.end()
        nodes = self._yarn.resource_manager.nodes
        until(lambda: not any(node.used.memory_mib for node in nodes()), "an idle cluster", 0.2)
        # YARN shows a container as gone a little before its process is. Nor may every submit come
        # at the same point between two heartbeats.
        time.sleep(random.uniform(1, 2))


def _between_heartbeats():
    """Wait until no particular point between two of YARN's heartbeats."""
    time.sleep(random.uniform(0.5, 1.5))


def until(condition, what, every_s=0.1):
    deadline_s = time.monotonic() + 120
    while not condition():
        if time.monotonic() > deadline_s:
            sys.exit(f"Gave up waiting for {what}.")
        time.sleep(every_s)


if __name__ == "__main__":
    main()
