"""Lists a job's outputs and checkpoints one folder at a time."""

from collections import Counter
from collections.abc import Collection

from yarn_gpu.storage.entries import Kind, printable
from yarn_gpu.storage.output_files import OutputFiles
from yarn_gpu.v1 import dashboard_pb2 as pb
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu_scheduler.api.paging import page_size
from yarn_gpu_scheduler.api.per_user_limiter import PerUserLimiter
from yarn_gpu_scheduler.api.worker_choice import WorkerChoice
from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.files.checkpoints import Checkpoints
from yarn_gpu_scheduler.files.stores import Stores

# The job's owner can write any size into a listing, and the sums must fit the protocol.
_MAX_BYTES = 2**63


class FolderLists:
    """Answers ListFolder. The guard has checked the caller, and files are read as the owner."""

    def __init__(self, config: Config, engine: Engine, stores: Stores) -> None:
        self._engine, self._stores = engine, stores
        self._checkpoints = Checkpoints(config, stores)
        self._limiter = PerUserLimiter()

    async def list(self, request: pb.ListFolderRequest) -> pb.ListFolderResponse:
        job, choice = self._engine.job(request.job_id), WorkerChoice(request.role)
        choice.check_ever(job)
        task, workers = self._engine.task(job.id), choice.in_attempts(job)
        return await self._limiter.read(task.owner, lambda: self._read(task, request, workers))

    def _read(
        self, task: Task, request: pb.ListFolderRequest, workers: Collection[tuple[int, int]] | None
    ) -> pb.ListFolderResponse:
        response = pb.ListFolderResponse()
        if request.checkpoint:
            entries = self._checkpoints.as_folder(task, request.checkpoint)
            sizes = {entry.path: entry.size_bytes for entry in entries if entry.kind == Kind.FILE}
        else:
            store = self._stores.store_for(task.folder, task.owner)
            outputs, warnings = OutputFiles(store).listing(request.attempt or None, workers)
            sizes = {output.path: output.entry.size_bytes for output in outputs}
            response.warnings.extend(warnings)
        prefix = f"{request.folder}/" if request.folder else ""
        size_bytes, files = Counter[str](), Counter[str]()
        for path, size in sizes.items():
            if (shown := printable(path)).startswith(prefix):
                name, is_folder, _ = shown.removeprefix(prefix).partition("/")
                size_bytes[name] += max(0, size)
                files[name] += bool(is_folder)
        names = sorted(files, key=lambda name: (not files[name], name))
        for name in names[request.offset : request.offset + page_size(request.page_size)]:
            size = min(size_bytes[name], _MAX_BYTES)
            response.entries.add(name=name, size_bytes=size, files=files[name])
        response.total, response.size_bytes = len(names), min(size_bytes.total(), _MAX_BYTES)
        return response
