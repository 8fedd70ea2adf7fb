"""Fits a line with parameter servers. TF_CONFIG says which task this process is."""

import json
from pathlib import Path

import tensorflow as tf

TRUE_WEIGHTS = [[2.0], [-3.0], [0.5], [1.0]]
STEPS = 200
RATE = 0.05


def serve(resolver):
    server = tf.distribute.Server(
        resolver.cluster_spec(), resolver.task_type, resolver.task_id, protocol="grpc"
    )
    server.join()


def train(resolver):
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    with strategy.scope():
        weights = tf.Variable(tf.zeros([len(TRUE_WEIGHTS), 1]))

    def gradient():
        inputs = tf.random.normal([256, len(TRUE_WEIGHTS)])
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(inputs @ weights - inputs @ TRUE_WEIGHTS))
        return tape.gradient(loss, weights)

    @tf.function
    def step():
        weights.assign_sub(RATE * strategy.reduce("mean", strategy.run(gradient), axis=None))

    # Each step runs on whichever worker is free.
    for _ in range(STEPS):
        coordinator.schedule(step)
    coordinator.join()

    error = float(tf.reduce_max(tf.abs(weights - TRUE_WEIGHTS)))
    if not error < 1e-3:
        raise SystemExit(f"the weights are wrong by {error}")
    workers = resolver.cluster_spec().num_tasks("worker")
    print(f"{workers} workers fitted the weights on {weights.device} to within {error:.0e}")
    Path("weights.json").write_text(json.dumps(weights.numpy().ravel().tolist()))


if __name__ == "__main__":
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    if resolver.task_type == "chief":
        train(resolver)
    else:
        serve(resolver)
