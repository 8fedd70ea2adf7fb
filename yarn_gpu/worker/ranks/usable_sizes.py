"""The worker's part in keeping an elastic job's global batch."""

import contextlib
import json
import re
from collections.abc import Callable
from pathlib import Path

from yarn_gpu.training._elastic import ELASTIC_VARIABLE, ElasticJob, SizeReport
from yarn_gpu.worker.setup.preparation import WorkerContext

_MAX_WARNINGS = 10
_MAX_WARNING_CHARS = 500
_WORLD_SIZE = re.compile(r"\$\{?WORLD_SIZE|\$\(\(.*\b(WORLD_SIZE|NNODES)")


class UsableSizes:
    """Tells the ranks the job's sizes, and reports which of them the ranks can use."""

    def __init__(self, context: WorkerContext, mask: Callable[[str], str]) -> None:
        self._context, self._mask = context, mask
        self._read_bytes = 0

    def variables(self) -> dict[str, str]:
        spec, task = self._context.spec, self._context.task
        if spec.elastic is None:
            return {}
        job = ElasticJob(
            workers=len(task.slots),
            min_workers=spec.min_workers or spec.workers,
            full_workers=spec.workers,
            version=f"{task.folder} {task.revision}",
            command_has_world_size=any(map(_WORLD_SIZE.search, self._shell_texts())),
            report_file=str(self._file),
        )
        return {ELASTIC_VARIABLE: json.dumps(job)}

    def refresh(self) -> None:
        if self._context.spec.elastic is None or not self._file.exists():
            return
        library = self._context.report.library
        with self._file.open("rb") as file:
            file.seek(self._read_bytes)
            lines = [line for line in file if line.endswith(b"\n")]
        for line in lines:
            self._read_bytes += len(line)
            workers, warning = SizeReport(*json.loads(line))
            if workers:
                common = [size for size in workers if size in library.usable_workers]
                library.usable_workers[:] = common or workers
            warning = self._mask(warning)[:_MAX_WARNING_CHARS].encode(errors="replace").decode()
            if warning and warning not in library.size_warnings:
                library.size_warnings.append(warning)
                del library.size_warnings[:-_MAX_WARNINGS]

    @property
    def _file(self) -> Path:
        return self._context.python_path[0] / ".usable-sizes"

    def _shell_texts(self) -> list[str]:
        """The command, and the shell scripts that it names."""
        texts = [" ".join(self._context.spec.argv())]
        for name in re.findall(r"[^\s'\"]+\.sh\b", texts[0]):
            with contextlib.suppress(OSError):
                texts.append((self._context.workdir / name).read_text(errors="replace"))
        return texts
