"""Which NameNodes serve an hdfs:// or viewfs:// URL, and where their web servers listen."""

import contextlib
import socket
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import urlsplit

from yarn_gpu.hadoop.conf import HadoopConf
from yarn_gpu.hadoop.mounts import mounted

SCHEMES = ("hdfs", "viewfs")
_DEFAULT_RPC_PORT = 8020
# A NameNode on any other port probably has its web server on an unusual port too.
_USUAL_RPC_PORTS = (_DEFAULT_RPC_PORT, 9000, 9820)
_DEFAULT_WEB_PORTS = {"http": 9870, "https": 9871}
_ANY_HOST = ("", "0.0.0.0", "[::]")
_HA_IDS = "dfs.ha.namenodes."


class NameService(NamedTuple):
    """One HDFS, with one NameNode or with several of which one is active."""

    # For messages, such as hdfs://prod.
    url: str
    web_urls: tuple[str, ...]
    # The names under which Hadoop may have filed a delegation token for it.
    token_services: frozenset[str]


class _NameNode(NamedTuple):
    host: str
    port: int
    # What follows the name of each of its settings, such as ".prod.nn1"; None if it has none.
    suffix: str | None

    def addresses(self) -> set[str]:
        hosts = [self.host]
        with contextlib.suppress(OSError, UnicodeError):
            hosts += socket.gethostbyname_ex(self.host)[2]
        return {f"{host}:{self.port}" for host in hosts}


def split_url(url: str) -> tuple[str, PurePosixPath]:
    """The file system, such as `hdfs://prod`, and the path, in which no character is special."""
    try:
        parts = urlsplit(url)
        _ = parts.port
    except ValueError as error:
        raise OSError(f"{url} is no URL: {error}") from None
    if parts.scheme not in SCHEMES:
        raise OSError(f"{url} is neither a path nor an hdfs:// or viewfs:// URL")
    authority, _, path = url.partition("://")[2].partition("/")
    if authority != parts.netloc or "@" in authority:
        raise OSError(f"{url} is no URL: {authority!r} does not name a NameNode")
    return f"{parts.scheme}://{authority}", PurePosixPath("/", path.lstrip("/"))


def locate(conf: HadoopConf, file_system: str, path: PurePosixPath) -> tuple[str, PurePosixPath]:
    """The HDFS that holds `path`, and the path there, after defaults and ViewFS's mount table."""
    file_system = _or_default(conf, file_system, path)
    if found := mounted(conf, file_system, path):
        target, root = split_url(found[0])
        return _or_default(conf, target, root), root / found[1]
    if file_system.startswith("viewfs://"):
        raise FileNotFoundError(f"{file_system}{path} is under no mount point in {conf.folder}")
    return file_system, path


def _or_default(conf: HadoopConf, file_system: str, path: PurePosixPath) -> str:
    default = "/".join(conf.get("fs.defaultFS").split("/")[:3])
    if file_system.endswith("//") and default.startswith(file_system):
        file_system = default
    if file_system == "hdfs://":
        raise OSError(
            f"hdfs://{path} names no NameNode, and fs.defaultFS in {conf.folder} is not an hdfs:// "
            "URL. Name one, as in hdfs://HOST:8020/, or set HADOOP_CONF_DIR"
        )
    return file_system


def canonical(conf: HadoopConf, url: str) -> str:
    """Spell a name service's URL in the one way that Hadoop's Java client is sure to take.

    That client knows a name service without HA only by its NameNode's address.
    """
    scheme, _, rest = url.partition("://")
    authority, slash, path = rest.partition("/")
    name = authority.removesuffix(f":{_DEFAULT_RPC_PORT}")
    if scheme != "hdfs" or name not in conf.get_list("dfs.nameservices"):
        return url
    if conf.default_file_system in (f"hdfs://{name}", f"hdfs://{name}:{_DEFAULT_RPC_PORT}"):
        return f"{conf.default_file_system}{slash}{path}"
    return f"hdfs://{conf.get(f'dfs.namenode.rpc-address.{name}', name)}{slash}{path}"


def name_service(conf: HadoopConf, file_system: str) -> NameService:
    """Raises OSError if the configuration does not say where its web servers are."""
    if web_scheme(conf) == "http" and (key := _asks_for_encryption(conf)):
        raise OSError(
            f"{key} in {conf.folder} keeps HDFS's data encrypted on the network, but yarn-gpu uses "
            "WebHDFS, which would send it as plain HTTP. Set dfs.http.policy to HTTPS_ONLY or "
            "HTTP_AND_HTTPS"
        )
    wanted = _at(file_system.removeprefix("hdfs://"), None)
    known = dict(_configured(conf))
    name = wanted.host if wanted.host in known else None
    if name is None:
        addresses = wanted.addresses()
        for other, nodes in known.items():
            if any(node.port == wanted.port and node.addresses() & addresses for node in nodes):
                name = other
                break
    nodes = [wanted] if name is None else known[name]
    if not nodes:
        raise OSError(
            f"The name service {name} has no dfs.namenode.rpc-address.{name} or {_HA_IDS}{name} "
            f"in {conf.folder}. Copy the cluster's hdfs-site.xml there"
        )
    services = {f"ha-hdfs:{name}"}.union(*(node.addresses() for node in nodes))
    urls = tuple(_web_url(conf, node) for node in nodes)
    return NameService(file_system, urls, frozenset(services))


def web_scheme(conf: HadoopConf) -> str:
    return "https" if "HTTPS" in conf.get("dfs.http.policy").upper() else "http"


def _asks_for_encryption(conf: HadoopConf) -> str | None:
    """The name of the setting that asks for encrypted transfers, if one does."""
    if conf.get_bool(key := "dfs.encrypt.data.transfer", False):
        return key
    key = "dfs.data.transfer.protection"
    return key if conf.get(key).lower() == "privacy" else None


def _configured(conf: HadoopConf) -> Iterator[tuple[str, list[_NameNode]]]:
    """Each name service's NameNodes. Those that belong to none come last, under ""."""
    with_ha = [key.removeprefix(_HA_IDS) for key in conf.names() if key.startswith(_HA_IDS)]
    names = [*conf.get_list("dfs.nameservices"), *with_ha]
    for name in names:
        suffixes = [f".{name}.{each}" for each in conf.get_list(_HA_IDS + name)] or [f".{name}"]
        found = ((conf.get(f"dfs.namenode.rpc-address{suffix}"), suffix) for suffix in suffixes)
        yield name, [_at(address, suffix) for address, suffix in found if address]
    default = urlsplit(conf.get("fs.defaultFS"))
    if default.scheme == "hdfs" and (node := _at(default.netloc, "")).host not in names:
        yield "", [node]
    elif address := conf.get("dfs.namenode.rpc-address"):
        yield "", [_at(address, "")]


def _at(address: str, suffix: str | None) -> _NameNode:
    host, port = _host_and_port(address)
    return _NameNode(host, int(port) if port.isdecimal() else _DEFAULT_RPC_PORT, suffix)


def _host_and_port(address: str) -> tuple[str, str]:
    host, colon, port = address.rpartition(":")
    return (host, port) if colon and "]" not in port else (address, "")


def _web_url(conf: HadoopConf, node: _NameNode) -> str:
    scheme = web_scheme(conf)
    key = f"dfs.namenode.{scheme}-address"
    address = "" if node.suffix is None else conf.get(key + node.suffix)
    if node.suffix and not address and _host_and_port(conf.get(key))[0] in _ANY_HOST:
        # A setting with no suffix and no host holds for every NameNode.
        address = conf.get(key)
    host, port = _host_and_port(address)
    if not port and node.port not in _USUAL_RPC_PORTS:
        missing = (
            f"Add it to dfs.nameservices, with its dfs.namenode.rpc-address.NAME and {key}.NAME,"
            if node.suffix is None
            else f"Set {key}{node.suffix}"
        )
        raise OSError(
            f"The web address of the NameNode {node.host}:{node.port} is not known, and yarn-gpu "
            f"needs it for WebHDFS. {missing} in {conf.folder}/hdfs-site.xml"
        )
    host = node.host if host in _ANY_HOST else host
    return f"{scheme}://{host}:{port or _DEFAULT_WEB_PORTS[scheme]}"
