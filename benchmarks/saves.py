"""How long a save and a restore take, beside `hdfs dfs -put` and `-get` of the same bytes.

    .venv/bin/python benchmarks/saves.py [--rounds N] [--mebibytes N] [--files N]... [--no-hadoop]

Runs on a sandbox of its own, with checkpoints on HDFS. With --no-hadoop they are on a local path,
and there is nothing to compare with. A job is suspended, and its save lasts from the rank's last
write until the scheduler shows the checkpoint. A restore lasts from the moment when the container
is prepared until the script's first line. Hadoop's commands are timed whole, with Java's start.
"""

import json
import os
import shutil
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

from common import Report, either_cluster, options, parse
from harness import until

SAVING, RESTORING, LOCAL = "Saving", "Restoring", "Restoring on the same node"
FETCHED = "Fetched by 8 workers, over the checkpoint's size"
PUT, GET = "hdfs dfs -put", "hdfs dfs -get"
# A DataNode refreshes its counters this often.
COUNTERS_S = 10
# A virtual machine may give free memory back to its host within seconds. Until then a write is up
# to ten times as fast, which would favour whichever case follows a deletion.
SETTLE_S = 12

RANK = """
    import time
    began_s = time.time()
    import json, os, sys
    from yarn_gpu import training

    count, size = map(int, sys.argv[1:])
    run = training.attach()
    names = [f"{run.rank}-{number}" for number in range(count)]
    if run.resume_from:
        assert all((run.resume_from / name).stat().st_size == size for name in names)
        assert (run.resume_from / "metadata").read_text() == "shared"
        # Making the output folder is the last step of the container's preparation.
        prepared_s = os.stat(os.environ["YARN_GPU_OUTPUT_DIR"]).st_ctime
        print(json.dumps({"restore_s": began_s - prepared_s}))
    for step in range(run.step + 1, 10**9):
        time.sleep(0.05)
        if not run.step_done(step):
            continue
        piece = os.urandom(min(size, 1 << 20))
        with run.checkpoint() as folder:
            for name in names:
                with open(folder / name, "wb") as file:
                    for start in range(0, size, len(piece)):
                        file.write((os.urandom(16) + piece[16:])[: size - start])
            if run.rank == 0:
                (folder / "metadata").write_text("shared")
            print(json.dumps({"written_at_s": time.time()}))
"""


def main():
    parser = options(__doc__, rounds=3, sandbox=True)
    parser.add_argument("--mebibytes", type=int, default=1024)
    parser.add_argument("--files", type=int, action="append", help="by default 1, 512 and 20,000")
    parser.add_argument("--no-sharded", action="store_true", help="leave out the 8 workers")
    parser.add_argument("--no-hadoop", action="store_true")
    args = parse(parser, mebibytes=8)
    counts = args.files or ([1, 40] if args.tiny else [1, 512, 20_000])
    size_bytes, report = args.mebibytes << 20, Report("saves", args)
    with either_cluster(args) as cluster:
        bench = Bench(cluster, report, size_bytes, settle_s=0 if args.tiny else SETTLE_S)
        for _ in range(args.rounds):
            if not args.no_hadoop:
                bench.put_and_get()
            for count in counts:
                bench.save_and_restore(count)
            report.save()
        if not (args.no_hadoop or args.no_sharded):
            bench.sharded_resume()
    if not args.no_hadoop:
        for count in counts:
            for measure, theirs in ((SAVING, PUT), (RESTORING, GET)):
                ratio = report.median(measure, case(count)) / report.median(measure, theirs)
                name = f"{measure} {case(count)}, over {theirs}"
                report.target(name, ratio, at_most=1 if count == 1 else 2)
    report.finish(SAVING, RESTORING, LOCAL)


def case(count):
    return "one file" if count == 1 else f"{count:,} files"


class Bench:
    def __init__(self, cluster, report, size_bytes, settle_s):
        self.cluster, self.report, self.size_bytes = cluster, report, size_bytes
        self.settle_s = settle_s

    def put_and_get(self):
        remote = f"/saves-{os.getpid()}"
        with tempfile.TemporaryDirectory() as scratch:
            with open(f"{scratch}/up", "wb") as file:
                file.writelines(os.urandom(1 << 20) for _ in range(self.size_bytes >> 20))
            time.sleep(self.settle_s)
            self.report.add(SAVING, PUT, timed("-put", f"{scratch}/up", remote))
            time.sleep(self.settle_s)
            self.report.add(RESTORING, GET, timed("-get", remote, f"{scratch}/down"))
        self.cluster.store(remote).remove("")

    def save_and_restore(self, count):
        # Each node has a cache of its own, so the job stays on one.
        others = [node.name for node in self.cluster.client.list_nodes()][1:]
        # The file `metadata` is one of the files.
        shards = max(1, count - 1)
        job, save_s = self.save(shards, self.size_bytes // shards, avoid_nodes=others)
        self.report.add(SAVING, case(count), save_s)
        self.report.add(LOCAL, case(count), self.restore(job))
        self.empty_caches()
        self.report.add(RESTORING, case(count), self.restore(job))
        self.delete(job)

    def sharded_resume(self):
        keys = {"workers": 8, "resources": {"gpus": 1}, "checkpoint": {"restore": "own"}}
        job, _ = self.save(1, self.size_bytes // 8, **keys)
        self.empty_caches()
        before = self.bytes_read()
        self.restore(job)
        ratio = (self.bytes_read() - before) / self.size_bytes
        self.report.add(FETCHED, "restore: own", ratio, unit="times")
        self.report.target(FETCHED, ratio, at_most=1.2)
        self.delete(job)

    def save(self, count, size_bytes, **keys):
        command, keys = f"python3 rank.py {count} {size_bytes}", {"checkpoint": {}, **keys}
        client = self.cluster.client
        time.sleep(self.settle_s)
        job = client.submit(self.cluster.job_file(command, {"rank.py": RANK}, **keys)).id
        self.cluster.until(job, lambda status: status["progress"] and status["progress"]["step"])
        client.suspend(job)
        saved_at_s = next((time.time() for seen in client.watch(job) if seen.checkpoint.name), 0)
        self.cluster.until_state(job, "SUSPENDED")
        return job, saved_at_s - self.printed(job, "written_at_s", attempt=1)

    def restore(self, job):
        client = self.cluster.client
        time.sleep(self.settle_s)
        attempt = len(client.resume(job).attempts) + 1
        self.cluster.until(job, lambda status: len(status["attempts"]) == attempt)
        restore_s = self.printed(job, "restore_s", attempt)
        client.cancel(job)
        client.wait(job, timeout_s=120)
        return restore_s

    def printed(self, job, key, attempt):
        lines = until(lambda: [x for x in self.cluster.lines(job, attempt=attempt) if key in x])
        return json.loads(lines[-1])[key]

    def delete(self, job):
        self.cluster.run("delete", job, "--yes")

    def empty_caches(self):
        """The next restore then finds nothing on its node, as on a node that is new to the job."""
        for parent, folders, _ in os.walk(self.cluster.home):
            for name in {"yarn-gpu-data", "data-cache"}.intersection(folders):
                shutil.rmtree(Path(parent, name))

    def bytes_read(self):
        """How much the DataNodes have served to anyone, by their own count."""
        time.sleep(COUNTERS_S + 1)
        namenode = self.cluster.conf.get("dfs.namenode.http-address")
        nodes = json.loads(counters(namenode, "NameNode,name=NameNodeInfo")["LiveNodes"]).values()
        activity = "DataNode,name=DataNodeActivity*"
        return sum(counters(node["infoAddr"], activity)["BytesRead"] for node in nodes)


def counters(address, name):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{address}/jmx?qry=Hadoop:service={name}") as reply:
        return json.load(reply)["beans"][0]


def timed(*arguments):
    began_s = time.monotonic()
    subprocess.run(["hdfs", "dfs", *arguments], check=True, capture_output=True)
    return time.monotonic() - began_s


if __name__ == "__main__":
    main()
