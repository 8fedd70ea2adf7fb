"""Runs the benchmarks one after another, and lists each target with its result.

    scripts/benchmark [NAME]... [--traces FOLDER] [--out DIR] [--rounds N] [--tiny]

Each starts a sandbox of its own. One that fails does not stop the rest. A missed target is a
result, so only a failure makes the exit code 1.
"""

import json
import subprocess
import sys
from pathlib import Path

import common

# In order, with whether each takes --rounds, and its other arguments for a full run.
BENCHMARKS = {
    "versus_fifo": (True, []),
    "versus_trace": (True, []),
    "prediction": (False, []),
    "start_latency": (True, []),
    "mpi_cost": (True, []),
    "traces": (False, []),
    "elastic": (False, []),
    "service_load": (True, []),
    "dashboard": (True, []),
    "checkpoints": (True, []),
    "saves": (True, []),
    "kept_files": (True, []),
    "cached_data": (True, []),
    "hdfs_clients": (True, []),
    "metrics": (True, []),
    "port_forward": (True, []),
    "recovery": (True, []),
    "resize": (True, []),
    "history": (True, []),
    "state_store": (True, []),
    "event_cost": (False, ["--seconds", "400"]),
    "simulation": (False, ["--count", "200"]),
    "failover": (False, []),
    "chaos": (False, []),
}
WITH_TRACES = {"versus_trace", "traces", "elastic"}


def main():
    parser = common.options(__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)}")
    parser.add_argument("--traces", type=Path, metavar="FOLDER", help="as traces.py describes it")
    parser.add_argument("--rounds", type=int, help="in place of each benchmark's own number")
    parser.set_defaults(out=common.HERE / "results")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]!r}. Use one of: {', '.join(BENCHMARKS)}")
    if args.traces and not args.traces.is_dir():
        parser.error(f"{args.traces} is not a folder")
    if not args.traces and (needy := WITH_TRACES.intersection(args.names)):
        parser.error(f"{min(needy)} needs --traces FOLDER")
    lines, failed = [], False
    for name in (name for name in BENCHMARKS if name in args.names or not args.names):
        if name in WITH_TRACES and not args.traces:
            lines.append(f"{name}: left out, since no --traces FOLDER was given")
            continue
        print(f"\n== {name}", flush=True)
        if code := subprocess.call(command(name, args)):
            failed = True
            lines.append(f"{name}: FAILED with exit code {code}. Its JSON may hold a part.")
            continue
        targets = json.loads((args.out / f"{name}.json").read_text())["targets"]
        lines += [f"{name}: {each}: {common.describe(targets[each])}" for each in targets]
    print("\n== Targets", *lines, f"The results are in {args.out}.", sep="\n")
    sys.exit(failed)


def command(name, args):
    has_rounds, full = BENCHMARKS[name]
    words = [sys.executable, common.HERE / f"{name}.py", "--out", args.out.absolute()]
    if name in WITH_TRACES:
        words.append(args.traces)
    elif name == "prediction":
        words.append(args.out / "versus_fifo.json")
    if has_rounds and args.rounds is not None:
        words += ["--rounds", str(args.rounds)]
    return [*words, *(["--tiny"] if args.tiny else full)]


if __name__ == "__main__":
    main()
