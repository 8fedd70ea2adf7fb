"""What differs between versions of Java: the options of skein's master, and the trust store."""

import re
import shutil
import subprocess

import conda_forge
import pytest
from harness import need

from yarn_gpu.hadoop.conf import HadoopConf
from yarn_gpu.hadoop.trust import certificates
from yarn_gpu_scheduler.hadoop.java import MASTER_VARIABLES

SHOW_FLAGS = ("-XX:+UnlockDiagnosticVMOptions", "-XX:+PrintFlagsFinal", "-version")


@pytest.mark.parametrize("version", [None, pytest.param(8, marks=pytest.mark.slow)])
def test_skeins_master_starts_and_verifies_bytecode(version):
    java = conda_forge.java(version) / "bin/java" if version else shutil.which("java")
    need(java, "Java")
    flags = subprocess.check_output([java, *SHOW_FLAGS], env=MASTER_VARIABLES, text=True)
    assert re.findall(r"BytecodeVerificationRemote +:?= (\w+)", flags) == ["true"]


@pytest.mark.slow
@pytest.mark.parametrize("version", [None, 8])
def test_javas_own_certificates_are_trusted(version, tmp_path, monkeypatch):
    need(shutil.which("keytool"), "Java's keytool")
    if version:
        monkeypatch.setenv("JAVA_HOME", str(conda_forge.java(version)))
    assert certificates(HadoopConf(tmp_path, {})).count("BEGIN CERTIFICATE") > 20
