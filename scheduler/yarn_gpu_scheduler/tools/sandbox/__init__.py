"""A small cluster with simulated GPUs, and its scheduler, on this machine."""

from yarn_gpu_scheduler.tools.sandbox.lifecycle import down, environment, up
from yarn_gpu_scheduler.tools.sandbox.plan import DEFAULT_HADOOP
from yarn_gpu_scheduler.tools.sandbox.secure import Kerberos, kinit_commands

__all__ = ["DEFAULT_HADOOP", "Kerberos", "down", "environment", "kinit_commands", "up"]
