# A Dask cluster that lasts as long as one script. Needs dask, distributed, numpy and cryptography.
name: dask
roles:
  client:
    command: python node.py python fit.py
  scheduler:
    command: python node.py dask scheduler --host tls://$YARN_GPU_HOSTS_SCHEDULER
    helper: true
  worker:
    # Without these flags, Dask would size each worker for the whole machine.
    command: python node.py dask worker --nthreads 1 --memory-limit 1.5GiB
    workers: 2
    resources: {cpus: 1, memory: 2GiB}
    helper: true
