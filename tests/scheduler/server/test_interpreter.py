import subprocess
import sys

# In a process of its own, since it changes the collector's settings for good.
SCRIPT = """
import asyncio, gc, sys, types, weakref
from yarn_gpu_scheduler.server import interpreter

class Cycle:
    def __init__(self):
        self.itself = self

async def until_gone(reference):
    while reference():
        await asyncio.sleep(0.001)

async def main():
    interpreter._COLLECT_EVERY_S = 0
    core = types.SimpleNamespace(jobs=(), cluster=types.SimpleNamespace(holders=()))
    collecting = asyncio.create_task(interpreter.keep_collecting(core))
    await asyncio.sleep(0)
    await until_gone(weakref.ref(Cycle()))
    old = Cycle()
    gc.collect(1)
    reference, old = weakref.ref(old), None
    core.jobs = [[object() for _ in range(25)] for _ in range(sys.getallocatedblocks() // 25)]
    for _ in range(3 * interpreter._COLLECTIONS_A_CENSUS):
        await asyncio.sleep(0)
    print(reference() is not None)
    growth = [object() for _ in range(sys.getallocatedblocks())]
    await until_gone(reference)

asyncio.run(main())
"""


def test_young_garbage_goes_by_the_clock_and_old_garbage_once_memory_has_outgrown_the_jobs():
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], timeout=60) == b"True\n"
