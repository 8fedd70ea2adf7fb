"""Converts a save's id to a key that sorts in the order of saving, and back."""

from typing import NamedTuple

from yarn_gpu.v1.worker_pb2 import SaveId


class SaveKey(NamedTuple):
    capture: bool
    step: int
    repeat: int


def key_of(save: SaveId) -> SaveKey:
    return SaveKey(save.capture, save.step, save.repeat)


def id_of(key: SaveKey) -> SaveId:
    return SaveId(capture=key.capture, step=key.step, repeat=key.repeat)
