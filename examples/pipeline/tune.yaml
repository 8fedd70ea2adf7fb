# Fine-tunes the model once for each learning rate.
name: tuning
command: python tune.py --lr ${params.lr} --epochs ${params.epochs}
resources: {gpus: 1, min_gpus: 0}
checkpoint: {every: 10m}
params: {epochs: 2}
after: {succeeded: prepare}

# Each node copies these once, for all the jobs of the sweep.
runtime:
  files:
    reviews: hdfs:///tmp/reviews-example/reviews/
    pretrained: hdfs:///tmp/reviews-example/pretrained/

sweep:
  grid:
    lr: [0.000001, 0.0003]
  best: {metric: validation_loss, direction: min}
