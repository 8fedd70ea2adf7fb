"""What each launcher adds to the variables that every rank gets."""

import json
from collections.abc import Mapping

from yarn_gpu.protocol.rpc.endpoint import join_address
from yarn_gpu.v1.worker_pb2 import Start


def launcher_env(launcher: str, env: Mapping[str, str], start: Start) -> dict[str, str]:
    """The launcher's variables. They are defaults, which the job's `env` may replace."""
    if launcher == "tensorflow":
        return _tensorflow(env, start)
    if launcher == "mpi":
        # MPICH's older device would tell its peers the made-up name that mpiexec knows it by.
        return {"MPIR_CVAR_CH3_INTERFACE_HOSTNAME": start.addresses[int(env["NODE_RANK"])]}
    variables = _torch(env) if launcher == "torch" else _none(env)
    # Without these Lightning, and on CPUs accelerate, would train a separate copy in each rank.
    variables["PL_TRAINER_NUM_NODES"] = env["NNODES"]
    if env["WORLD_SIZE"] != "1" and all(gpu.simulated for gpu in start.gpus):
        variables["ACCELERATE_USE_CPU"] = "true"
    return variables


def _torch(env: Mapping[str, str]) -> dict[str, str]:
    """What torchrun sets. Lightning trains separate copies unless it finds these."""
    return {
        "GROUP_RANK": env["NODE_RANK"],
        "GROUP_WORLD_SIZE": env["NNODES"],
        "ROLE_NAME": "default",
        "ROLE_RANK": env["RANK"],
        "ROLE_WORLD_SIZE": env["WORLD_SIZE"],
        "TORCHELASTIC_RUN_ID": env["YARN_GPU_JOB_ID"],
        "TORCHELASTIC_RESTART_COUNT": str(int(env["YARN_GPU_ATTEMPT"]) - 1),
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
        "PL_TRAINER_DEVICES": env["LOCAL_WORLD_SIZE"],
    }


def _tensorflow(env: Mapping[str, str], start: Start) -> dict[str, str]:
    """Each rank is a task of the type "worker", and the first acts as chief."""
    per_worker = int(env["LOCAL_WORLD_SIZE"])
    tasks = [
        join_address(start.addresses[rank // per_worker], port)
        for rank, port in enumerate(start.rank_ports)
    ]
    config = {"cluster": {"worker": tasks}, "task": {"type": "worker", "index": int(env["RANK"])}}
    return {"TF_CONFIG": json.dumps(config)}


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
