"""FSDP2 with Adam, whose steps and settings are the same on every rank and are saved only once."""

import os
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from yarn_gpu import training

dist.init_process_group("gloo")
run = training.attach()
model = fully_shard(torch.nn.Linear(6, 6), mesh=init_device_mesh("cpu", (run.world_size,)))
optimizer = torch.optim.Adam(model.parameters())


def state():
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


if run.resume_from:
    dcp.load(loaded := state(), checkpoint_id=run.resume_from)
    steps = int(loaded["optimizer"]["state"]["weight"]["step"])
    print("resumed", steps, sorted(os.listdir(run.resume_from)))
for step in range(run.step + 1, 1_000_000):
    time.sleep(0.02)
    model(torch.ones(6)).sum().backward()
    optimizer.step()
    if run.step_done(step):
        with run.checkpoint() as folder:
            planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
            dcp.save(state(), checkpoint_id=folder, planner=planner)
