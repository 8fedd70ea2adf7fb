# A program that knows nothing of yarn-gpu, and behaves as Caffe does: settings in a solver file,
# numbered snapshots, a flag to resume, and a snapshot on SIGINT.
name: solver
command: >-
  python3 solve.py train --solver=solver.prototxt
  --snapshot_prefix="$YARN_GPU_CHECKPOINT_DIR/line"
  ${YARN_GPU_RESUME_FROM:+--snapshot="$YARN_GPU_RESUME_FROM"}
templates: [solver.prototxt]
params:
  lr: 0.0001
  max_iter: 3000
metrics:
  - '^max_iter: (?P<total_steps>\d+)'
  - 'Iteration (?P<step>\d+)'
  - 'Iteration \d+.*, loss = (?P<loss>\S+)'
time_slice: 1h
checkpoint:
  signal: SIGINT
  pattern: "*.solverstate"
