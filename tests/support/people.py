"""Users of a shared scheduler, each with a home of their own."""

import contextlib
import importlib.util
import itertools
import json
import shutil
from dataclasses import replace

import pytest
from harness import Cluster, LocalCluster, need
from kdc_harness import has_kerberos, running_kdc

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.protocol.rpc.endpoint import read_endpoint
from yarn_gpu.v1.token_pb2 import CreateTokenRequest
from yarn_gpu.v1.token_pb2_grpc import TokenServiceStub
from yarn_gpu_scheduler.tools.sandbox import kdc

SERVICE = "yarn-gpu/localhost"
_homes = itertools.count()


class Person(Cluster):
    """Has the scheduler's public file, and whatever `env` holds."""

    def __init__(self, cluster, env):
        super().__init__(cluster.home.with_name(f"person-{next(_homes)}"))
        self.home.mkdir()
        shutil.copy(cluster.state_dir / "public-client.yaml", self.home / "client.yaml")
        self.env.update(env)

    @property
    def endpoint(self):
        public = read_endpoint(self.home / "client.yaml")
        return replace(public, token=self.env.get("YARN_GPU_TOKEN", ""))


def with_token(cluster, user, lifetime_s=3600):
    request = CreateTokenRequest(user=user, lifetime={"seconds": lifetime_s})
    made = cluster.client.unary(cluster.client.stub(TokenServiceStub).CreateToken, request)
    person = Person(cluster, {"YARN_GPU_TOKEN": made.secret})
    person.token_id = made.token.id
    return person


@contextlib.contextmanager
def running_realm(folder):
    need(has_kerberos(), "MIT Kerberos")
    need(importlib.util.find_spec("gssapi"), "gssapi")
    names = (SERVICE, "other/localhost", "owner", "other", "admin", "owner/cron", "owner/admin")
    with running_kdc(folder, *names) as running:
        yield running


def kerberos_cluster(home, realm, **access):
    access = {
        "principal": SERVICE,
        "keytab_file": str(realm.keytab(SERVICE)),
        "operators": ["admin"],
        "principals": {f"owner/cron@{kdc.REALM}": "owner"},
        **access,
    }
    env = {"KRB5_CONFIG": str(realm.config)}
    return LocalCluster(home, listen="127.0.0.1:0", env=env, access=access)


def audited(cluster, **wanted):
    entries = map(json.loads, (cluster.state_dir / "audit.log").read_text().splitlines())
    return [entry for entry in entries if wanted.items() <= entry.items()]


@contextlib.contextmanager
def refused(reason, match=None):
    with pytest.raises(YarnGpuError, match=match) as caught:
        yield
    assert caught.value.reason == reason, caught.value
