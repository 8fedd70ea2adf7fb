"""A stand-in for the web pages of Hadoop's daemons, in the shapes that 3.4.1 gives them."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from web_servers import vector

from yarn_gpu_scheduler.backends.yarn.driver import site_xml

GPU = "yarn.io/gpu"
ROOT_FOLDER = {"type": "DIRECTORY", "owner": "hdfs", "permission": "755", "length": 0, "fileId": 1}
NODE = (8, 64, 512 * 1024)
WHOLE = tuple(2 * part for part in NODE)


def capacity(**changes):
    queue = {
        "queueName": "default",
        "state": "RUNNING",
        "nodeLabels": ["*"],
        "absoluteCapacity": 50.0,
        "absoluteMaxCapacity": 100.0,
        "userLimitFactor": 100.0,
        "minEffectiveCapacity": vector(*NODE),
        "maximumAllocation": vector(2**63 - 1, *NODE[1:]),
        "AMResourceLimit": vector(*NODE),
        "preemptionDisabled": True,
        "maxApplicationLifetime": -1,
        "defaultApplicationLifetime": -1,
    }
    return {"type": "capacityScheduler", "queues": {"queue": [queue | changes]}}


def fair(**changes):
    queue = {
        "queueName": "root.default",
        "maxApps": 2**31 - 1,
        "schedulingPolicy": "DRF",
        "preemptable": True,
        **{f"{key}Resources": vector(*WHOLE) for key in ("max", "cluster", "steadyFair")},
    }
    root = {"queueName": "root", "childQueues": {"queue": [queue | changes]}}
    return {"type": "fairScheduler", "rootQueue": root}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        page = self.server.pages.get(path)
        self.send_response(200 if page is not None else 404 if "webhdfs" in path else 403)
        self.end_headers()
        self.wfile.write(json.dumps(page).encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def cluster(
    folder,
    settings,
    *,
    queues=None,
    on=None,
    nodes=None,
    files=None,
    answers=True,
    webhdfs=True,
    version="3.4.1",
    java=None,
):
    """Two GPU nodes, a ResourceManager and a NameNode, all with `settings`; and a client's files.

    `on` changes them for "rm", "nn", "gpu-1", "gpu-2" or "client". None there hides the page.
    `java` changes the system properties of the nodes' JVMs.
    """
    on = on or {}
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    address = f"127.0.0.1:{server.server_port}"

    def conf(name):
        if on.get(name, {}) is None:
            return None
        values = settings | on.get(name, {})
        return {"properties": [{"key": key, "value": value} for key, value in values.items()]}

    gpus = NODE[0] if GPU in (settings | (on.get("rm") or {})).get("yarn.resource-types", "") else 0
    listed = [
        {
            "id": f"127.0.0.{number}:45454",
            "nodeHostName": f"gpu-{number}",
            "nodeHTTPAddress": f"{address}/gpu-{number}",
            "state": "RUNNING",
            "totalResource": vector(gpus, *NODE[1:]),
            "availableResource": vector(gpus, *NODE[1:]),
            **(nodes or {}),
        }
        for number in (1, 2)
    ]
    usual = {"java.specification.version": "17", "os.arch": "amd64", "user.name": "root"}
    properties = [{"key": key, "value": value} for key, value in (usual | (java or {})).items()]
    server.pages = {
        **{f"/gpu-{number}/jmx": {"beans": [{"SystemProperties": properties}]} for number in "12"},
        "/ws/v1/cluster/info": {"clusterInfo": {"hadoopVersion": version}},
        "/ws/v1/cluster/scheduler": {"scheduler": {"schedulerInfo": queues or capacity()}},
        "/ws/v1/cluster/nodes": {"nodes": {"node": listed}},
        "/conf": conf("rm"),
        "/webhdfs/v1/": {"FileStatus": ROOT_FOLDER} if webhdfs else None,
        **{f"/{name}/conf": conf(name) for name in ("nn", "gpu-1", "gpu-2")},
    }
    if not answers:
        server.pages.clear()
    addresses = {
        "fs.defaultFS": f"hdfs://{address}",
        "yarn.resourcemanager.webapp.address": address,
        "dfs.namenode.http-address": f"{address}/nn",
    }
    folder.mkdir()
    (folder / "yarn-site.xml").write_text(site_xml(addresses | settings | on.get("client", {})))
    for name, text in (files or {}).items():
        (folder / name).write_text(text)
    thread = threading.Thread(target=server.serve_forever, args=(0.005,))
    thread.start()
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
