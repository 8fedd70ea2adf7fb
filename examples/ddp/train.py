"""DistributedDataParallel training that ends with the same weights however often it is stopped.

As an elastic job, it takes the same steps on any number of workers.

Outside yarn-gpu: torchrun --nproc-per-node 2 train.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from yarn_gpu import training

ROWS, FEATURES, CLASSES, GLOBAL_BATCH = 50_000, 32, 10, 128


def make_data():
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(ROWS, FEATURES, generator=generator)
    truth = torch.randn(FEATURES, CLASSES, generator=generator)
    return TensorDataset(inputs, (inputs @ truth).argmax(dim=1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lr", type=float, default=0.001)
    parser.add_argument("--steps", type=int, default=2000)
    args = parser.parse_args()

    run = training.attach(total_steps=args.steps)
    device = torch.device(run.device)
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        train(run, device, args)
    finally:
        dist.destroy_process_group()


def train(run, device, args):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(FEATURES, 128), nn.ReLU(), nn.Linear(128, CLASSES)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=args.lr)
    if run.resume_from:
        state = torch.load(run.resume_from / "state.pt", map_location="cpu")
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
    # Without this flag DDP regroups gradients after each process's first step. That reorders the
    # sums of three or more ranks, so a resumed run would differ in the last bits.
    parallel = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    print(f"rank {run.rank} of {dist.get_world_size()} on {device}, after step {run.step}")

    # A step's batch is the same in every attempt, and with any number of ranks.
    data = make_data()
    shares = (indices for _, indices in run.batches(len(data), global_batch=GLOBAL_BATCH))
    loader = DataLoader(data, batch_sampler=shares, num_workers=run.data_workers)
    for step, (inputs, labels) in enumerate(loader, start=run.step + 1):
        loss = nn.functional.cross_entropy(parallel(inputs.to(device)), labels.to(device))
        optimizer.zero_grad()
        # DDP averages over the ranks, whose shares can differ by one row.
        (loss * (len(labels) * run.world_size / GLOBAL_BATCH)).backward()
        optimizer.step()
        run.log(loss=loss)
        if run.rank == 0 and step % 100 == 0:
            print(f"step {step}: loss {loss.item():.4f}")
        if run.step_done(step):
            with run.checkpoint() as folder:
                print(f"saving step {step}")
                if run.rank == 0:
                    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                    torch.save(state, folder / "state.pt")


if __name__ == "__main__":
    main()
