"""Plain DDP that saves ./snapshot.pt after each epoch, and resumes from it if it is there.

Usage: ddp_plain.py [EPOCHS [SECONDS_PER_STEP]]
"""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def main(epochs="10", step_s="0"):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    inputs = torch.randn(64, 4)
    data = TensorDataset(inputs, inputs.sum(1, keepdim=True).sin())
    net = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1))
    optimizer, first = torch.optim.Adam(net.parameters(), lr=0.01), 0
    if os.path.exists("snapshot.pt"):
        snapshot = torch.load("snapshot.pt")
        net.load_state_dict(snapshot["model"])
        optimizer.load_state_dict(snapshot["optimizer"])
        first = snapshot["epochs"]
    model, sampler = DistributedDataParallel(net), DistributedSampler(data)
    for epoch in range(first, int(epochs)):
        sampler.set_epoch(epoch)
        for inputs, targets in DataLoader(data, batch_size=8, sampler=sampler):
            optimizer.zero_grad()
            (model(inputs) - targets).square().mean().backward()
            optimizer.step()
            time.sleep(float(step_s))
        if dist.get_rank() == 0:
            state = {"model": net.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save({**state, "epochs": epoch + 1}, "snapshot.pt")
            print(f"step {epoch + 1} saved", flush=True)
    if dist.get_rank() == 0:
        torch.save(net.state_dict(), "weights.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
