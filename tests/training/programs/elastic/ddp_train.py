"""DistributedDataParallel with `run.batches`."""

import torch
import torch.distributed as dist
from common import OPTIONS, dawdle, inputs_and_targets, layers, say, say_weights

from yarn_gpu import training

batch = OPTIONS.get("batch", 7)
run = training.attach(total_steps=OPTIONS.get("steps", 12))
dist.init_process_group("gloo")
torch.manual_seed(0)
model = layers()
if run.resume_from:
    model.load_state_dict(torch.load(run.resume_from / "model.pt"))
parallel = torch.nn.parallel.DistributedDataParallel(model)
inputs, targets = inputs_and_targets(30)
for step, rows in run.batches(len(inputs), global_batch=batch):
    say("batch", [step, rows])
    loss = ((parallel(inputs[rows]) - targets[rows]) ** 2).mean()
    model.zero_grad()
    (loss * len(rows) * run.world_size / batch).backward()
    # Plain SGD, since importing torch's optimizers takes seconds.
    for parameter in model.parameters():
        parameter.data -= 0.02 * parameter.grad
    say("step", step)
    dawdle()
    if run.step_done(step):
        with run.checkpoint() as folder:
            if run.rank == 0:
                torch.save(model.state_dict(), folder / "model.pt")
say_weights(model)
dist.destroy_process_group()
