import asyncio
import math

from yarn_gpu.storage.job_folder import JobFolder
from yarn_gpu.v1.checkpoint_pb2 import Progress
from yarn_gpu.v1.worker_pb2 import LoggedSteps
from yarn_gpu.worker.metrics.recorder import Recorder


def test_the_steps_of_run_log_are_those_of_the_lowest_rank(tmp_path):
    async def attempt():
        recorder = Recorder(JobFolder(str(tmp_path)).store, 1, 0, Progress())
        for rank, step in [(1, 9), (0, 0), (0, 3), (1, 1), (0, math.nan), (0, -1), (0, 4)]:
            recorder.show((rank, False), "step", step)
        await recorder.close()
        return recorder.steps.summary

    assert asyncio.run(attempt()) == LoggedSteps(first=3, last=4, went_back=False)
