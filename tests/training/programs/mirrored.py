"""Each step adds up a one from every replica."""

import tempfile
import time

import google.protobuf
import grpc
import tensorflow as tf

from yarn_gpu import training

strategy = tf.distribute.MultiWorkerMirroredStrategy()
run = training.attach()
with strategy.scope():
    total = tf.Variable(0.0, aggregation=tf.VariableAggregation.SUM)
state = tf.train.Checkpoint(total=total)
if run.resume_from:
    state.read(str(run.resume_from / "state")).assert_consumed()
train_step = tf.function(lambda: strategy.run(lambda: total.assign_add(1.0)))
print("versions", google.protobuf.__version__, grpc.__version__)
print("world", strategy.num_replicas_in_sync, run.step, int(total.numpy()))
for step in range(run.step + 1, 1_000_000):
    time.sleep(0.02)
    train_step()
    if run.step_done(step):
        with run.checkpoint() as folder, tempfile.TemporaryDirectory() as spare:
            state.write(f"{folder if run.rank == 0 else spare}/state")
