# A Ray cluster that lasts as long as one script. Needs ray 2.55 or later.
name: ray
roles:
  head:
    command: bash node.sh python primes.py
  worker:
    command: bash node.sh
    workers: 2
    resources: {cpus: 1, memory: 2GiB}
    helper: true

# Ray would take 30% of the machine for its object store, whatever the worker's memory.
env: {OBJECT_STORE_BYTES: "500000000"}
