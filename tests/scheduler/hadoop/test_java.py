"""The options of the JVM in which skein's master runs."""

import re
import shutil
import subprocess

from harness import need

from yarn_gpu_scheduler.hadoop.java import MASTER_JVM

SHOW_FLAGS = ("-XX:+UnlockDiagnosticVMOptions", "-XX:+PrintFlagsFinal", "-version")


def test_skeins_master_verifies_bytecode():
    need(shutil.which("java"), "Java")
    flags = subprocess.check_output(["java", *MASTER_JVM, *SHOW_FLAGS], text=True)
    assert re.findall(r"BytecodeVerificationRemote +:?= (\w+)", flags) == ["true"]
