"""What the suite's jobs and other processes do on a GPU. Each command is a function here.

With STAND_IN set, they do what they can on the CPU.
"""

import datetime
import json
import os
import subprocess
import sys
import time

import torch
import torch.distributed as dist

IS_REAL = not os.environ.get("STAND_IN")
DEVICE = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if IS_REAL else "cpu"


def versions():
    found = {"Python": sys.version.split()[0], "torch": torch.__version__}
    found["CUDA"] = torch.version.cuda if IS_REAL else "not used"
    if IS_REAL:
        found["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    print(json.dumps(found))


def show(numbers=None):
    """Prints the UUID, without its prefix, and the MiB of each device that CUDA has."""
    if numbers:
        os.environ["CUDA_VISIBLE_DEVICES"] = numbers
    if IS_REAL:
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        cards = map(torch.cuda.get_device_properties, range(count))
        devices = {str(card.uuid): card.total_memory >> 20 for card in cards}
    else:
        listed = subprocess.check_output(["printenv", "CUDA_VISIBLE_DEVICES"], text=True)
        devices = {uuid[4:]: None for uuid in listed.strip().split(",") if uuid}
    print("devices", json.dumps(devices))


def hold():
    """Keeps 2 GiB and the device busy, until it is ended."""
    held = torch.ones(2 << 30 if IS_REAL else 1, dtype=torch.uint8, device=DEVICE)
    matrix = torch.ones((4096, 4096) if IS_REAL else (1, 1), device=DEVICE)
    print("holding", len(held), flush=True)
    while True:
        (matrix @ matrix).sum().item()
        time.sleep(0 if IS_REAL else 0.1)


def overflow():
    if not IS_REAL:
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 160.00 GiB.")
    size = 2 * torch.cuda.get_device_properties(DEVICE).total_memory
    torch.empty(size, dtype=torch.uint8, device=DEVICE)


def add_up(hanging_rank=None):
    """One rank may hang in the first attempt, after a collective that has worked."""
    if IS_REAL:
        torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl" if IS_REAL else "gloo")
    dist.all_reduce(total := torch.ones(1, device=DEVICE))
    print("sum", total.item())
    if hanging_rank and os.environ["YARN_GPU_ATTEMPT"] == "1":
        impatient = dist.new_group(timeout=datetime.timedelta(seconds=10))
        dist.all_reduce(total, group=impatient)
        total.item()
        if dist.get_rank() == int(hanging_rank):
            time.sleep(600)
        dist.all_reduce(total, group=impatient)
        total.item()
    dist.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
