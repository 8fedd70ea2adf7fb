"""What a master or a worker takes from the machine that it runs on."""

import grpc

from yarn_gpu.base.system import System
from yarn_gpu.protocol.node_names import this_node
from yarn_gpu.protocol.rpc.endpoint import Endpoint, open_async_channel
from yarn_gpu.protocol.rpc.server import KeyPair, TokenCheck, TokenGuard, guarded_server, listen
from yarn_gpu.storage.store import Store, open_store


class Host(System):
    """Adds the node's name, the network and the store. A simulation passes its own."""

    def node(self) -> str:
        """The node's name in YARN, or "" with the local backend."""
        return this_node()

    def open_channel(self, endpoint: Endpoint) -> grpc.aio.Channel:
        return open_async_channel(endpoint)

    def bind(
        self, allows: TokenCheck, address: str, keys: KeyPair | None
    ) -> tuple[grpc.aio.Server, str]:
        """A server that has yet to be started, and the address with the port that it took."""
        server = guarded_server(TokenGuard(allows))
        return server, listen(server, address, keys)

    def open_store(self, url: str) -> Store:
        return open_store(url)
