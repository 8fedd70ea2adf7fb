"""Synchronous data-parallel training of a small network on 8x8 handwritten digits.

Each rank keeps a copy of the weights, and takes its share of each batch. In each step the ranks add
up their gradients, so the copies stay equal. It also runs under plain `mpiexec -n 4`.
"""

import argparse
import math
import os
import socket
import time

# The ranks are the parallelism. numpy reads these as it is imported.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")

import numpy as np
from mpi4py import MPI

from yarn_gpu import training

SEED = 0
PIXELS, HIDDEN, CLASSES = 64, 64, 10
TEST_IMAGES = 360
MOMENTUM = 0.9
FIXED_POINT = 2.0**32

world = MPI.COMM_WORLD


def main():
    args = parse_args()
    devices = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    host = socket.gethostname()
    say(f"rank {world.rank} of {world.size} on {host}, CUDA_VISIBLE_DEVICES={devices}")

    (images, labels), test_set = load_images()
    steps_per_epoch = math.ceil(len(labels) / args.batch_size)
    weights = initial_weights()
    velocity = np.zeros_like(weights)

    run = training.attach()
    if run.resume_from:
        weights, velocity = np.load(run.resume_from / "state.npy")

    # The batch depends on the step alone, so the weights and velocity are all the state.
    batches = run.batches(len(labels), global_batch=args.batch_size, epochs=args.epochs, seed=SEED)
    for step, share in batches:
        own = loss_and_gradient(weights, images[share], labels[share])
        mean = sum_over_ranks(own * len(share)) / args.batch_size
        loss, gradient = mean[0], mean[1:]
        velocity = MOMENTUM * velocity + gradient
        weights -= args.lr * velocity

        if world.rank == 0 and step % steps_per_epoch == 0:
            say(f"epoch {step // steps_per_epoch}/{args.epochs} step {step} loss {loss:.4f}")
        run.log(loss=loss)
        if run.step_done(step):
            with run.checkpoint() as folder:
                if world.rank == 0:
                    np.save(folder / "state.npy", [weights, velocity])

    if world.rank == 0:
        test_images, test_labels = test_set
        _, scores = forward(weights, test_images)
        say(f"accuracy {np.mean(scores.argmax(axis=1) == test_labels):.4f}")


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lr", type=float, default=0.3, help="learning rate")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=128, help="over all ranks together")
    return parser.parse_args()


def say(line):
    # One write, so that under plain mpiexec the ranks' lines do not mix.
    print(f"{line}\n", end="", flush=True)


def load_images():
    """Return the training images and labels, and on rank 0 the test set."""
    training_set = test_set = None
    if world.rank == 0:
        # Slow to import, so only one rank does.
        from sklearn.datasets import load_digits

        images, labels = load_digits(return_X_y=True)
        images = images / 16 - 0.5
        test, train = np.split(np.random.default_rng(SEED).permutation(len(labels)), [TEST_IMAGES])
        training_set = images[train], labels[train]
        test_set = images[test], labels[test]
    wait(world.Ibarrier())
    return world.bcast(training_set), test_set


def sum_over_ranks(values):
    """Add as integers. A sum of floats would depend on the order in which MPI adds them."""
    total = np.rint(values * FIXED_POINT).astype(np.int64)
    wait(world.Iallreduce(MPI.IN_PLACE, total, op=MPI.SUM))
    return total / FIXED_POINT


def wait(request):
    """MPI's own wait spins, which starves the other ranks where there are fewer cores."""
    while not request.Test():
        time.sleep(0.0001)


def initial_weights():
    """All the weights in one vector, so that one all-reduce serves a step."""
    random = np.random.default_rng(SEED)
    weights = np.zeros((PIXELS + 1) * HIDDEN + (HIDDEN + 1) * CLASSES)
    for matrix, _ in layers(weights):
        matrix[:] = random.normal(0, len(matrix) ** -0.5, matrix.shape)
    return weights


def layers(weights):
    """Each layer's matrix and bias, as views of `weights`."""
    first, second = np.split(weights, [(PIXELS + 1) * HIDDEN])
    blocks = first.reshape(-1, HIDDEN), second.reshape(-1, CLASSES)
    return [(block[:-1], block[-1]) for block in blocks]


def forward(weights, images):
    (matrix1, bias1), (matrix2, bias2) = layers(weights)
    hidden = np.maximum(images @ matrix1 + bias1, 0)
    return hidden, hidden @ matrix2 + bias2


def loss_and_gradient(weights, images, labels):
    """The mean cross-entropy, followed by its gradient in the order of `weights`."""
    hidden, scores = forward(weights, images)
    scores -= scores.max(axis=1, keepdims=True)
    log_chances = scores - np.log(np.exp(scores).sum(axis=1, keepdims=True))
    loss = -log_chances[np.arange(len(labels)), labels].mean()

    _, (matrix2, _) = layers(weights)
    d_scores = (np.exp(log_chances) - np.eye(CLASSES)[labels]) / len(labels)
    d_hidden = (d_scores @ matrix2.T) * (hidden > 0)
    parts = loss, images.T @ d_hidden, d_hidden.sum(0), hidden.T @ d_scores, d_scores.sum(0)
    return np.concatenate([np.ravel(part) for part in parts])


if __name__ == "__main__":
    main()
