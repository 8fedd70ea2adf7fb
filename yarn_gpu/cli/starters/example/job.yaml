# yaml-language-server: $schema=job.schema.json
# A job that needs only Python. Run it with `yarn-gpu submit job.yaml --follow`.
name: example

# One rank's command. It starts in a copy of this folder.
command: python3 train.py --lr ${params.lr} --steps ${params.steps} --pause ${params.pause}

# Change one for a single run with --set params.lr=0.01
params:
  lr: 0.3
  steps: 200
  pause: 0.005    # seconds of rest after each step, so that there is something to watch

# With this, the job can be suspended or preempted, and goes on from where it stopped.
checkpoint:
  every: 1m

# resources: {gpus: 1}    # held for the job, though train.py computes on the CPU
