"""RuntimeService, on a real scheduler with two users."""

import hashlib
import io
import os
import subprocess
import sys
import tarfile

import pytest
from harness import LocalCluster, until
from people import with_token

from yarn_gpu import JobSpec, Runtime
from yarn_gpu.bundles.environment import limits
from yarn_gpu.client import shipping
from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu.v1.runtime_pb2 import UploadEnvironmentRequest
from yarn_gpu.v1.runtime_pb2_grpc import RuntimeServiceStub
from yarn_gpu_scheduler.config.loading import load_config
from yarn_gpu_scheduler.files.environments import Environments
from yarn_gpu_scheduler.files.stores import Stores
from yarn_gpu_scheduler.state.files import FolderFiles

pytestmark = pytest.mark.slow

# Runs yarn-gpu, whose upload goes just past $HOLD_AFTER bytes and then waits for the file $GATE.
HELD = """
import os, sys, time
from yarn_gpu.cli.main import main
from yarn_gpu.client import shipping

def held(*args, pieces=shipping._pieces):
    for piece in pieces(*args):
        if piece.offset > int(os.environ["HOLD_AFTER"]):
            while not os.path.exists(os.environ["GATE"]):
                time.sleep(0.05)
        yield piece

shipping._pieces = held
sys.exit(main())
"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("uploads") / "home", listen="127.0.0.1:0") as cluster:
        yield cluster


def archive(name):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as tar:
        tar.addfile(tarfile.TarInfo(name))
    return out.getvalue(), hashlib.sha256(out.getvalue()).hexdigest()


def send(client, environment_id, data, size=None, offset=0):
    piece = UploadEnvironmentRequest(
        environment_id=environment_id, size_bytes=size or len(data), offset=offset, data=data
    )
    return client.unary(
        client.stub(RuntimeServiceStub).UploadEnvironment, lambda: iter([piece])
    ).complete


def state(client, environment_id):
    found = shipping.state_of(client, environment_id)
    return found.complete, found.received_bytes


def spec(**runtime):
    return JobSpec(command="true", runtime=Runtime(**runtime)).to_proto()


def test_an_upload_goes_on_from_what_has_arrived(shared):
    client, (data, name) = shared.client, archive("pieces")
    assert not send(client, name, data[:1000], len(data))
    assert state(client, name) == (False, 1000)
    with pytest.raises(YarnGpuError, match="Submit again"):
        send(client, name, data[2000:], len(data), 2000)
    assert send(client, name, data[500:], len(data), 500)
    assert state(client, name) == (True, 0)


def test_one_users_upload_is_nothing_to_another(shared):
    owner, other = (with_token(shared, user).client for user in ("owner", "other"))
    data, name = archive("private")
    assert send(owner, name, data)
    assert state(other, name) == (False, 0)
    with pytest.raises(YarnGpuError, match="does not have the environment"):
        other.submit_message(spec(venv="/venv", environment_id=name))
    with pytest.raises(BadInputError, match="does not match its id"):
        send(other, name, archive("something else")[0])
    assert (state(owner, name), state(other, name)) == ((True, 0), (False, 0))
    owner.close()
    other.close()


def test_an_operator_resumes_a_job_with_its_owners_environment(shared, venv):
    owner = with_token(shared, "owner")
    job = owner.run("submit", shared.job_file("greet", runtime={"venv": str(venv)})).stdout.strip()
    shared.cancel_all()
    assert "Uploading" not in shared.run("resume", job, "--from-start").stderr
    shared.succeeds(job)


def test_bad_uploads_are_refused_and_leave_nothing(shared):
    client, (data, name) = shared.client, archive("../outside")
    with pytest.raises(BadInputError, match="is outside its folder"):
        send(client, name, data)
    with pytest.raises(BadInputError, match="may have 32GiB"):
        send(client, name, data, limits.MAX_BYTES + 1)
    with pytest.raises(BadInputError, match="SHA-256"):
        send(client, "../journal.db", data)
    # `rglob` would raise if it met a container's folder just as that is removed.
    for _, folders, files in os.walk(shared.state_dir):
        assert not [each for each in folders + files if each.startswith((name, "outside"))]
    with pytest.raises(BadInputError, match="never opens a path of yours"):
        client.submit_message(spec(venv=str(shared.state_dir)))
    with pytest.raises(YarnGpuError, match="needs YARN's Docker runtime"):
        client.submit_message(spec(image="team/train"))


def test_a_user_has_few_unfinished_uploads(shared):
    names = [f"{number}" * 64 for number in range(6)]
    for name in names:
        send(shared.client, name, b"x", 2)
    received = [state(shared.client, name)[1] for name in names]
    assert (sum(received), received[-1]) == (4, 1)


def test_only_what_is_long_unused_and_needed_by_no_job_is_pruned(shared):
    client = with_token(shared, "user1").client
    (needed, recent, old) = names = [archive(word)[1] for word in ("needed", "recent", "old")]
    for word, name in zip(("needed", "recent", "old"), names, strict=True):
        send(client, name, archive(word)[0])
    folder = shared.state_dir / "environments/environments-user1"
    for name in names:
        os.utime(folder / f"{name}.used", (0, 0))
    assert state(client, recent) == (True, 0)
    task = Task(owner="user1", spec=spec(venv="/venv", environment_id=needed))
    config, files = load_config(shared.home / "scheduler.yaml"), FolderFiles(shared.state_dir)
    assert Environments(config, Stores(), files).prune([task], 3600) == 1
    assert {path.stem for path in folder.iterdir()} == {needed, recent}
    with pytest.raises(YarnGpuError, match=r"Send it again with `--set runtime\.venv=PATH`"):
        client.submit_message(spec(venv="/venv", environment_id=old))
    client.close()


def test_a_submit_outlives_its_own_death_and_the_schedulers(shared, venv, gate):
    """The first submit is killed in mid-upload, and the scheduler in the middle of the second."""
    with (venv / "share/large").open("wb") as file:
        file.truncate(size := 300 << 20)
    job_file = shared.job_file("greet", runtime={"venv": str(venv)})

    def submit_until(least_bytes):
        command = [sys.executable, "-c", HELD, "submit", job_file]
        env = {**shared.env, "HOLD_AFTER": str(least_bytes), "GATE": str(gate)}
        process = subprocess.Popen(command, env=env, text=True, stdout=-1, stderr=-1)
        until(lambda: received() > least_bytes or process.poll() is not None)
        return process

    def received():
        return max(
            (p.stat().st_size for p in shared.state_dir.glob("environments/*/*.part")), default=0
        )

    # This is over 1% of the archive, so a submit that goes on from there cannot show 0%.
    first = submit_until(8 << 20)
    first.kill()
    first.communicate()
    second = submit_until(received() + (8 << 20))
    shared.kill()
    gate.touch()
    assert received() < size
    shared.start()
    job, said = second.communicate()
    assert second.returncode == 0, said
    assert "Packing" not in said
    assert "(0%)" not in said
    shared.succeeds(job.strip())
    assert not list((shared.home / "environments").rglob("*.tar"))
