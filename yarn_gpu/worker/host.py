"""What a worker takes from the node that it runs on."""

from yarn_gpu.containers.host import Host
from yarn_gpu.gpu import discovery
from yarn_gpu.worker.checkpoints.training_server import TrainingServer
from yarn_gpu.worker.files.checkpoint_dir import CheckpointDir
from yarn_gpu.worker.processes.shims import Shims
from yarn_gpu.worker.ranks.monitor import Monitor
from yarn_gpu.worker.setup import network, node_caches, restoring


class WorkerHost(Host):
    """The parts that use real processes, GPUs, ports and disks. A simulation passes its own."""

    visible_gpus = staticmethod(discovery.visible_gpus)
    reserve_port = staticmethod(network.reserve_port)
    network_env = staticmethod(network.network_env)
    restore = staticmethod(restoring.restore)
    checkpoint_caches = staticmethod(node_caches.checkpoint_caches)
    remove_other_owners_copies = staticmethod(node_caches.remove_other_owners_copies)
    new_checkpoint_dir = CheckpointDir
    new_shims = Shims
    new_training_server = TrainingServer
    new_monitor = Monitor
