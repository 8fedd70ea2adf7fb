# yaml-language-server: $schema=job.schema.json
# Only `command` is required. Check this file with `yarn-gpu submit job.yaml --dry-run`.

# One rank's command. It starts in a copy of this folder, less what .gitignore names.
command: python train.py --lr ${params.lr}

# Change one for a single run with --set params.lr=0.01
params:
  lr: 0.1

# name: resnet                # default: this folder's name
# launcher: torch             # torch, mpi, tensorflow or none; torch and mpi start a rank a GPU
# workers: 2                  # containers, which all start together
# resources:                  # for each worker
#   gpus: 4
#   cpus: 8                   # default: a share of a node for each GPU
#   memory: 32GiB             # likewise

# runtime:                    # default: what the nodes have
#   venv: .venv               # or conda, requirements or image
# env:
#   NCCL_DEBUG: WARN
# secrets: [WANDB_API_KEY]    # read from your environment at submit, and masked in logs

# checkpoint:                 # with this, the job can be stopped and resumed
#   every: 10m                # or "500 steps"
#   keep: 3
# scratch: [data/]            # not stored; all else that the job writes is in `yarn-gpu outputs`
# metrics: ['loss (?P<loss>\S+)']   # curves from any program's output; see `yarn-gpu plot`

# sweep:                      # a job for each combination
#   grid: {lr: [0.1, 0.01]}
#   max_running: 2
# after: {succeeded: prepare} # wait for another job, by its id or name
# notify: {email: me@example.com}   # when it ends, if the scheduler has a mail server

# time_limit: 3d              # for all attempts together
# retries: 2                  # after failures
# queue: default
# priority: 0                 # higher goes first
