"""Fetches the variables of a container that skein requested before our master was up.

The master leaves them in skein's key-value store, under the container's id.
"""

import asyncio
import json
import os
import sys
from pathlib import Path

import grpc

from yarn_gpu.containers.skein_library import SERVER_NAME, skein
from yarn_gpu.protocol import leases

_AGAIN_S = 0.1
_CALL_S = leases.DEFAULT_SILENCE_S


async def late_env() -> dict[str, str]:
    address, key = os.environ["SKEIN_APPMASTER_ADDRESS"], os.environ["SKEIN_CONTAINER_ID"]
    certificate, secret = Path(".skein.crt").read_bytes(), Path(".skein.pem").read_bytes()
    credentials = grpc.ssl_channel_credentials(certificate, secret, certificate)
    # skein's own client has no deadlines, and would obey a proxy that a Docker image sets.
    options = [("grpc.ssl_target_name_override", SERVER_NAME), ("grpc.enable_http_proxy", 0)]
    request = skein.proto.GetRangeRequest(start=key, end=f"{key}\0")
    try:
        async with grpc.aio.secure_channel(address, credentials, options) as channel:
            get = skein.proto.AppMasterStub(channel).GetRange
            async with asyncio.timeout(leases.CLAIM_S):
                while True:
                    reply = await get(request, wait_for_ready=True, timeout=_CALL_S)
                    if reply.result:
                        return dict(json.loads(reply.result[0].value))
                    await asyncio.sleep(_AGAIN_S)
    except (TimeoutError, grpc.aio.AioRpcError):
        sys.exit(f"The master at {address} is silent. Check that this node can reach that one.")
