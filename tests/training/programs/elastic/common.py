"""What the scripts in this folder share. The tests choose their options through $OPTIONS."""

import json
import os
import time

import torch

OPTIONS = json.loads(os.environ.get("OPTIONS", "{}"))


def say(word, value):
    os.write(1, f"\n= {word} {json.dumps(value)}\n".encode())


def inputs_and_targets(count):
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(count, 3, generator=generator)
    return inputs, inputs.sum(1, keepdim=True).sin()


def layers():
    return torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))


def say_weights(model):
    say("weights", torch.nn.utils.parameters_to_vector(model.parameters()).tolist())


def dawdle():
    """Steps are slow until the test creates the file $GATE."""
    if not os.path.exists(os.environ.get("GATE", ".")):
        time.sleep(0.5)
