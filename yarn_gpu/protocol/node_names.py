"""How a container learns which node it is on."""

import os

# The scheduler sets this variable, because it knows yarn.http.policy.
WEB_SCHEME_VARIABLE = "YARN_GPU_WEB_SCHEME"


def this_node() -> str:
    """Return this container's node as HOST:PORT, or "" outside YARN."""
    host = os.environ.get("NM_HOST")
    return f"{host}:{os.environ.get('NM_PORT')}" if host else ""


def is_node(node: str, name: str) -> bool:
    """Return whether HOST:PORT is the node that YARN calls `name`, which may lack the port."""
    return name in (node, node.rpartition(":")[0])


def container_log_url(web_address: str, container_id: str) -> str:
    scheme, user = os.environ.get(WEB_SCHEME_VARIABLE, "http"), os.environ.get("USER", "")
    return f"{scheme}://{web_address}/node/containerlogs/{container_id}/{user}"
