"""`--from` copies a checkpoint for each job before the sweep is queued."""

import asyncio
import threading

import pytest
from harness import until
from scheduler.submit.test_sweeps import OWNER, Site, grid

from yarn_gpu.spec import JobSpec
from yarn_gpu.storage.checkpoints.content import CheckpointContent
from yarn_gpu.v1.api_pb2 import SubmitJobRequest
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint
from yarn_gpu_scheduler.files.checkpoints import Checkpoints


@pytest.mark.parametrize("mishap", [None, "storage fails", "caller hangs up", "repeat wins"])
def test_only_queued_jobs_keep_their_copies(tmp_path, monkeypatch, mishap):
    site, copying, go_on, begun = Site(tmp_path), threading.Event(), threading.Event(), []
    request = SubmitJobRequest(spec=JobSpec(command="true", sweep=grid(3)).to_proto())
    request.request_id = "once"

    def copy_origin(self, task, origin, real=Checkpoints.copy_origin):
        begun.append(task.job_id)
        if len(begun) == 2:
            copying.set()
            go_on.wait()
        real(self, task, origin)
        if len(begun) == 2:
            made.set()
            if mishap == "storage fails":
                raise OSError("no room")

    def submit():
        return site.submissions.submit(
            request, OWNER, CheckpointContent(Checkpoint(name="step-1"), [])
        )

    async def scene():
        first = asyncio.ensure_future(submit())
        await asyncio.to_thread(copying.wait)
        if mishap == "caller hangs up":
            first.cancel()
            await asyncio.wait([first])
        elif mishap == "repeat wins":
            await submit()
        go_on.set()
        await asyncio.gather(first, return_exceptions=True)

    made = threading.Event()
    monkeypatch.setattr(Checkpoints, "copy_origin", copy_origin)
    asyncio.run(scene())
    queued = set(site.engine.jobs)
    site.journal.close()
    assert len(queued) == (3 if mishap in (None, "repeat wins") else 0)
    assert mishap == "repeat wins" or made.wait(60)
    until(lambda: {path.name for path in (tmp_path / "jobs").iterdir()} == queued, 60)
