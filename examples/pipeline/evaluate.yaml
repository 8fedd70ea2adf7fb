# Waits for the sweep, and tests its best model on data that it reads in place.
name: evaluate
command: python evaluate.py winner hdfs:///tmp/reviews-example/reviews
resources: {gpus: 0}
runtime:
  files:
    winner: job://tuning/best/outputs/model
