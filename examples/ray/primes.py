"""Counts the primes below ten million on a Ray cluster, one range in each task."""

import json
import math
from pathlib import Path

import ray

LIMIT = 10_000_000
KNOWN_COUNT = 664_579
RANGE = 250_000


@ray.remote(scheduling_strategy="SPREAD")
def count_primes(start, end):
    is_prime = bytearray([1]) * (end - start)
    for factor in range(2, math.isqrt(end) + 1):
        first = max(factor * factor, math.ceil(start / factor) * factor)
        is_prime[first - start :: factor] = bytes(len(range(first, end, factor)))
    return sum(is_prime), ray.get_runtime_context().get_node_id()


ray.init(address="auto")
tasks = [count_primes.remote(max(2, start), start + RANGE) for start in range(0, LIMIT, RANGE)]
counts, nodes = zip(*ray.get(tasks), strict=True)
if sum(counts) != KNOWN_COUNT:
    raise SystemExit(f"counted {sum(counts)} primes, but there are {KNOWN_COUNT}")
print(f"{len(set(nodes))} workers counted {sum(counts)} primes")
Path("primes.json").write_text(json.dumps(counts))
