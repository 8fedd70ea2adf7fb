"""What is asked of YARN. No Docker engine is needed, and none is tested."""

import pytest

from yarn_gpu import JobSpec, Runtime
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu_scheduler.backends.yarn import localized
from yarn_gpu_scheduler.files.stores import Stores


@pytest.fixture
def extras(monkeypatch):
    monkeypatch.setattr(localized, "default_file_system", lambda: "hdfs://main")
    monkeypatch.setattr(localized, "check_readable", lambda *_: None)

    def ask(environment_url="", **runtime):
        spec = JobSpec(command="true", runtime=Runtime(**runtime)).to_proto()
        return localized.extras_for(Stores(), Task(spec=spec, environment_url=environment_url))

    return ask


def test_an_image_asks_for_the_docker_runtime_on_the_hosts_network(extras):
    assert extras(image="registry.example.com:5000/team/train:1.4").env == {
        "YARN_CONTAINER_RUNTIME_TYPE": "docker",
        "YARN_CONTAINER_RUNTIME_DOCKER_IMAGE": "registry.example.com:5000/team/train:1.4",
        "YARN_CONTAINER_RUNTIME_DOCKER_CONTAINER_NETWORK": "host",
        "YARN_CONTAINER_RUNTIME_DOCKER_RUN_OVERRIDE_DISABLE": "false",
        "YARN_CONTAINER_RUNTIME_DOCKER_TMPFS_MOUNTS": "/dev/shm",
        "PATH": "$PATH",
    }
    assert extras(installed="/opt/env") == ({}, {})


def test_skein_is_given_only_plain_urls_of_the_default_file_system(extras):
    left_out = ("/etc/a", "hdfs://main2/a", "hdfs://main:1/a", "hdfs:///$(a)", "viewfs:///a")
    files = {"a": "hdfs://main/a.zip", **{f"x{n}": url for n, url in enumerate(left_out)}}
    asked = extras("hdfs:///jobs/e.tar", venv="/venv", files=files, archives={"b": "hdfs:///b.tar"})
    assert {
        link: (f.source, str(f.type), str(f.visibility)) for link, f in asked.files.items()
    } == {
        "job-environment": ("hdfs://main/jobs/e.tar", "ARCHIVE", "PRIVATE"),
        "job-files-0": ("hdfs://main/a.zip", "FILE", "PRIVATE"),
        "job-archives-0": ("hdfs://main/b.tar", "ARCHIVE", "PRIVATE"),
    }
