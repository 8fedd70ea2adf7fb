"""Who may make each call. A call that is not here is refused to everyone.

In addition, a request that names a job in one of JOB_FIELDS, or a sweep in `sweep_id`, is allowed
only for its owner and for operators. docs/security.md gives the same rules for each command.
"""

import enum
from typing import NamedTuple


class Who(enum.Enum):
    # Anyone who has proved who they are.
    USER = enum.auto()
    OPERATOR = enum.auto()
    # Only a holder of the token of a live allocation, of its workers or of a waiting master.
    MASTER = enum.auto()


class Rule(NamedTuple):
    """How the guard treats one call."""

    who: Who
    # The call changes something, so every use of it goes to the audit log.
    audited: bool = False
    # The call counts towards its user's rate of calls. Masters' calls never do.
    limited: bool = True


JOB_FIELDS = ("job_id", "from_job_id")

_OURS = {
    "SchedulerService/UploadSnapshot": Rule(Who.USER),
    "SchedulerService/SubmitJob": Rule(Who.USER, audited=True),
    "SchedulerService/GetJob": Rule(Who.USER),
    "SchedulerService/ExplainJob": Rule(Who.USER),
    "SchedulerService/ListJobs": Rule(Who.USER),
    "SchedulerService/WatchJob": Rule(Who.USER),
    "SchedulerService/CancelJob": Rule(Who.USER, audited=True),
    "SchedulerService/SuspendJob": Rule(Who.USER, audited=True),
    "SchedulerService/ResumeJob": Rule(Who.USER, audited=True),
    "SchedulerService/UpdateJob": Rule(Who.USER, audited=True),
    "SchedulerService/DeleteJob": Rule(Who.USER, audited=True),
    "SchedulerService/ListCheckpoints": Rule(Who.USER),
    "SchedulerService/SaveCheckpoint": Rule(Who.USER, audited=True),
    "SchedulerService/DownloadCheckpoint": Rule(Who.USER),
    "SchedulerService/StreamLogs": Rule(Who.USER),
    "SchedulerService/ListNodes": Rule(Who.USER),
    "SchedulerService/ListQueues": Rule(Who.USER),
    "SchedulerService/DrainNode": Rule(Who.OPERATOR, audited=True),
    "SchedulerService/UndrainNode": Rule(Who.OPERATOR, audited=True),
    "MetricService/GetMetrics": Rule(Who.USER),
    "MetricService/ExportMetrics": Rule(Who.USER),
    "OutputService/ListOutputs": Rule(Who.USER),
    "OutputService/DownloadOutputs": Rule(Who.USER),
    "SweepService/GetSweep": Rule(Who.USER),
    "SweepService/CancelSweep": Rule(Who.USER, audited=True),
    "DashboardService/CreateLogin": Rule(Who.USER, audited=True),
    "DashboardService/ListHolders": Rule(Who.USER),
    "DashboardService/ListQueue": Rule(Who.USER),
    "DashboardService/FindJobs": Rule(Who.USER),
    "DashboardService/ListFolder": Rule(Who.USER),
    "RuntimeService/GetEnvironment": Rule(Who.USER),
    "RuntimeService/UploadEnvironment": Rule(Who.USER),
    "RuntimeService/CheckRuntime": Rule(Who.USER),
    # The handlers admit only the job's owner, and no operator.
    "DebugService/OpenSession": Rule(Who.USER, audited=True),
    "DebugService/OpenTunnel": Rule(Who.USER, audited=True),
    # It cannot be repeated, and the call that opened its session has been counted.
    "DebugService/AttachSession": Rule(Who.USER, audited=True, limited=False),
    "DebugService/GetStacks": Rule(Who.USER),
    "TokenService/CreateToken": Rule(Who.OPERATOR, audited=True),
    "TokenService/ListTokens": Rule(Who.USER),
    "TokenService/RevokeToken": Rule(Who.USER, audited=True),
    "UsageService/ListUsage": Rule(Who.USER),
    "AllocationService/ClaimAllocation": Rule(Who.MASTER),
    "AllocationService/SyncAllocation": Rule(Who.MASTER),
    "AllocationService/RelaySession": Rule(Who.MASTER),
    "AllocationService/ReturnLease": Rule(Who.MASTER),
    "AllocationService/AwaitAllocation": Rule(Who.MASTER),
}

RULES = {
    **{f"/yarn_gpu.v1.{method}": rule for method, rule in _OURS.items()},
    "/grpc.health.v1.Health/Check": Rule(Who.USER, limited=False),
    "/grpc.health.v1.Health/Watch": Rule(Who.USER),
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo": Rule(Who.USER),
}
