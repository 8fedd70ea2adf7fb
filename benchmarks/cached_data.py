"""How much later a job starts if it has a data set that its node has cached.

    .venv/bin/python benchmarks/cached_data.py [--rounds N] [--gigabytes N] [--files N]

Runs on a sandbox of its own, with one node and the data set in a folder on HDFS. A start lasts from
the submit, with its checks, until the job's command runs.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor

from common import Report, hadoop_sandbox, options, parse

START = "Submit to running"


def main():
    parser = options(__doc__, rounds=4, sandbox=True)
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--files", type=int, default=100)
    args = parse(parser, gigabytes=0.001, files=4)
    report = Report("cached_data", args)
    size_bytes = int(args.gigabytes * 1e9 / args.files)
    with hadoop_sandbox(args, nodes=1) as cluster:
        store, content = cluster.store(f"/cached-data-{os.getpid()}"), os.urandom(size_bytes)
        # A shared sandbox has several nodes, and each has a cache of its own.
        others = [node.name for node in cluster.client.list_nodes()][1:]

        def start_s(**keys):
            command = "date +%s.%N; cat /dev/null $(find data/ -type f 2> /dev/null) | wc -c"
            file = cluster.job_file(command, avoid_nodes=others, **keys)
            submit_s = time.time()
            job = cluster.client.submit(file).id
            cluster.succeeds(job)
            started, read_bytes = cluster.lines(job)
            assert int(read_bytes) == (size_bytes * args.files if keys else 0)
            return float(started) - submit_s

        try:
            with ThreadPoolExecutor(4) as pool:
                paths = (f"day={n % 10}/part-{n}" for n in range(args.files))
                list(pool.map(lambda path: store.create(path, content), paths))
            data = {"runtime": {"files": {"data": f"{store.url}/"}}}
            report.add(START, "the first job with the data", start_s(**data))
            for _ in range(args.rounds):
                report.add(START, "no data", start_s())
                report.add(START, "cached data", start_s(**data))
        finally:
            store.remove("")
    delay_s = report.median(START, "cached data") - report.median(START, "no data")
    report.target("Delay from cached data, s", delay_s, at_most=1)
    report.finish(START)


if __name__ == "__main__":
    main()
