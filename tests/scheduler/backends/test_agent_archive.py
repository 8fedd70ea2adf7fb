"""The archive of our own code, from which masters and workers run on YARN."""

import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from yarn_gpu.hadoop import site
from yarn_gpu.hadoop.conf import HadoopConf
from yarn_gpu.storage.store import open_store
from yarn_gpu_scheduler.backends.yarn import agent_archive

CONF = HadoopConf(Path("/conf"), {"fs.defaultFS": "hdfs://prod", "a.password": "b"})
CHECK = """
import importlib, os, pkgutil, sys
sys.modules['distutils'] = None  # As from Python 3.12 on.
import yarn_gpu.master, yarn_gpu.worker
for package in (yarn_gpu.worker, yarn_gpu.master):
    for module in pkgutil.iter_modules(package.__path__, package.__name__ + "."):
        importlib.import_module(module.name)
import yarn_gpu.storage.hdfs.store
conf = yarn_gpu.hadoop.site.current().conf
assert {key: conf.get(key) for key in conf.names()} == {"fs.defaultFS": "hdfs://prod"}
from google.protobuf.internal import api_implementation
assert api_implementation.Type() == "upb"
assert pkgutil.get_data("grpc._cython", "_credentials/roots.pem")
for name, module in sorted(sys.modules.items()):
    if name.startswith("yarn_gpu"):
        print(name, os.path.isfile(module.__file__))
"""


@pytest.mark.slow
def test_it_has_few_files_and_all_that_masters_and_workers_import_or_run(tmp_path):
    name = agent_archive.publish(open_store(str(tmp_path)), site.for_containers(CONF))
    with tarfile.open(tmp_path / name) as archive:
        assert len(archive.getnames()) < 150
        archive.extractall(tmp_path / "runtime", filter="data")
    (tmp_path / "runtime/check.py").write_text(CHECK)
    command = [sys.executable, "-I", "-S", "runtime", "check"]
    lines = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    on_disk = dict(map(str.split, lines))
    assert on_disk["yarn_gpu.master.master"] == "False"
    by_path = ("", ".worker.processes.shim", ".worker.metrics.matcher", ".worker.setup.preparation")
    assert {on_disk[f"yarn_gpu{name}"] for name in by_path} == {"True"}
    assert (tmp_path / "runtime/yarn_gpu/worker/setup/rank_path/sitecustomize.py").is_file()
    assert (tmp_path / "runtime/yarn_gpu/training/__init__.py").is_file()
