"""Each step adds up a one from every rank. It joins its peers as its launcher's users would."""

import sys
import time

import torch
import torch.distributed as dist

from yarn_gpu import training

if sys.argv[1] == "accelerate":
    from accelerate import Accelerator

    Accelerator()
else:
    dist.init_process_group("gloo")
run = training.attach()
total = int((run.resume_from / "total").read_text()) if run.resume_from else 0
print("world", dist.get_world_size(), run.step, total)
for step in range(run.step + 1, 1_000_000):
    time.sleep(0.02)
    ones = torch.ones(1)
    dist.all_reduce(ones)
    total += int(ones)
    if run.step_done(step):
        with run.checkpoint() as folder:
            if run.rank == 0:
                (folder / "total").write_text(str(total))
