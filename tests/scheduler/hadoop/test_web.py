"""HTTPS and authentication, against real TLS and a real KDC."""

import base64
import shutil
import ssl
import subprocess

import pytest
import variants
from cryptography.hazmat.primitives import serialization
from harness import need
from kdc_harness import has_kerberos, running_kdc

from yarn_gpu.errors import BadInputError
from yarn_gpu.hadoop.conf import HadoopConf
from yarn_gpu_scheduler.hadoop.web import Web, WebError
from yarn_gpu_scheduler.tools.sandbox import kdc

pytestmark = pytest.mark.slow

PAGE = {"/page": {"a": 1}}
PEM = serialization.Encoding.PEM


@pytest.fixture
def site(tmp_path, serve):
    """Starts a server that has a certificate for `name`, which is in trust.p12."""
    need(shutil.which("keytool"), "Java's keytool")

    def start(name="localhost", replies=PAGE):
        key, certificate = variants.key_pair(name)
        plain = (serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        (tmp_path / "key.pem").write_bytes(key.private_bytes(PEM, *plain))
        (tmp_path / "server.pem").write_bytes(certificate.public_bytes(PEM))
        (tmp_path / "trust.p12").write_bytes(variants.trust_store(certificate))
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(tmp_path / "server.pem", tmp_path / "key.pem")
        return f"https://{serve(replies, tls).address}/page"

    return start


def web(folder, store="trust.p12", password=variants.PASSWORD, values=None):
    settings = {"location": folder / store, "password": password} if store else {}
    trust = {f"ssl.client.truststore.{key}": str(value) for key, value in settings.items()}
    return Web(HadoopConf(folder, trust | (values or {})))


def test_the_sites_trust_store_is_used_and_no_other_certificate(site, tmp_path):
    url = site()
    with pytest.raises(WebError, match=r"not trusted.*ssl.client.truststore.location"):
        web(tmp_path, store=None).get(url)
    client = web(tmp_path)
    assert client.get(url) == {"a": 1}
    with pytest.raises(WebError, match="not trusted"):
        client.get(site())


def test_a_jks_store_needs_no_password(site, tmp_path):
    url, store = site(), ["-keystore", "trust.jks", "-storetype", "jks", "-storepass", "unknown"]
    add = ["keytool", "-importcert", "-noprompt", "-file", "server.pem", *store]
    subprocess.run(add, cwd=tmp_path, check=True, capture_output=True)
    assert web(tmp_path, "trust.jks", password="").get(url) == {"a": 1}


def test_an_unreadable_store_is_named(site, tmp_path):
    with pytest.raises(BadInputError, match=r"trust.p12: .*password.*ssl-client.xml"):
        web(tmp_path, password="mistaken").get(site())


def test_the_host_is_checked_unless_the_site_says_not_to(site, tmp_path):
    url = site("elsewhere")
    with pytest.raises(WebError, match="mismatch"):
        web(tmp_path).get(url)
    assert web(tmp_path, values={"hadoop.ssl.hostname.verifier": "ALLOW_ALL"}).get(url)


def test_https_is_never_given_up(site, serve, tmp_path):
    plain = serve(PAGE)
    url, client = site(replies={"/page": (307, plain.address)}), web(tmp_path)
    with pytest.raises(WebError, match="less secure"):
        client.get(url)
    assert not plain.queries


def test_simple_authentication_names_the_user(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("HADOOP_USER_NAME", "a&b")
    server = serve({"/page": lambda asked: asked.query})
    reply = web(tmp_path).get(f"http://{server.address}/page?x=1")
    assert reply == {"x": ["1"], "user.name": ["a&b"]}


def test_spnego_is_spoken_once_for_each_cookie(serve, tmp_path, monkeypatch):
    need(has_kerberos(), "MIT Kerberos")
    gssapi = pytest.importorskip("gssapi")
    callers = []

    def page(asked):
        if asked.headers["Cookie"] == f'hadoop.auth="u={len(callers)}"':
            return {"by": "cookie"}
        if not asked.headers["Authorization"]:
            return 401, "", ("WWW-Authenticate", "Negotiate"), ("Set-Cookie", "hadoop.auth=; a=b")
        context = gssapi.SecurityContext(usage="accept")
        context.step(base64.b64decode(asked.headers["Authorization"].split()[1]))
        callers.append(str(context.initiator_name))
        return 200, '{"by": "ticket"}', ("Set-Cookie", f'hadoop.auth="u={len(callers)}"; HttpOnly')

    url, client = f"http://{serve({'/page': page}).address}/page", web(tmp_path)
    with running_kdc(tmp_path / "kdc", "user1", "HTTP/127.0.0.1") as realm:
        monkeypatch.setenv("KRB5_CONFIG", str(realm.config))
        monkeypatch.setenv("KRB5_KTNAME", str(realm.keytab("HTTP/127.0.0.1")))
        monkeypatch.setenv("KRB5RCACHETYPE", "none")
        for variable in ("KRB5CCNAME", "KRB5_CLIENT_KTNAME"):
            monkeypatch.setenv(variable, f"FILE:{tmp_path}/none")
        with pytest.raises(WebError, match=r"no ticket for HTTP/127.0.0.1.*yarn.keytab_file"):
            client.get(url)
        monkeypatch.setenv("KRB5CCNAME", realm.kinit("user1")["KRB5CCNAME"])
        assert [client.get(url)["by"] for _ in range(2)] == ["ticket", "cookie"]
        callers.append("another, so that the cookie is void")
        assert client.get(url)["by"] == "ticket"
    assert callers[0] == f"user1@{kdc.REALM}"
