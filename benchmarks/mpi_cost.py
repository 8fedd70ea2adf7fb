"""What MPI loses under yarn-gpu, beside bare mpiexec, and what the worker itself costs.

    .venv/bin/python benchmarks/mpi_cost.py [--out DIR] [--rounds N] [--no-hadoop]

Each round starts three gangs of two ranks, with the same MPI, flags and transport and no binding:
one under yarn-gpu and two bare. They take turns of at most a second, so that the machine's drift
cancels. The second bare gang is a control: its ratio would be 1 but for noise. During a bare turn
the job's workers, shims and masters are frozen, so that only yarn-gpu's turns pay for them. The
cluster's daemons run throughout.

End to end is examples/digits, from the command's start until it exits.
"""

import contextlib
import itertools
import json
import math
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import common
import psutil
from common import HERE, ROOT, is_ours

BARE, OURS, CONTROL = "bare mpiexec", "yarn-gpu", "bare again"
RANKS = 2
# The measure, its unit, the turns in a round and their seconds.
KINDS = {
    "gpu": ("Step on a simulated GPU", "ms", 4, 1.0),
    "latency": ("All-reduce of 8 bytes", "us", 6, 0.15),
    "bandwidth": ("All-reduce of 16 MiB", "MB/s", 6, 0.15),
    "cpu": ("Step that fills both cores", "ms", 8, 1.0),
}
# Before every turn. Thawed processes first do what fell due while they were frozen.
PAUSE_S = 0.3
# A multiple of the period at which a worker stores its log.
WATCH_S = 10
TIMEOUT_S = 300
MPI_JOB = {"launcher": "mpi", "workers": RANKS, "resources": {"gpus": 1, "cpus": 1}}


def main():
    parser = common.options(__doc__, rounds=4, sandbox=True)
    parser.add_argument("--no-hadoop", action="store_true", help="on the local backend")
    args = common.parse(parser)
    report = common.Report("mpi_cost", args)
    # They choose the kernel that multiplies matrices, and YARN would not pass them on.
    for name in [name for name in os.environ if name.startswith("OPENBLAS_")]:
        del os.environ[name]
    with common.either_cluster(args) as cluster, tempfile.TemporaryDirectory() as scratch:
        for _ in range(args.rounds):
            steady_state(cluster, report, Path(scratch), args.tiny)
            end_to_end(cluster, report, Path(scratch), epochs=1 if args.tiny else 20)
            report.save()
    judge(report)
    shown = [measure for measure, *_ in KINDS.values()]
    report.finish(*shown, "End to end", "CPU")


class Gang:
    """The benchmark's end of mpi_cost_rank.py."""

    def __init__(self, stack, scratch, start):
        path = f"{tempfile.mkdtemp(dir=scratch)}/socket"
        with socket.create_server(path, family=socket.AF_UNIX) as server:
            server.settimeout(TIMEOUT_S)
            self.started = start([sys.executable, str(HERE / "mpi_cost_rank.py"), path])
            self._links = [stack.enter_context(server.accept()[0]) for _ in range(RANKS)]
        for link in self._links:
            link.settimeout(TIMEOUT_S)
        self._replies = [stack.enter_context(link.makefile()) for link in self._links]
        self.settings = [json.loads(replies.readline()) for replies in self._replies]

    def turn(self, kind, seconds):
        for link in self._links:
            link.sendall(f"{kind} {seconds}\n".encode())
        return max(float(replies.readline()) for replies in self._replies)


def start_bare(scratch, command):
    launch = common.plain_mpi(scratch, RANKS)
    return [
        subprocess.Popen(
            [*launch, str(worker), str(RANKS), "1", *command], cwd=scratch, stdout=subprocess.PIPE
        )
        for worker in range(RANKS)
    ]


def output_of(workers):
    outputs = [worker.communicate(timeout=TIMEOUT_S)[0] for worker in workers]
    if any(worker.returncode for worker in workers):
        sys.exit("Bare mpiexec failed.")
    return outputs[0].decode()


def steady_state(cluster, report, scratch, tiny):
    with contextlib.ExitStack() as stack:
        ours = Gang(stack, scratch, lambda command: cluster.submit(command, **MPI_JOB))
        bare, control = (Gang(stack, scratch, lambda c: start_bare(scratch, c)) for _ in range(2))
        gangs = {BARE: bare, OURS: ours, CONTROL: control}
        if not ours.settings == bare.settings == control.settings:
            sys.exit(f"The gangs differ: {ours.settings} and {bare.settings}")
        report.details["setting"] = ours.settings[0]
        parts = platform()
        for kind, (measure, unit, turns, seconds) in KINDS.items():
            for gang in gangs.values():
                gang.turn(kind, 0.05)
            for number in range(2 if tiny else turns):
                for name in list(gangs)[:: -1 if number % 2 else 1]:
                    with frozen([] if name == OURS else itertools.chain(*parts.values())):
                        time.sleep(0 if tiny else PAUSE_S)
                        step_s = gangs[name].turn(kind, 0.01 if tiny else seconds)
                    megabytes = ours.settings[0]["large_bytes"] / 1e6
                    value = {"ms": 1e3 * step_s, "us": 1e6 * step_s, "MB/s": megabytes / step_s}
                    report.add(measure, name, value[unit], unit=unit)
        watch(report, parts, lambda: ours.turn("gpu", 0.2 if tiny else WATCH_S))
    output_of(bare.started)
    output_of(control.started)
    cluster.succeeds(ours.started)


def platform():
    """The processes that the running job has beside MPI's own, by what they are."""
    everything = list(psutil.process_iter())

    def named(word):
        # An earlier job's may still be on its way out.
        found = [process for process in everything if is_ours(process, word)]
        return sorted(found, key=psutil.Process.create_time)

    parts = {}
    both = named("yarn_gpu.worker")
    for number, worker in enumerate(list(filter(common.is_worker, both))[-RANKS:]):
        parts["yarn-gpu's supervisor", number] = [each for each in both if each == worker.parent()]
        below = worker.children(recursive=True)
        parts["yarn-gpu's worker", number] = [worker]
        parts["yarn-gpu's shims on a worker", number] = [p for p in below if is_shim(p)]
    parts["yarn-gpu's master", 0] = named("yarn_gpu.master")[-1:]
    parts["skein's master", 0] = named("com.anaconda.skein.ApplicationMaster")[-1:]
    return {key: processes for key, processes in parts.items() if processes}


def is_shim(process):
    return any(word.endswith("shim.py") for word in process.cmdline()[:4])


@contextlib.contextmanager
def frozen(processes):
    with contextlib.ExitStack() as stack:
        for process in processes:
            process.suspend()
            stack.callback(process.resume)
        yield


def watch(report, parts, train):
    """While the job trains undisturbed, logs its loss and prints a line a second."""
    started_s, before_s = time.monotonic(), {key: cpu_s(parts[key]) for key in parts}
    train()
    elapsed_s = time.monotonic() - started_s
    for key, processes in parts.items():
        share = (cpu_s(processes) - before_s[key]) / elapsed_s
        report.add("CPU", key[0], 100 * share, unit="% of a core")
    for (name, _), processes in parts.items():
        memory = [process.memory_full_info() for process in processes]
        report.add("Memory, resident", name, sum(each.rss for each in memory) / 1e6, unit="MB")
        report.add("Memory, not shared", name, sum(each.uss for each in memory) / 1e6, unit="MB")


def cpu_s(processes):
    """From each process's CPU clock, since the ticks in /proc are too coarse."""
    # This is how Linux's clock_getcpuclockid names it.
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)


def end_to_end(cluster, report, scratch, epochs):
    script = {"train.py": (ROOT / "examples" / "digits" / "train.py").read_text()}
    command = ["python", "train.py", "--epochs", str(epochs)]
    job_file = cluster.job_file(command, script, checkpoint={}, **MPI_JOB)
    folder = Path(tempfile.mkdtemp(dir=scratch))
    (folder / "train.py").write_text(script["train.py"])
    contenders = {
        BARE: lambda: output_of(start_bare(folder, command)),
        OURS: lambda: cluster.run("submit", job_file, "--follow").stdout,
    }
    accuracies = set()
    for name, run in contenders.items():
        started_s = time.monotonic()
        accuracies.add(float(run().partition("accuracy")[2].split()[0]))
        report.add("End to end", name, time.monotonic() - started_s)
    if len(accuracies) > 1:
        sys.exit(f"The same training gave different accuracies: {accuracies}")


def judge(report):
    """Ratios are of neighbouring turns: their median, and its 95% confidence interval."""
    ratios = report.details["ratios"] = {}
    for kind, (measure, *_) in KINDS.items():
        samples = report.samples[measure]
        for name in (OURS, CONTROL):
            pairs = sorted(a / b for a, b in zip(samples[name], samples[BARE], strict=True))
            outside = max(0, math.floor(len(pairs) / 2 - 0.98 * math.sqrt(len(pairs))) - 1)
            middle, low, high = statistics.median(pairs), pairs[outside], pairs[-1 - outside]
            ratios.setdefault(measure, {})[name] = {"median": middle, "low": low, "high": high}
            print(f"{measure}: {name} over bare {middle:.4f} ({low:.4f} to {high:.4f})")
        if kind in ("cpu", "gpu"):
            report.target(f"{measure}, over bare", ratios[measure][OURS]["median"], at_most=1.01)
    # Only the worker whose rank prints has a log to store, so the higher of each round counts.
    for measure, bound in (("CPU", 1), ("Memory, resident", 60)):
        values = report.samples[measure]["yarn-gpu's worker"]
        highest = [max(values[at : at + RANKS]) for at in range(0, len(values), RANKS)]
        name = f"The busier worker: {measure}, {report.units[measure]}"
        report.target(name, statistics.median(highest), at_most=bound)


if __name__ == "__main__":
    main()
