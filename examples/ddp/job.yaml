# PyTorch DistributedDataParallel on made-up data. Needs torch.
name: ddp
command: python train.py --lr ${params.lr} --steps ${params.steps}
launcher: torch
workers: 2

# One rank for each GPU. On a machine that has none, each worker runs one rank on the CPU.
resources: {gpus: 1, min_gpus: 0}

checkpoint: {every: 10m}

# With these, it gives up a worker when another job needs it, and takes it back later. Each step's
# batch stays the same.
# min_workers: 1
# elastic: {grow_after: 5m}

params:
  lr: 0.001
  steps: 2000
