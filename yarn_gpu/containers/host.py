"""What a master or a worker takes from the machine that it runs on."""

import grpc

from yarn_gpu.base.system import System
from yarn_gpu.protocol.node_names import this_node
from yarn_gpu.protocol.rpc.endpoint import Endpoint, open_async_channel
from yarn_gpu.protocol.rpc.server import Gate, KeyPair, listen, new_server
from yarn_gpu.storage.store import Store, open_store


class Host(System):
    """Adds the node's name, the network and the store. A simulation passes its own."""

    def node(self) -> str:
        """The node's name in YARN, or "" with the local backend."""
        return this_node()

    def open_channel(self, endpoint: Endpoint) -> grpc.aio.Channel:
        return open_async_channel(endpoint)

    def bind(self, gate: Gate, address: str, keys: KeyPair | None) -> tuple[grpc.aio.Server, str]:
        """A server that has yet to be started, and the address with the port that it took."""
        server = new_server(gate)
        return server, listen(server, address, keys)

    def open_store(self, url: str) -> Store:
        return open_store(url)
