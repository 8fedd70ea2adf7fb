import hashlib
import io

import pytest

from yarn_gpu.bundles import snapshot
from yarn_gpu.errors import BadInputError
from yarn_gpu.spec import JobSpec
from yarn_gpu.storage.job_folder import JobFolder
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu.worker.setup.preparation import prepare_workdir
from yarn_gpu.worker.setup.variables import job_env


def filled(tmp_path, template, value):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "a ü.txt").write_bytes(template)
    snapshot.pack(tmp_path / "code", archive := io.BytesIO())
    name, folder = hashlib.sha256(archive.getvalue()).hexdigest(), JobFolder(str(tmp_path / "job"))
    folder.store.create(f"snapshots/{name}.tar.gz", archive.getvalue())
    spec = JobSpec(command="true", params={"a": value}, templates=("a ü.txt",))
    prepare_workdir(tmp_path / "work", folder, name, spec)
    return (tmp_path / "work" / "a ü.txt").read_bytes()


def test_a_template_keeps_its_mark_and_its_line_ends(tmp_path):
    template = "\ufeffé: ${params.a}\r\nb\rc\n"
    assert filled(tmp_path, template.encode(), "模") == "\ufeffé: 模\r\nb\rc\n".encode()


def test_a_template_that_would_fill_the_memory_is_refused(tmp_path):
    with pytest.raises(BadInputError, match="filled in, it is over the limit of 16 MiB"):
        filled(tmp_path, b"${params.a}" * 100_000, "x" * 100_000)


def test_a_job_gets_no_search_path_from_the_shell_that_started_its_scheduler(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "/another/project")

    def python_path(**sent):
        task = Task(node_env=sent, slots=[{"ranks": 1}])
        return job_env(task, task.slots[0], JobSpec(command="true"), "127.0.0.1").get("PYTHONPATH")

    assert python_path(PATH="/bin") is None
    assert python_path(PATH="/bin", PYTHONPATH="/mine") == "/mine"
    # A shared scheduler is sent nothing, and its operator chooses the variables.
    assert python_path() == "/another/project"
