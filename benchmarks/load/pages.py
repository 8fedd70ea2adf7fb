"""A ResourceManager's JSON, with the fields of Hadoop 3.4's own classes, since size is cost.

Each is a template for `%`, so that the simulated cluster leaves the CPU to the scheduler.
"""

import json
import re

from yarn_gpu_scheduler.hadoop.replies import GPU, UNLIMITED


def _template(document):
    """The string "<name>" becomes a number that is filled in later."""
    text = json.dumps(document, separators=(",", ":")).replace("%", "%%")
    return re.sub(r'"<(\w+)>"', r"%(\1)d", text)


def _vector(gpus, cpus, memory_mib):
    kinds = (("memory-mb", "Mi", memory_mib), ("vcores", "", cpus), (GPU, "", gpus))
    each = {"attributes": {}, "maximumAllocation": UNLIMITED, "minimumAllocation": 0}
    listed = [
        {**each, "name": name, "resourceType": "COUNTABLE", "units": units, "value": value}
        for name, units, value in kinds
    ]
    informations = {"resourceInformation": listed}
    return {"memory": memory_mib, "vCores": cpus, "resourceInformations": informations}


def node(name, address, rack, total, used):
    """It lacks `pulse`."""
    free = total.minus(used)
    return _template(
        {
            "rack": rack,
            "state": "RUNNING",
            "id": address,
            "nodeHostName": name,
            "nodeHTTPAddress": address,
            "lastHealthUpdate": 1_700_000_000_000,
            "version": "3.4.1",
            "healthReport": "",
            "numContainers": 4,
            "usedMemoryMB": used.memory_mib,
            "availMemoryMB": free.memory_mib,
            "usedVirtualCores": used.cpus,
            "availableVirtualCores": free.cpus,
            "memUtilization": 61.25,
            "cpuUtilization": 48.5,
            "numRunningOpportContainers": 0,
            "usedMemoryOpportGB": 0,
            "usedVirtualCoresOpport": 0,
            "numQueuedContainers": 0,
            "allocationTags": {},
            "resourceUtilization": {
                "nodePhysicalMemoryMB": "<pulse>",
                "nodeVirtualMemoryMB": 480_000,
                "nodeCPUUsage": 46.56780242919922,
                "aggregatedContainersPhysicalMemoryMB": 470_000,
                "aggregatedContainersVirtualMemoryMB": 950_000,
                "containersCPUUsage": 44.12300109863281,
            },
            "usedResource": _vector(*used),
            "availableResource": _vector(*free),
            "nodeAttributesInfo": {},
            "totalResource": _vector(*total),
        }
    )


def application(application_id, tags, host, left_out):
    """It lacks `elapsed`. `left_out` are the query's deSelects."""
    seconds = {"entry": [{"key": key, "value": "86400"} for key in ("memory-mb", "vcores", GPU)]}
    usage = dict.fromkeys(("used", "reserved", "pending", "amUsed"), _vector(4, 45, 390_000))
    never = {"type": "LIFETIME", "expiryTime": "UNLIMITED", "remainingTimeInSeconds": -1}
    counts = (
        "priority finishedTime reservedMB reservedVCores preemptedResourceMB "
        "preemptedResourceVCores numNonAMContainerPreempted numAMContainerPreempted "
        "preemptedMemorySeconds preemptedVcoreSeconds"
    )
    fields = {
        "id": application_id,
        "user": "user-0",
        "name": "yarn-gpu 1234-bcdfg resnet",
        "queue": "root.default",
        "state": "RUNNING",
        "finalStatus": "UNDEFINED",
        "progress": 0.0,
        "trackingUI": "ApplicationMaster",
        "trackingUrl": f"http://manager.invalid:8088/proxy/{application_id}/",
        "diagnostics": "",
        "clusterId": 1_700_000_000_000,
        "applicationType": "skein",
        "applicationTags": tags,
        "startedTime": 1_700_000_000_000,
        "launchTime": 1_700_000_000_000,
        "elapsedTime": "<elapsed>",
        "amContainerLogs": f"http://{host}:8042/node/containerlogs/{application_id}_01_000001/user",
        "amHostHttpAddress": f"{host}:8042",
        "amRPCAddress": f"{host}:40000",
        "masterNodeId": f"{host}:45454",
        "allocatedMB": 390_000,
        "allocatedVCores": 45,
        "runningContainers": 2,
        "memorySeconds": 33_696_000_000,
        "vcoreSeconds": 3_888_000,
        "queueUsagePercentage": 0.05,
        "clusterUsagePercentage": 0.05,
        "resourceSecondsMap": seconds,
        **dict.fromkeys(counts.split(), 0),
        "preemptedResourceSecondsMap": {},
        "logAggregationStatus": "NOT_START",
        "unmanagedApplication": False,
        "amNodeLabelExpression": "",
        "resourceInfo": {"resourceUsagesByPartition": [{"partitionName": "", **usage}]},
        "timeouts": {"timeout": [never]},
    }
    return _template({key: value for key, value in fields.items() if key not in left_out})


def queues():
    queue = {"queueName": "default", "state": "RUNNING", "nodeLabels": ["*"], "maxCapacity": 100}
    info = {"type": "capacityScheduler", "queues": {"queue": [queue]}}
    return {"scheduler": {"schedulerInfo": info}}
