"""`yarn-gpu serve` with its YARN backend, but for skein: a launch is a call to load.cluster.

python -m load.scheduler CONFIG RESOURCE_MANAGER
"""

import dataclasses
import http.client
import json
import sys
from pathlib import Path

from yarn_gpu.hadoop.conf import HadoopConf
from yarn_gpu_scheduler.backends.yarn import backend
from yarn_gpu_scheduler.backends.yarn.cluster import YarnCluster
from yarn_gpu_scheduler.core.model.resources import Resources
from yarn_gpu_scheduler.files.stores import Stores
from yarn_gpu_scheduler.hadoop.replies import GPU
from yarn_gpu_scheduler.hadoop.resource_manager import ResourceManager
from yarn_gpu_scheduler.server import serve


class WithoutSkein(backend.YarnBackend):
    def __init__(self, config, settings, scheduler_id):
        self._config, self._tag, self._address = config, f"scheduler-{scheduler_id}", sys.argv[2]
        site = {"yarn.resourcemanager.webapp.address": self._address, "yarn.resource-types": GPU}
        self._resource_manager = ResourceManager(HadoopConf(Path(config.state_dir), site))
        self._cluster = YarnCluster(config, self._resource_manager)
        self.stores = Stores()
        # It is never started, since no application has a folder on HDFS.
        self._staging = backend.StagingCleaner(self._resource_manager, self._tag, self._staging_of)
        self._labels = backend.Labels(self._staging_of)
        # With no early masters, which are skein's to start.
        self.settings = dataclasses.replace(settings, master=Resources(0, 1, 1024))

    def launch(self, launch):
        tags = f"{self._tag},{backend._ALLOCATION_TAG}{launch.label}"
        endpoint = dataclasses.asdict(launch.credentials.scheduler)
        return self._post("launch", tags=tags, node=launch.gang[0].node, scheduler=endpoint)

    def kill(self, application_id):
        self._post("kill", application_id=application_id)

    def _post(self, path, **fields):
        connection = http.client.HTTPConnection(self._address, timeout=60)
        try:
            connection.request("POST", f"/{path}", json.dumps(fields))
            return json.load(connection.getresponse())
        finally:
            connection.close()

    def close(self):
        self._cluster.close()


if __name__ == "__main__":
    backend.YarnBackend = WithoutSkein
    serve.serve(Path(sys.argv[1]))
