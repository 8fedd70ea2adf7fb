"""Teach a small network which points lie inside a circle. It needs only the standard library."""

import argparse
import json
import math
import random
import time

from yarn_gpu import training

HIDDEN = 8
BATCH = 32
Weights = list[list[float]]
Point = tuple[float, float]


def make_points() -> list[Point]:
    draw = random.Random(1)
    return [(draw.uniform(-2, 2), draw.uniform(-2, 2)) for _ in range(2000)]


def first_weights() -> Weights:
    """A row for each hidden unit: its weights for x and y, its bias, and its weight in the sum."""
    draw = random.Random(0)
    return [[draw.gauss(0, 0.5) for _ in range(4)] for _ in range(HIDDEN)]


def train_one_step(weights: Weights, batch: list[Point], lr: float) -> tuple[float, float]:
    """One update by gradient descent. Returns the batch's loss and accuracy."""
    gradient = [[0.0] * 4 for _ in weights]
    loss, right = 0.0, 0
    for x, y in batch:
        inside = math.hypot(x, y) < 1.6
        hidden = [max(0.0, wx * x + wy * y + bias) for wx, wy, bias, _ in weights]
        score = sum(weights[unit][3] * hidden[unit] for unit in range(HIDDEN))
        chance = (1 + math.tanh(score / 2)) / 2
        loss -= math.log(max(1e-12, chance if inside else 1 - chance))
        right += (chance > 0.5) == inside
        error = chance - inside
        for unit, value in enumerate(hidden):
            back = error * weights[unit][3] * (value > 0)
            for index, part in enumerate((back * x, back * y, back, error * value)):
                gradient[unit][index] += part
    for unit, row in enumerate(gradient):
        for index, part in enumerate(row):
            weights[unit][index] -= lr * part / len(batch)
    return loss / len(batch), right / len(batch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lr", type=float, default=0.3)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--pause", type=float, default=0.0)
    options = parser.parse_args()

    run = training.attach(total_steps=options.steps)
    points, weights = make_points(), first_weights()
    if run.resume_from:
        weights = json.loads((run.resume_from / "weights.json").read_text())
        print(f"resumed after step {run.step}", flush=True)

    # A shuffled order that goes on after a resume exactly where it was.
    for step, indices in run.batches(len(points), global_batch=BATCH):
        loss, accuracy = train_one_step(weights, [points[i] for i in indices], options.lr)
        run.log(loss=loss, accuracy=accuracy)
        if step % 20 == 0:
            print(f"step {step} loss {loss:.4f} accuracy {accuracy:.2f}", flush=True)
        # True when a save is due: by the clock, at the last step, or because the job must stop.
        if run.step_done(step):
            with run.checkpoint() as folder:
                if run.rank == 0:
                    (folder / "weights.json").write_text(json.dumps(weights))
        time.sleep(options.pause)


if __name__ == "__main__":
    main()
