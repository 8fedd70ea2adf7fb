# TensorFlow's ParameterServerStrategy on made-up data. Needs tensorflow.
name: parameter-server
command: python train.py
launcher: tensorflow

# Workers and parameter servers only serve the chief, and never exit. So they are helpers.
roles:
  chief: {workers: 1}
  worker: {workers: 2, resources: {gpus: 1, min_gpus: 0}, helper: true}
  ps: {workers: 1, helper: true}
