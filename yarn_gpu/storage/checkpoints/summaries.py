"""A checkpoint as jobs and lists show it. Pure."""

from yarn_gpu.v1.checkpoint_pb2 import Checkpoint


def summary(checkpoint: Checkpoint) -> Checkpoint:
    """A copy of the checkpoint without its files."""
    short = Checkpoint()
    short.CopyFrom(checkpoint)
    del short.files[:], short.links_and_folders[:], short.listings[:], short.left_out[:]
    return short
