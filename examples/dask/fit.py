"""Fits a line to two million made-up rows, which are spread over the workers of a Dask cluster."""

import json
from pathlib import Path

import dask.array as da
import numpy as np
from distributed import Client, wait

TRUE_WEIGHTS = np.array([2.0, -3.0, 0.5, 1.0])
ROWS = 2_000_000
CHUNK = 100_000

with Client() as client:
    random = da.random.default_rng(0)
    inputs = random.normal(size=(ROWS, len(TRUE_WEIGHTS)), chunks=(CHUNK, -1)).persist()
    wait(inputs)
    targets = inputs @ TRUE_WEIGHTS + random.normal(size=ROWS, chunks=CHUNK)
    weights = np.linalg.solve(*da.compute(inputs.T @ inputs, inputs.T @ targets))
    workers = sum(bool(keys) for keys in client.has_what().values())

error = np.abs(weights - TRUE_WEIGHTS).max()
if not error < 0.01:
    raise SystemExit(f"the weights are wrong by {error}")
print(f"{workers} workers fitted the weights to within {error:.0e}")
Path("weights.json").write_text(json.dumps(weights.tolist()))
