"""What each launcher adds to the variables that every rank gets."""

import json
from collections import defaultdict
from collections.abc import Mapping

from yarn_gpu.protocol.rpc.endpoint import join_address
from yarn_gpu.v1.gang_pb2 import Slot, Task
from yarn_gpu.v1.worker_pb2 import Start


def launcher_env(
    launcher: str, env: Mapping[str, str], task: Task, slot: Slot, start: Start
) -> dict[str, str]:
    """The launcher's variables. They are defaults, which the job's `env` may replace."""
    if launcher == "tensorflow":
        return _tensorflow(env, task, start)
    if slot.helper:
        return {}
    if launcher == "mpi":
        # MPICH's older device would tell its peers the made-up name that mpiexec knows it by.
        return {"MPIR_CVAR_CH3_INTERFACE_HOSTNAME": start.addresses[int(env["NODE_RANK"])]}
    variables = _torch(env, task, slot) if launcher == "torch" else _none(env)
    # Without these Lightning, and on CPUs accelerate, would train a separate copy in each rank.
    variables["PL_TRAINER_NUM_NODES"] = env["NNODES"]
    if env["WORLD_SIZE"] != "1" and all(gpu.simulated for gpu in start.gpus):
        variables["ACCELERATE_USE_CPU"] = "true"
    return variables


def addresses_by_role(task: Task, start: Start) -> dict[str, list[str]]:
    """Returns the HOST:PORT of each rank of each role, if the ranks have ports of their own."""
    found = defaultdict(list)
    for slot, host in zip(task.slots, start.addresses, strict=True):
        for port in start.rank_ports[slot.first_rank : slot.first_rank + slot.ranks]:
            found[slot.role].append(join_address(host, port))
    return found


def _torch(env: Mapping[str, str], task: Task, slot: Slot) -> dict[str, str]:
    """What torchrun sets. Lightning trains separate copies unless it finds these."""
    return {
        "GROUP_RANK": env["NODE_RANK"],
        "GROUP_WORLD_SIZE": env["NNODES"],
        "ROLE_NAME": slot.role or "default",
        "ROLE_RANK": env.get("YARN_GPU_ROLE_INDEX", env["RANK"]),
        "ROLE_WORLD_SIZE": str(sum(each.ranks for each in task.slots if each.role == slot.role)),
        "TORCHELASTIC_RUN_ID": env["YARN_GPU_JOB_ID"],
        "TORCHELASTIC_RESTART_COUNT": str(int(env["YARN_GPU_ATTEMPT"]) - 1),
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
        "PL_TRAINER_DEVICES": env["LOCAL_WORLD_SIZE"],
    }


def _tensorflow(env: Mapping[str, str], task: Task, start: Start) -> dict[str, str]:
    """Each role is a task type. Without roles each rank is a "worker", and the first is chief."""
    # TensorFlow's evaluator only reads checkpoints, and the others must not wait for it.
    cluster = {
        role or "worker": addresses
        for role, addresses in addresses_by_role(task, start).items()
        if role != "evaluator"
    }
    index = int(env.get("YARN_GPU_ROLE_INDEX") or env["RANK"])
    own = {"type": env.get("YARN_GPU_ROLE", "worker"), "index": index}
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": own})}


def _none(env: Mapping[str, str]) -> dict[str, str]:
    """The defaults of torchrun's flags, for a command that calls it."""
    gpus = env["CUDA_VISIBLE_DEVICES"]
    return {
        "PET_NNODES": env["NNODES"],
        "PET_NODE_RANK": env["NODE_RANK"],
        "PET_NPROC_PER_NODE": str(gpus.count(",") + 1),
        "PET_MASTER_ADDR": env["MASTER_ADDR"],
        "PET_MASTER_PORT": env["MASTER_PORT"],
        "PET_RDZV_ID": env["YARN_GPU_JOB_ID"],
    }
