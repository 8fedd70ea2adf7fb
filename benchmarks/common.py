"""What the benchmarks share: their options, their sandbox and their results."""

import argparse
import contextlib
import datetime
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from yarn_gpu.base.files import home

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
# The tests' harness knows how to restart a sandbox's daemons.
sys.path += [str(ROOT / "tests"), str(ROOT / "tests/support")]


def options(doc, *, rounds=None, sandbox=False):
    """A parser with the options that all share. Add your own, then call `parse`."""
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    parser.add_argument("--out", type=Path, metavar="DIR", help="write JSON and a plot here")
    parser.add_argument("--tiny", action="store_true", help="only enough to show that it works")
    if rounds:
        parser.add_argument("--rounds", type=int, default=rounds)
    if sandbox:
        parser.add_argument(
            "--sandbox",
            type=Path,
            metavar="HOME",
            help="use the idle Hadoop sandbox that is up in this YARN_GPU_HOME, and leave it up",
        )
    return parser


def parse(parser, **tiny):
    """`tiny` has the defaults under --tiny, where there is one round unless it says otherwise."""
    if parser.parse_args().tiny:
        parser.set_defaults(**{"rounds": 1, **tiny})
    args = parser.parse_args()
    if getattr(args, "rounds", 1) < 1:
        parser.error("--rounds must be at least 1")
    return args


class Report:
    """Samples by measure and contender. With --out, they become NAME.json and NAME.svg."""

    def __init__(self, name, args):
        self.name, self.out = name, args.out
        self.samples, self.units, self.targets = {}, {}, {}
        # Anything else that belongs in the JSON.
        self.details = {}
        # Paths would say nothing to another reader.
        given = {k: v for k, v in vars(args).items() if not isinstance(v, Path)}
        self._head = {"format": 1, "benchmark": name, "options": given, **_circumstances()}
        self._began = (time.monotonic(), stolen_s())
        if self.out:
            self.out.mkdir(parents=True, exist_ok=True)

    def add(self, measure, contender, *values, unit="s"):
        self.units[measure] = unit
        self.samples.setdefault(measure, {}).setdefault(contender, []).extend(values)

    def median(self, measure, contender):
        return statistics.median(self.samples[measure][contender])

    def target(self, name, value, *, at_most):
        self.targets[name] = {"value": value, "at_most": at_most, "met": bool(value <= at_most)}

    def save(self):
        """Call it as often as you like, so that a run that is cut short still counts."""
        if not self.out:
            return
        measures = {
            measure: {name: {"unit": self.units[measure], **spread(v)} for name, v in by.items()}
            for measure, by in self.samples.items()
        }
        self._head["hardware"]["stolen_percent"] = round(stolen_percent(*self._began), 1)
        whole = {**self._head, "targets": self.targets, "measures": measures, **self.details}
        partial = self.out / f".{self.name}.json"
        partial.write_text(json.dumps(whole, indent=1) + "\n")
        partial.replace(self.out / f"{self.name}.json")

    def finish(self, *plotted, draw=None):
        """Print and save. The plot has bars for each measure named, or is what `draw()` returns."""
        for measure, by_contender in self.samples.items():
            for contender, values in by_contender.items():
                show(
                    f"{measure}: {contender}" if contender else measure, values, self.units[measure]
                )
        for name, target in self.targets.items():
            print(f"{name}: {describe(target)}")
        self.save()
        self.plot(*plotted, draw=draw)

    def plot(self, *plotted, draw=None, **style):
        if self.out and (plotted or draw):
            import plots

            figure = draw() if draw else plots.of_measures(self, plotted, **style)
            plots.save(figure, self.out / f"{self.name}.svg")


def describe(target):
    verdict = "met" if target["met"] else "MISSED"
    return f"{target['value']:.4g} (at most {target['at_most']:g}: {verdict})"


def spread(values):
    middle = statistics.median(values)
    return {"median": middle, "min": min(values), "max": max(values), "samples": list(values)}


def show(name, values, unit, scale=1):
    low, middle, high = (scale * pick(values) for pick in (min, statistics.median, max))
    print(f"{name:60} {middle:9.2f} {unit}  ({low:.2f} to {high:.2f})", flush=True)


def stolen_s():
    """For how long a virtual machine's cores have wanted to run while its host ran others."""
    return getattr(psutil.cpu_times(), "steal", 0)


def stolen_percent(since_s, stolen_before_s):
    """Of one core."""
    return 100 * (stolen_s() - stolen_before_s) / (time.monotonic() - since_s)


def _circumstances():
    processor, commit = platform.machine(), None
    with contextlib.suppress(OSError, IndexError):
        after = Path("/proc/cpuinfo").read_text().split("model name")[1]
        processor = after.splitlines()[0].strip("\t :")
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "-C", ROOT, "describe", "--always", "--dirty"]
        commit = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    hardware = {
        "processor": processor,
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "system": platform.platform(),
        "python": platform.python_version(),
        "load_before": round(os.getloadavg()[0], 2),
    }
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    return {"started": now, "commit": commit, "hardware": hardware}


def yarn_gpu(*args):
    program = Path(sys.executable).with_name("yarn-gpu")
    done = subprocess.run([program, *map(str, args)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout.strip()


@contextlib.contextmanager
def scratch_home():
    """A temporary folder that holds YARN_GPU_HOME, so that the user's own jobs are not touched."""
    # Otherwise every command would compile itself anew, as no installed copy does.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.pop("YARN_GPU_ADDRESS", None)
    with tempfile.TemporaryDirectory(prefix="yarn-gpu-") as scratch:
        os.environ["YARN_GPU_HOME"] = f"{scratch}/home"
        yield Path(scratch)


@contextlib.contextmanager
def sandbox(*flags):
    yarn_gpu("sandbox", "up", *flags)
    try:
        yield
    finally:
        yarn_gpu("sandbox", "down", "--delete")


@contextlib.contextmanager
def hadoop_sandbox(args, **options):
    """The one that --sandbox names, or a new one with `options`.

    It is a `Sandbox` of the tests' harness. Inside the block, this process's environment
    points yarn-gpu and Hadoop's clients at it.
    """
    from sandbox_harness import Sandbox

    with contextlib.ExitStack() as stack:
        if args.sandbox:
            cluster = Sandbox(args.sandbox.resolve())
            if not cluster.layout.summary.exists():
                sys.exit(f"No sandbox is up in {args.sandbox}. Leave out --sandbox to start one.")
            # This only attaches to one that is up.
            cluster.up()
            stack.callback(cluster.close)
            stack.callback(cluster.restore)
        else:
            cluster = stack.enter_context(Sandbox.started(**options))
        with _environment(cluster.hadoop_env):
            yield cluster


@contextlib.contextmanager
def local_cluster(**config):
    """The same on the local backend: a `LocalCluster` of tests/support/harness.py."""
    from harness import LocalCluster

    with (
        tempfile.TemporaryDirectory(prefix="yarn-gpu-") as scratch,
        LocalCluster(Path(scratch, "home"), **config) as cluster,
        _environment(cluster.env),
    ):
        yield cluster


def either_cluster(args):
    return local_cluster() if args.no_hadoop else hadoop_sandbox(args)


@contextlib.contextmanager
def _environment(variables):
    before = dict(os.environ)
    os.environ.clear()
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def plain_mpi(parent, workers):
    """The first words of a plain_mpi.sh command. Its pipes are made under `parent`."""
    folder = tempfile.mkdtemp(dir=parent)
    for worker in range(workers):
        os.mkfifo(f"{folder}/{worker}")
    return [str(HERE / "plain_mpi.sh"), folder]


def is_ours(process, word):
    """Whether it runs in this benchmark's own sandbox, with `word` among its arguments."""
    with contextlib.suppress(psutil.Error):
        return word in process.cmdline() and Path(process.cwd()).is_relative_to(home())
    return False


def is_worker(process):
    """Its supervisor has the same command line, but only one thread."""
    with contextlib.suppress(psutil.Error):
        return is_ours(process, "yarn_gpu.worker") and process.num_threads() > 1
    return False
