"""The options of the JVM in which skein's master runs."""

import re
import shutil
import subprocess

import conda_forge
import pytest
from harness import need

from yarn_gpu_scheduler.hadoop.java import MASTER_VARIABLES

SHOW_FLAGS = ("-XX:+UnlockDiagnosticVMOptions", "-XX:+PrintFlagsFinal", "-version")


@pytest.mark.parametrize("version", [None, pytest.param(8, marks=pytest.mark.slow)])
def test_skeins_master_starts_and_verifies_bytecode(version):
    java = conda_forge.java(version) / "bin/java" if version else shutil.which("java")
    need(java, "Java")
    flags = subprocess.check_output([java, *SHOW_FLAGS], env=MASTER_VARIABLES, text=True)
    assert re.findall(r"BytecodeVerificationRemote +:?= (\w+)", flags) == ["true"]
