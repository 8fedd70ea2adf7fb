"""Our WebHDFS store against the library hdfs-native, on an HDFS whose parts fail.

    .venv/bin/python benchmarks/hdfs_clients.py [--case NAME]... [--out DIR]

HDFS has six DataNodes, two NameNodes and Hadoop's stock timeouts. The contenders take turns, each
time in a new process. Both write under a temporary name and rename, as a store must. Blocks are of
1 MiB under a fault, so that a file of 8 MiB meets as many DataNodes as one of 1 GiB usually does.
"""

import contextlib
import io
import json
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

OURS, NATIVE = "WebHDFS", "hdfs-native"
MIB = 1 << 20
CASES = ("healthy", "dead", "hanging", "failover", "safe-mode", "quota")
_AT_ONCE = 4
_DEADLINE_S = 300


def main():
    import common
    import variants
    from sandbox_harness import Sandbox

    parser = common.options(__doc__, rounds=3)
    parser.add_argument("--case", action="append", choices=CASES, help="by default all")
    parser.add_argument("--files", type=int, default=8, help="of 8 MiB, under each fault")
    parser.add_argument("--large-mib", type=int, default=512)
    args = common.parse(parser, files=1, large_mib=8)
    report = common.Report("hdfs_clients", args)
    report.details["errors"] = {}
    cases = args.case or (["healthy", "dead"] if args.tiny else CASES)
    if "healthy" in cases:
        with Sandbox.started(nodes=1, datanodes=3, variants=[variants.two_namenodes]) as yarn:
            healthy(yarn, report, args)
    if faults := [case for case in cases if case != "healthy"]:
        changes = [variants.two_namenodes, variants.small_blocks]
        with Sandbox.started(nodes=1, datanodes=6, variants=changes) as yarn:
            turn(yarn, OURS, "write", "/stored", args.files, 8 * MIB)
            for case in faults:
                faulty(yarn, report, case, args.files)
                report.save()
    report.finish(*list(report.samples)[:4])
    print(json.dumps(report.details["errors"], indent=1))


def healthy(yarn, report, args):
    # The first round warms up the JVMs.
    for number in range(args.rounds + 1):
        for name in (OURS, NATIVE):
            folder = f"/healthy/{name}-{number}"
            written = turn(yarn, name, "write", folder, 1, args.large_mib * MIB)
            read = turn(yarn, name, "read", folder, 1, args.large_mib * MIB)
            small = turn(yarn, name, "write", f"{folder}/small", 40, 1000)
            yarn.store(folder).remove("")
            if number:
                report.add("Writing", name, args.large_mib / written["s"], unit="MiB/s")
                report.add("Reading", name, args.large_mib / read["s"], unit="MiB/s")
                report.add("Small files", name, small["done"] / small["s"], unit="a second")
                report.add("Peak memory while writing", name, written["peak_mb"], unit="MB")


def faulty(yarn, report, case, files):
    yarn.store(f"/{case}").make_folder(0o700)
    {
        "dead": lambda: yarn.kill("datanode-1"),
        "hanging": lambda: yarn.freeze("datanode-2"),
        "failover": lambda: (yarn.kill(yarn.active_namenode), yarn.fail_over()),
        "safe-mode": yarn.enter_safe_mode,
        "quota": lambda: yarn.set_quota(f"/{case}", space_bytes=MIB),
    }[case]()
    for name in (NATIVE, OURS):
        for verb, folder in (("read", "/stored"), ("write", f"/{case}/{name}")):
            found = turn(yarn, name, verb, folder, files, 8 * MIB)
            report.add(f"{case}: {verb}s that worked", name, found["done"], unit=f"of {files}")
            report.add(f"{case}: time for the {verb}s", name, found["s"])
            if found["errors"]:
                report.details["errors"][f"{case}, {verb}, {name}"] = found["errors"][0]
    yarn.heal()


def turn(yarn, *arguments):
    command = [sys.executable, __file__, "--turn", *map(str, arguments)]
    return json.loads(subprocess.check_output(command, env=yarn.hadoop_env))


class Native:
    """With the settings that serve it best: it does not trim, and waits 60 s for a DataNode."""

    def __init__(self, folder):
        import hdfs_native

        settings = {"dfs.ha.namenodes.sandbox": "nn1,nn2", "dfs.client.socket-timeout": "5000"}
        self._client, self._folder = hdfs_native.Client("hdfs://sandbox", settings), folder

    def create_from(self, name, source):
        path = f"{self._folder}/{name}"
        file = self._client.create(f"{path}.unfinished")
        while piece := source.read(256 << 10):
            file.write(piece)
        file.close()
        self._client.rename(f"{path}.unfinished", path)

    def open(self, name):
        return contextlib.nullcontext(self._client.read(f"{self._folder}/{name}"))


class Repeated(io.RawIOBase):
    def __init__(self, size):
        self._left, self._piece = size, random.randbytes(MIB)

    def read(self, count):
        piece = self._piece[: min(count, self._left)]
        self._left -= len(piece)
        return piece


def take_turn(name, verb, folder, files, size):
    """What has not ended by the deadline counts as failed."""
    if name == OURS:
        from yarn_gpu.hadoop import site
        from yarn_gpu.storage.hdfs.store import HdfsStore

        store = HdfsStore(f"hdfs://{folder}", settings=site.current())
    else:
        store = Native(folder)

    def transfer(number):
        if verb == "write":
            return store.create_from(str(number), Repeated(int(size)))
        with store.open(str(number)) as file:
            assert sum(map(len, iter(lambda: file.read(MIB), b""))) == int(size)
        return None

    began_s, errors = time.monotonic(), []
    pool = ThreadPoolExecutor(_AT_ONCE)
    for future in [pool.submit(transfer, number) for number in range(int(files))]:
        try:
            future.result(began_s + _DEADLINE_S - time.monotonic())
        except BaseException as error:  # A panic in hdfs-native is no Exception.
            errors.append(f"{type(error).__name__}: {error}"[:200])
    found = {
        "s": time.monotonic() - began_s,
        "done": int(files) - len(errors),
        "errors": errors,
        "peak_mb": peak_mb(),
    }
    print(json.dumps(found), flush=True)
    # A transfer that hangs cannot be ended in any other way.
    os._exit(0)


def peak_mb():
    """getrusage would count the parent's memory from before the exec."""
    with open("/proc/self/status") as status:
        return int(status.read().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


if __name__ == "__main__":
    take_turn(*sys.argv[2:]) if sys.argv[1:2] == ["--turn"] else main()
