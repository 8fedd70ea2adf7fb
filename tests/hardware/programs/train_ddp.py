"""DDP with the training library. Its data and its dropout come from the device's generator."""

import os
import time

import torch
import torch.distributed as dist
from device import IS_REAL

from yarn_gpu import training

STEPS = 300

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.use_deterministic_algorithms(True)
run = training.attach(total_steps=STEPS)
assert run.device == f"cuda:{run.rank}", run.device
device, generators = (run.device, torch.cuda) if IS_REAL else ("cpu", torch)
if IS_REAL:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if IS_REAL else "gloo")

torch.manual_seed(run.rank)
layers = torch.nn.Linear(16, 64), torch.nn.Dropout(0.3), torch.nn.Linear(64, 1)
model = torch.nn.Sequential(*layers).to(device)
optimizer = torch.optim.Adam(model.parameters())
if run.resume_from:
    state = torch.load(run.resume_from / f"rank-{run.rank}.pt", map_location="cpu")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    generators.set_rng_state(state["random"])
parallel = torch.nn.parallel.DistributedDataParallel(model)

for step in range(run.step + 1, STEPS + 1):
    inputs = torch.randn(32, 16, device=device)
    optimizer.zero_grad()
    (parallel(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
    optimizer.step()
    print("step", step)
    time.sleep(0 if run.resume_from else float(os.environ["STEP_S"]))
    if run.step_done(step):
        with run.checkpoint() as folder:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            state["random"] = generators.get_rng_state()
            torch.save(state, folder / f"rank-{run.rank}.pt")
print("weights", model[-1].weight.tolist())
dist.destroy_process_group()
