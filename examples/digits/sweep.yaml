# Six runs of job.yaml's training, two at a time. `yarn-gpu status digits-sweep` ranks them.
name: digits-sweep
command: python train.py --lr ${params.lr} --epochs ${params.epochs} --batch-size ${params.batch_size}
launcher: mpi
resources: {gpus: 1, min_gpus: 0}
checkpoint: {every: 10m}

# To train the winner further: yarn-gpu resume digits-sweep/best --set params.epochs=20
params:
  epochs: 5

sweep:
  grid:
    lr: [0.03, 0.1, 0.3]
    batch_size: [64, 128]
  max_running: 2
  best: {metric: loss, direction: min}
