import json
import sys

import pytest
from fake_scheduler import make_job

from yarn_gpu.client import discovery
from yarn_gpu.client.discovery import Kind
from yarn_gpu.errors import BadInputError
from yarn_gpu.protocol import passed_variables
from yarn_gpu.protocol.rpc.endpoint import Endpoint, write_endpoint

PEM = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"


def configure(kind, port):
    endpoint = Endpoint(f"127.0.0.1:{port}", f"token-{port}")
    path = discovery.endpoint_file(kind)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_endpoint(path, endpoint)
    return endpoint


def test_each_source_outranks_the_one_before(monkeypatch):
    assert discovery.locate().kind is Kind.PERSONAL
    cluster = configure(Kind.CLUSTER, 1)
    assert discovery.locate().endpoint == cluster
    sandbox = configure(Kind.SANDBOX, 2)
    assert discovery.locate().endpoint == sandbox
    monkeypatch.setenv("YARN_GPU_ADDRESS", cluster.address)
    assert discovery.locate().endpoint == cluster
    assert discovery.locate(local=True).kind is Kind.PERSONAL


def test_a_stored_token_goes_to_no_other_address(monkeypatch, tmp_path):
    configure(Kind.CLUSTER, 1)
    monkeypatch.setenv("YARN_GPU_ADDRESS", "127.0.0.1:3")
    with pytest.raises(BadInputError, match="YARN_GPU_TOKEN"):
        discovery.locate()
    (tmp_path / "pem").write_text(PEM, "utf-16", newline="\r\n")
    monkeypatch.setenv("YARN_GPU_TOKEN", "mine\n")
    monkeypatch.setenv("YARN_GPU_CERTIFICATE", str(tmp_path / "pem"))
    assert discovery.locate().endpoint == Endpoint("127.0.0.1:3", "mine", PEM)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("YARN_GPU_ADDRESS", "no-port"),
        ("YARN_GPU_ADDRESS", "local host:1"),
        ("YARN_GPU_TOKEN", "a\nb"),
        ("YARN_GPU_CERTIFICATE", "gone"),
    ],
)
def test_a_bad_variable_is_named(monkeypatch, name, value):
    monkeypatch.setenv("YARN_GPU_ADDRESS", configure(Kind.CLUSTER, 1).address)
    monkeypatch.setenv(name, value)
    with pytest.raises(BadInputError, match=name):
        discovery.locate()


def test_a_wrong_token_is_refused(cli, scheduler, monkeypatch):
    scheduler.put(make_job())
    monkeypatch.setenv("YARN_GPU_ADDRESS", scheduler.address)
    monkeypatch.setenv("YARN_GPU_TOKEN", "wrong")
    result = cli("status", "1", "--json")
    assert result.returncode == 1
    assert json.loads(result.stdout)["error"]["reason"] == "UNAUTHENTICATED"


def test_a_dead_scheduler_is_reported_and_not_replaced(cli, scheduler, job_file, home):
    scheduler.stop()
    result = cli("submit", job_file)
    assert result.returncode == 3
    assert scheduler.address in result.stderr
    assert not (home / "personal").exists()


def test_with_no_scheduler_the_error_says_where_it_looked(cli, home):
    result = cli("list")
    assert result.returncode == 3
    assert str(home / "client.yaml") in result.stderr
    assert list(home.iterdir()) == []


def test_a_hadoop_host_gets_no_personal_scheduler_unasked(cli, job_file, home, monkeypatch):
    monkeypatch.setenv("HADOOP_CONF_DIR", str(job_file.parent))
    result = cli("submit", job_file)
    assert result.returncode == 3
    assert "--local" in result.stderr
    assert list(home.iterdir()) == []


def test_a_virtualenv_that_is_not_activated_comes_first(monkeypatch, tmp_path):
    venv, links = tmp_path / "venv", tmp_path / "links"
    for folder in (venv, links):
        folder.mkdir()
    (venv / "python").touch()
    (venv / "yarn-gpu").touch()
    (links / "yarn-gpu").symlink_to(venv / "yarn-gpu")

    def path_for(folder, path):
        monkeypatch.setattr(sys, "argv", [str(folder / "yarn-gpu")])
        monkeypatch.setenv("PATH", path)
        return passed_variables.for_job()["PATH"]

    assert path_for(venv, "/usr/bin") == f"{venv}:/usr/bin"
    assert path_for(venv, f"/usr/bin:{venv}/") == f"/usr/bin:{venv}/"
    assert path_for(links, "/usr/bin") == "/usr/bin"


def test_the_sites_file_serves_users_who_have_none(monkeypatch, tmp_path):
    monkeypatch.setattr(discovery, "SITE_FILE", tmp_path / "site.yaml")
    discovery.SITE_FILE.write_text("address: 127.0.0.1:4\nprincipal: yarn-gpu/edge@REALM\n")
    site = Endpoint("127.0.0.1:4", principal="yarn-gpu/edge@REALM")
    assert discovery.locate().endpoint == site
    own = configure(Kind.CLUSTER, 1)
    assert discovery.locate().endpoint == own
    monkeypatch.setenv("YARN_GPU_TOKEN", "mine")
    assert discovery.locate().endpoint == Endpoint(own.address, "mine")
    monkeypatch.setenv("YARN_GPU_ADDRESS", site.address)
    assert discovery.locate().endpoint == Endpoint(site.address, "mine", principal=site.principal)
