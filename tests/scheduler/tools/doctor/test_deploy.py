import re
import shutil
import subprocess

import msgspec
import msgspec.inspect
import pytest
import yaml
from harness import BIN, ROOT, need

from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.config.loading import load_config

CONFIG = (ROOT / "deploy/scheduler.yaml").read_text()
ALL_ON = re.sub(r"(?m)^( *)#(?=\S)", r"\1", CONFIG)
LOCAL_BACKEND = ("local.", "nodes.*.rack", "nodes.*.label")


def keys_of(kind, prefix=""):
    """As a file spells them, which is without their units."""
    for part in getattr(kind, "types", [kind]):
        if isinstance(part, msgspec.inspect.DictType):
            yield from keys_of(part.value_type, f"{prefix}*.")
        for field in getattr(part, "fields", ()):
            name = prefix + re.sub("_(s|mib)$", "", field.name)
            inner = list(keys_of(field.type, f"{name}."))
            yield from inner or [name] * (not hasattr(field.type, "fields"))


def has(document, key):
    first, _, rest = key.partition(".")
    found = [value for name, value in (document or {}).items() if first in (name, "*")]
    return any(not rest or has(value, rest) for value in found)


@pytest.mark.parametrize("text", [CONFIG, ALL_ON], ids=["as shipped", "with every key on"])
def test_the_commented_configuration_loads(tmp_path, text):
    (path := tmp_path / "scheduler.yaml").write_text(text)
    config = load_config(path)
    assert config.state_dir == "/var/lib/yarn-gpu"
    assert (config.yarn.principal is not None) == (text == ALL_ON)


def test_deploy_scheduler_yaml_names_every_key():
    keys = [
        k for k in keys_of(msgspec.inspect.type_info(Config)) if not k.startswith(LOCAL_BACKEND)
    ]
    document = yaml.safe_load(ALL_ON)
    assert "queues.*.time_slice" in keys
    assert [key for key in keys if not has(document, key)] == []


def test_systemd_accepts_the_unit_and_finds_it_hardened(tmp_path):
    need(shutil.which("systemd-analyze"), "systemd")
    text = (ROOT / "deploy/yarn-gpu.service").read_text()
    (unit := tmp_path / "yarn-gpu.service").write_text(
        text.replace("/opt/yarn-gpu/current/bin", str(BIN))
    )
    verified = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    # A key that it does not know is only a warning.
    assert verified.returncode == 0, verified.stderr
    assert unit.name not in verified.stderr
    # In tenths, of an exposure that goes up to 10.
    subprocess.run(
        ["systemd-analyze", "security", "--offline=true", "--threshold=20", unit], check=True
    )
