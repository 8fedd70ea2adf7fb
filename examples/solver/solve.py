"""Fits a line by SGD, with a command line, a log and snapshots in the manner of Caffe."""

import argparse
import json
import random
import signal
from pathlib import Path

BATCH_SIZE = 2000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["train"])
    parser.add_argument("--solver", required=True, type=Path)
    parser.add_argument("--snapshot_prefix", required=True)
    parser.add_argument("--snapshot", type=Path, help="a .solverstate file to resume from")
    args = parser.parse_args()
    pairs = (line.split(":") for line in args.solver.read_text().splitlines() if line.strip())
    solver = {key.strip(): float(value) for key, value in pairs}

    print(f"max_iter: {solver['max_iter']:.0f}")
    done, weights, velocity = 0, [0.0, 0.0], [0.0, 0.0]
    if args.snapshot:
        state = json.loads(args.snapshot.read_text())
        done, velocity = state["iter"], state["history"]
        # As in Caffe, the state names its model by a full path.
        weights = json.loads(Path(state["learned_net"]).read_text())
        print(f"Resuming from {args.snapshot}")

    interrupts = []
    signal.signal(signal.SIGINT, lambda *_: interrupts.append(True))
    while done < solver["max_iter"]:
        loss, gradient = loss_and_gradient(weights, done)
        for index in range(2):
            velocity[index] = solver["momentum"] * velocity[index] + gradient[index]
            weights[index] -= solver["base_lr"] * velocity[index]
        done += 1
        if done % solver["display"] == 0:
            print(f"Iteration {done}, loss = {loss:.6f}")
        stopping = bool(interrupts)
        if stopping or done % solver["snapshot"] == 0 or done == solver["max_iter"]:
            snapshot(f"{args.snapshot_prefix}_iter_{done}", done, weights, velocity)
        if stopping:
            print("Optimization stopped early.")
            return
    print("Optimization Done.")


def loss_and_gradient(weights, iteration):
    """On a batch of points of y = 3x - 1 that depends on the iteration alone."""
    source = random.Random(iteration)
    points = [source.uniform(-1, 1) for _ in range(BATCH_SIZE)]
    errors = [weights[0] * x + weights[1] - (3 * x - 1) for x in points]
    slope = sum(error * x for error, x in zip(errors, points, strict=True))
    loss = sum(error * error for error in errors)
    return loss / BATCH_SIZE, [2 * slope / BATCH_SIZE, 2 * sum(errors) / BATCH_SIZE]


def snapshot(name, done, weights, velocity):
    Path(f"{name}.model").write_text(json.dumps(weights))
    state = {"iter": done, "learned_net": f"{name}.model", "history": velocity}
    Path(f"{name}.solverstate").write_text(json.dumps(state))
    print(f"Snapshotting solver state to {name}.solverstate")


if __name__ == "__main__":
    main()
