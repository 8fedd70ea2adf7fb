"""The scheduler's login, against a real KDC."""

import importlib.util
import os
import time
from unittest import mock

import pytest
from harness import need, until
from kdc_harness import has_kerberos, running_kdc

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.hadoop.conf import HadoopConf
from yarn_gpu_scheduler.config.file import Yarn
from yarn_gpu_scheduler.hadoop import login
from yarn_gpu_scheduler.tools.sandbox import kdc

pytestmark = pytest.mark.slow

SECURE = HadoopConf("/conf", {"hadoop.security.authentication": "kerberos"})
NAME = f"brief/localhost@{kdc.REALM}"


@pytest.fixture(scope="module")
def _realm(tmp_path_factory):
    need(has_kerberos() and importlib.util.find_spec("gssapi"), "MIT Kerberos, gssapi")
    with running_kdc(tmp_path_factory.mktemp("kdc"), "HTTP/localhost") as realm:
        realm.add("brief/localhost", ticket_lifetime_s=3)
        # The login must not go by the first principal of its keytab.
        realm.share_keytab("HTTP/localhost", "brief/localhost")
        yield realm


@pytest.fixture
def realm(_realm):
    with mock.patch.dict(os.environ, KRB5_CONFIG=str(_realm.config)):
        yield _realm


def test_the_ticket_is_fresh_after_the_first_has_ended(realm, tmp_path):
    import gssapi

    yarn = Yarn(principal=NAME, keytab_file=str(realm.keytab("HTTP/localhost")))
    login.log_in(yarn, SECURE, tmp_path)
    ends_s = time.time() + gssapi.Credentials(usage="initiate").lifetime
    until(lambda: time.time() > ends_s + 1, 10)
    server = gssapi.Name("HTTP/localhost", gssapi.NameType.kerberos_principal)
    context = gssapi.SecurityContext(name=server, usage="initiate")
    assert context.step()
    assert str(gssapi.Credentials(usage="initiate").name) == NAME


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "needs yarn.principal and yarn.keytab_file"),
        ({"principal": NAME, "keytab_file": "/no/such"}, "/no/such cannot be read"),
        ({"principal": "stranger"}, "could not log in as stranger: .*kinit -kt"),
    ],
)
def test_a_failed_login_says_why(realm, tmp_path, keys, message):
    if keys:
        keys = {"keytab_file": str(realm.keytab("HTTP/localhost")), **keys}
    with pytest.raises(YarnGpuError, match=message):
        login.log_in(Yarn(**keys), SECURE, tmp_path)
