"""Starting the sandbox's scheduler."""

import json
import os
import sys
from collections.abc import Mapping

from yarn_gpu.base.files import write_private
from yarn_gpu_scheduler.tools.sandbox import secure
from yarn_gpu_scheduler.tools.sandbox.daemons import Daemons
from yarn_gpu_scheduler.tools.sandbox.folders import Layout
from yarn_gpu_scheduler.tools.sandbox.hadoop import Hadoop
from yarn_gpu_scheduler.tools.sandbox.plan import Plan
from yarn_gpu_scheduler.tools.sandbox.ports import LOOPBACK
from yarn_gpu_scheduler.tools.sandbox.settings import NODE_CPUS, NODE_MEMORY_MIB


def start_scheduler(
    layout: Layout,
    hadoop: Hadoop | None,
    plan: Plan | None,
    *,
    nodes: int,
    gpus: int,
    trust_all_users: bool,
    env: Mapping[str, str],
) -> None:
    """Start it, on `hadoop` or else on simulated nodes, and wait until it serves."""
    config: dict[str, object] = {
        "state_dir": str(layout.scheduler_state),
        "listen": f"{LOOPBACK}:0",
        "simulated_gpus": True,
    }
    if trust_all_users:
        config["access"] = {"trust_all_users": True}
    if hadoop:
        config |= {"backend": "yarn", "job_root": f"{hadoop.hdfs_url}/yarn-gpu"}
        config |= secure.scheduler_settings(layout)
        env = {**env, **hadoop.variables(layout, env.get("PATH", os.defpath))}
    else:
        node = {"gpus": gpus, "cpus": NODE_CPUS, "memory": f"{NODE_MEMORY_MIB // 1024}GiB"}
        config |= {"backend": "local", "local": {"nodes": nodes, **node}}
    path = layout.root / "scheduler.yaml"
    command = [sys.executable, "-m", "yarn_gpu_scheduler", str(path)]
    if plan:
        config |= plan.scheduler_config
        command = [*plan.scheduler_wrapper, *command]
    # YAML does not join the surrogate pairs into which JSON would escape some characters.
    write_private(path, json.dumps(config, indent=2, ensure_ascii=False).encode() + b"\n")
    daemons = Daemons(layout)
    daemons.start("scheduler", command, env)
    daemons.wait_until(layout.client_config.exists, "its scheduler", "scheduler")
