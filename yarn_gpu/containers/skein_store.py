"""Reads the message that a master has left for this container in skein's key-value store."""

import os
from pathlib import Path

import grpc

from yarn_gpu.containers.skein_library import SERVER_NAME, skein
from yarn_gpu.protocol import leases

_CALL_S = leases.DEFAULT_SILENCE_S


class SkeinStore:
    """A container's connection to the store, in which its id is its key."""

    def __init__(self) -> None:
        self._address, key = os.environ["SKEIN_APPMASTER_ADDRESS"], os.environ["SKEIN_CONTAINER_ID"]
        certificate, secret = Path(".skein.crt").read_bytes(), Path(".skein.pem").read_bytes()
        credentials = grpc.ssl_channel_credentials(certificate, secret, certificate)
        # skein's own client has no deadlines, and would obey a proxy that a Docker image sets.
        options = [("grpc.ssl_target_name_override", SERVER_NAME), ("grpc.enable_http_proxy", 0)]
        self._channel = grpc.aio.secure_channel(self._address, credentials, options)
        self._get = skein.proto.AppMasterStub(self._channel).GetRange
        self._request = skein.proto.GetRangeRequest(start=key, end=f"{key}\0")

    async def read(self) -> bytes:
        """Return the message, or nothing if there is none. Raises TimeoutError."""
        try:
            reply = await self._get(self._request, wait_for_ready=True, timeout=_CALL_S)
        except grpc.aio.AioRpcError as error:
            raise TimeoutError(error.details()) from error
        return bytes(reply.result[0].value) if reply.result else b""

    async def aclose(self) -> None:
        await self._channel.close()
