"""The examples of parameter servers, Ray and Dask, with the real frameworks."""

import pytest
import role_examples
from harness import LocalCluster
from sealed import sealed

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def _inside(tmp_path_factory):
    folder = tmp_path_factory.mktemp("roles")
    with sealed(folder) as seal, LocalCluster(folder / "home", wrapper=seal.enter) as cluster:
        yield cluster, seal


@pytest.fixture
def inside(_inside):
    yield _inside
    _inside[0].cancel_all()


@pytest.mark.parametrize(
    "name",
    [
        "ray",
        pytest.param("dask", marks=pytest.mark.extended),
        pytest.param("parameter-server", marks=pytest.mark.extended),
    ],
)
def test_an_example_gets_its_result_sends_nothing_out_and_leaves_nothing(inside, name, tmp_path):
    role_examples.run_together(*inside, [name], tmp_path)


@pytest.mark.extended
@pytest.mark.parametrize("name", role_examples.ENVIRONMENTS)
def test_two_jobs_of_one_example_share_a_machine(inside, name, tmp_path):
    role_examples.run_together(*inside, [name, name], tmp_path)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "role", "command", "refusal"),
    [
        ("ray", "head", "bash node.sh env RAY_AUTH_TOKEN=another python primes.py", "Authenticat"),
        (
            "dask",
            "client",
            "python node.py env YARN_GPU_SECRET=another python node.py python fit.py",
            "TLS",
        ),
    ],
)
def test_a_client_with_another_secret_is_refused(inside, name, role, command, refusal):
    cluster, _ = inside
    job = role_examples.submit(cluster, name, "--set", f"roles.{role}.command={command}")
    cluster.run("wait", job, code=1)
    log = "\n".join(cluster.lines(job, role=role))
    assert refusal in log
    assert "2 workers" not in log
