"""Each step adds every element's own index to it, so the values tell where each shard belongs."""

import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from yarn_gpu import training

dist.init_process_group("gloo")
run = training.attach()
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
indexes = distribute_tensor(torch.arange(6), mesh, [Shard(0)])
state = {"weights": torch.zeros_like(indexes)}
if run.resume_from:
    dcp.load(state, checkpoint_id=run.resume_from)
print("holds", dist.get_world_size(), state["weights"].to_local().tolist())
for step in range(run.step + 1, 1_000_000):
    time.sleep(0.02)
    state["weights"] += indexes
    if run.step_done(step):
        with run.checkpoint() as folder:
            print("folder", folder)
            dcp.save(state, checkpoint_id=folder)
