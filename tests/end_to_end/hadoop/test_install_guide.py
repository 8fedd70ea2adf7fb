"""docs/install.md without Kerberos, as it is written, on a fresh sandbox.

It runs in a mount namespace whose system folders are overlays, so that this machine is not changed.
"""

import os
import re
import shlex
import shutil
import subprocess

import pytest
from harness import ROOT, need
from sandbox_harness import Sandbox

from yarn_gpu_scheduler.tools.sandbox.postgres import program

pytestmark = [pytest.mark.hadoop, pytest.mark.extended, pytest.mark.timeout(900)]

# What the guide takes for given: Hadoop's commands, micromamba, systemd and a user.
_HOST = """
set -ex
for folder in etc opt usr/local var/lib var/log home; do
  upper=$LAYERS/$folder/upper work=$LAYERS/$folder/work
  mkdir -p "$upper" "$work"
  mount -t overlay none -o "lowerdir=/$folder,upperdir=$upper,workdir=$work" "/$folder"
done
mkdir -p /etc/hadoop
ln -s "$SANDBOX_HADOOP" /opt/hadoop
ln -s "$SANDBOX_CONF" /etc/hadoop/conf
{ echo '#!/usr/bin/python3'; cat tests/support/systemctl.py; } > /usr/local/bin/systemctl
chmod 755 /usr/local/bin/systemctl
useradd --create-home user1
[ -e /usr/local/bin/micromamba ] || ln -s "$(command -v micromamba)" /usr/local/bin
export PATH=/usr/local/bin:/opt/hadoop/bin:/usr/sbin:/usr/bin:/bin
"""
_STOP = "systemctl stop yarn-gpu; cat /var/lib/yarn-gpu.log"
# Step 3, which is in prose.
_CONFIGURE = """
sed -i "s|^JAVA_HOME=.*|JAVA_HOME=$SANDBOX_JAVA|" /etc/yarn-gpu/environment
# The sandbox's NodeManagers run containers as root on this host.
sed -i "s|#trust_all_users: false|trust_all_users: true|" /etc/yarn-gpu/scheduler.yaml
printf 'advertise: localhost\\nsimulated_gpus: true\\n' >> /etc/yarn-gpu/scheduler.yaml
"""
# The second host has its own state and configuration, and other ports. It shares the installation.
_SECOND_HOST = """
mount --bind "$LAYERS/second/lib" /var/lib
mount --bind "$LAYERS/second/etc" /etc/yarn-gpu
"""
_COPY_TO_SECOND_HOST = """
install -d -m 755 "$LAYERS/second/lib"
install -d -o yarn-gpu -g yarn-gpu -m 700 "$LAYERS/second/lib/yarn-gpu"
cp -a /etc/yarn-gpu "$LAYERS/second/etc"
sed -i s/:739/:749/ "$LAYERS/second/etc/scheduler.yaml"
export -f as_scheduler
"""


def plain_blocks():
    guide = (ROOT / "docs" / "install.md").read_text()
    found = re.findall(r"((?:.+\n)+)\n```sh\n((?s:.*?))```", guide)
    return [block for before, block in found if not before.startswith("**With Kerberos")]


def as_user(script):
    token = 'YARN_GPU_TOKEN="$token" PATH=/usr/local/bin:/usr/bin:/bin HOME=/home/user1'
    return f"runuser -u user1 -- env -i {token} bash -exc {shlex.quote(f'cd; {script}')}"


def on_second_host(script):
    return f"unshare --mount bash -exc {shlex.quote(_SECOND_HOST + script)}"


def test_the_guide_leads_to_a_first_job_through_an_upgrade_and_to_a_standby(tmp_path, postgres):
    need(os.geteuid() == 0 and shutil.which("unshare"), "root, unshare")
    need(shutil.which("micromamba"), "micromamba")
    folders, install, check, start, token, first_job, upgrade, *standby = plain_blocks()
    database, key, move, second_start, hand_over = standby
    superuser = f"psql() {{ {program('psql')} -v ON_ERROR_STOP=1 {postgres.new_database()}; }}"
    stop_second = on_second_host(_STOP)
    long_job = f"--set 'command=until [ -e {tmp_path}/gate ]; do sleep 0.2; done; echo upgraded'"
    script = [
        *(_HOST, f"trap '{_STOP}' EXIT"),
        *(folders, install, _CONFIGURE, check, start, f"token=$({token})"),
        as_user(first_job),
        as_user(f"yarn-gpu submit hello/job.yaml {long_job} > job"),
        as_user("until yarn-gpu status $(cat job) | grep -q RUNNING; do sleep 1; done"),
        *(upgrade, superuser, database, key),
        move.replace("db.example.com:5432", f"127.0.0.1:{postgres.port}"),
        _COPY_TO_SECOND_HOST,
        f"trap {shlex.quote(f'set +e; {_STOP}; {stop_second}')} EXIT",
        on_second_host(second_start),
        'cp "$LAYERS/second/etc/client.yaml" /etc/yarn-gpu',
        *(hand_over, "as_scheduler yarn-gpu doctor --config /etc/yarn-gpu/scheduler.yaml"),
        f"touch {tmp_path}/gate",
        as_user("yarn-gpu logs --follow $(cat job); yarn-gpu status $(cat job) --json"),
    ]
    with Sandbox.started() as yarn:
        yarn.kill("scheduler")
        yarn.hdfs("-rm", "-r", "-f", "-skipTrash", "/yarn-gpu")
        layout = yarn.layout
        subprocess.check_call(["chmod", "-R", "a+rX", layout.hadoop])
        for path in (*(layout.hadoop / "bin").iterdir(), *layout.hadoop.parents[:3]):
            path.chmod(0o755)
        env = {
            **{name: value for name, value in yarn.env.items() if not name.startswith("YARN_")},
            "LAYERS": str(tmp_path),
            "SANDBOX_HADOOP": str(layout.hadoop),
            "SANDBOX_CONF": str(layout.conf),
            "SANDBOX_JAVA": yarn.hadoop_env["JAVA_HOME"],
        }
        done = subprocess.run(
            ["unshare", "--mount", "bash", "-c", "\n".join(script)],
            env=env,
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
    print(done.stdout)
    assert done.returncode == 0
    assert len(re.findall(r"rank [01] of 2 has GPU-", done.stdout)) == 2
    assert done.stdout.count("] upgraded\n") == 2
    assert re.findall(r"(\d+) \S+ of version \S+ is active", " ".join(done.stdout.split())) == [
        "7390",
        "7490",
    ]
    assert '"number": 2' not in done.stdout
