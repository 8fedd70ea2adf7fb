"""Runs a range of seeds of the simulation in tests/simulation, and counts the faults injected."""

import signal
import sys
import time
from collections import Counter

import common

# This file would hide the package of the same name.
sys.path.remove(str(common.HERE))

from simulation.faults import FAILOVER, HARMFUL, HARMLESS, RIDDEN_OUT
from simulation.world import BrokenPromiseError, simulate


def main():
    parser = common.options(__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=10_000, help="with 1, print its story")
    kinds = sorted({*HARMLESS, *FAILOVER, *RIDDEN_OUT, *HARMFUL})
    parser.add_argument("--fault", action="append", default=[], choices=kinds, help="only these")
    args = common.parse(parser, count=2)
    report = common.Report("simulation", args)
    counts, ran, failed, simulated_s = Counter(), 0, 0, 0
    # Ctrl-C ends a long run after the seed in hand, with the counts so far.
    interrupts = []
    signal.signal(signal.SIGINT, lambda *_: interrupts.append(True))
    while ran < args.count and not interrupts:
        seed, ran = args.first + ran, ran + 1
        try:
            world = simulate(seed, args.fault)
            story = world.story
            counts += world.counts
            simulated_s += world.clock.now_s
            ending = ""
        except BrokenPromiseError as error:
            failed, story = failed + 1, error.story
            ending = f"Seed {seed} broke promise {error.promise}: {error.what}"
        if args.count == 1:
            print(*story, sep="\n")
        if ending:
            print(ending, flush=True)
    if args.count > 1:
        for kind, count in sorted(counts.items()):
            print(f"{count:7} {kind}")
    print(
        f"{ran - failed} of {ran} seeds passed, with {counts.total()} faults and "
        f"actions in {simulated_s / 3600:.1f} simulated hours. CPU: {time.process_time():.0f} s."
    )
    report.details |= {"seeds": ran, "failed": failed, "faults": counts, "simulated_s": simulated_s}
    report.save()
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
