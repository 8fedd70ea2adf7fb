"""Which GPUs each node has, as YARN's GPU plugin tells on the NodeManager's own web port."""

import logging
import queue
import threading
import time
from typing import NamedTuple

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.gpu.memory_sizes import nominal_mib
from yarn_gpu_scheduler.hadoop.replies import SHAPE_ERRORS, Json, listed
from yarn_gpu_scheduler.hadoop.resource_manager import YarnNode
from yarn_gpu_scheduler.hadoop.web import Web, WebError

_log = logging.getLogger(__name__)
_PATH = "/ws/v1/node/resources/yarn.io%2Fgpu"
# Each question runs nvidia-smi on the node, and ten failures in a row end its discovery for good.
_ASK_AGAIN_S = 6 * 3600
_THREADS = 4


class Model(NamedTuple):
    """A node's kind of GPU. An empty field is unknown."""

    name: str = ""
    memory_mib: int = 0
    has_plugin: bool = False


class GpuModels:
    """Asks nodes for their GPU model in the background, and caches the answers.

    A node without the plugin answers with an empty record.
    """

    def __init__(self, web: Web) -> None:
        self._web = web
        self._known: dict[str, Model] = {}
        # By node: when it was asked, and how many GPUs it had then.
        self._asked: dict[str, tuple[float, int]] = {}
        self._waiting: queue.SimpleQueue[YarnNode | None] = queue.SimpleQueue()
        for _ in range(_THREADS):
            threading.Thread(target=self._keep_asking, name="gpu-models", daemon=True).start()

    def of(self, node: YarnNode, *, alive: bool) -> Model:
        if not alive:
            # It may come back with other GPUs.
            self._asked.pop(node.name, None)
        elif node.total.gpus and node.web_address:
            asked_s, gpus = self._asked.get(node.name, (0, 0))
            if gpus != node.total.gpus or time.monotonic() - asked_s > _ASK_AGAIN_S:
                self._asked[node.name] = (time.monotonic(), node.total.gpus)
                self._waiting.put(node)
        return self._known.get(node.name, Model())

    def close(self) -> None:
        for _ in range(_THREADS):
            self._waiting.put(None)

    def _keep_asking(self) -> None:
        while node := self._waiting.get():
            try:
                reply = self._web.get(f"{self._web.scheme}://{node.web_address}{_PATH}")
                self._known[node.name] = model_in(reply)
            except (WebError, YarnGpuError, *SHAPE_ERRORS) as error:
                _log.debug("%s did not say which GPUs it has: %r", node.name, error)


def model_in(reply: Json) -> Model:
    """Return what all of a node's GPUs have in common.

    The plugin describes the GPUs only if it may grant all of them.
    """
    # Hadoop 3.5 keeps nvidia-smi's own names and units.
    gpus = [gpu for key in ("gpus", "gpu") for gpu in listed(reply, "gpuDeviceInformation", key)]
    names = {str(gpu.get("productName") or gpu.get("product_name", "N/A")) for gpu in gpus}
    sizes = list(map(_memory_mib, gpus))
    alike = len(names) == 1 and "N/A" not in names
    has_plugin = bool(gpus or reply.get("totalGpuDevices"))
    memory_mib = nominal_mib(max(0, min(sizes, default=0)))
    return Model(names.pop() if alike else "", memory_mib, has_plugin)


def _memory_mib(gpu: Json) -> int:
    if usage := gpu.get("fb_memory_usage"):
        return sum(int(str(usage.get(part) or 0).split()[0]) for part in ("used", "free"))
    return int((gpu.get("gpuMemoryUsage") or {}).get("totalMemoryMiB") or 0)
