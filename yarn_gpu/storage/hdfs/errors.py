"""What an error from WebHDFS means: a refusal, a full store, or an outage that may pass."""

import errno
import json
import re

from yarn_gpu.storage.store import OutageError, StoreFullError


class NoAnswerError(OutageError):
    """This server is down, hangs or is a standby. Another one may do."""


class SlowCloseError(NoAnswerError):
    """A DataNode has a whole file, but will take longer to close it than to write it again."""


class NoNameNodeError(OutageError):
    """None of the NameNodes answers as the active one."""


class NoDataNodeError(OutageError):
    """The NameNode has no DataNode to offer, apart from any that we asked it to leave out."""


class NoLoginError(OutageError):
    """The scheduler's own login was refused. It may work with a new ticket or token."""


class LoginError(PermissionError):
    """The server did not accept our ticket or token."""


_BY_EXCEPTION: dict[str, type[OSError]] = {
    "FileNotFoundException": FileNotFoundError,
    "FileAlreadyExistsException": FileExistsError,
    "ParentNotDirectoryException": NotADirectoryError,
}
_FULL = re.compile(r"QuotaExceeded|QuotaByStorageTypeExceeded|MaxDirectoryItemsExceeded")
_DENIED = re.compile(r"AccessControl|Authorization")
_INVALID = re.compile(r"InvalidPath|IllegalArgument|PathComponentTooLong|UnsupportedOperation")
# Plain IOExceptions that no wait will cure.
_IMPOSSIBLE = re.compile(r"can't be moved (from|into)|must both be directories|Failed to decrypt")
_NO_DATANODE = re.compile(r"Failed to find datanode|No active nodes contain")
_CAUSES = {
    r"SafeModeException|Name node is in safe mode": "it is in safe mode",
    r"could only be (written|replicated) to": "no DataNode can take the data",
}


def outage(file_system: str, cause: str, kind: type[OutageError] = OutageError) -> OutageError:
    return kind(f"HDFS at {file_system} is out of service: {cause}")


def error_in(file_system: str, server: str, status: int, body: bytes) -> OSError:
    """An error that is not known here counts as an outage, since giving up would lose work."""
    try:
        remote = json.loads(body)["RemoteException"]
        kind = remote["exception"]
        # The rest is a Java stack trace.
        said = (remote.get("message") or "").partition("\n")[0][:400]
    except (ValueError, LookupError, TypeError, AttributeError):
        return _error_in_other_reply(file_system, server, status, body)
    if kind == "SecurityException":
        # It names the error that was raised while the server worked out who we are.
        kind = [kind, *re.findall(r"[.$ ](\w+Exception|InvalidToken)\b", said)][-1]
    if kind in ("StandbyException", "ObserverRetryOnActiveException", "RetriableException"):
        cause = "its NameNode is not ready" if "Retri" in kind else "its NameNode is a standby"
        return outage(file_system, _cause_in(said) or cause, NoAnswerError)
    if kind == "InvalidToken":
        return LoginError(said)
    if said.startswith("Path is not a file"):
        return IsADirectoryError(said)
    if kind in _BY_EXCEPTION:
        return _BY_EXCEPTION[kind](said)
    if _FULL.search(kind):
        return StoreFullError(f"HDFS at {file_system} is full: {said}")
    if _DENIED.search(kind):
        return _denial(said)
    if _INVALID.search(kind) or _IMPOSSIBLE.search(said):
        return OSError(errno.EINVAL, f"HDFS at {file_system} refused: {said}")
    if _NO_DATANODE.search(said):
        return outage(file_system, "its DataNodes cannot be reached", NoDataNodeError)
    return outage(file_system, _cause_in(f"{kind} {said}") or f"{kind}: {said}")


def _cause_in(text: str) -> str:
    return next((cause for sign, cause in _CAUSES.items() if re.search(sign, text)), "")


def _denial(said: str) -> OSError:
    if "is not a directory" in said:
        return NotADirectoryError(said)
    if re.search("not allowed to impersonate|Unauthorized connection for super-user", said):
        said = f"{said.rstrip('.')}. Ask the operator to allow that in hadoop.proxyuser.*"
    return PermissionError(f"HDFS refused: {said}")


def _error_in_other_reply(file_system: str, server: str, status: int, body: bytes) -> OSError:
    """The reply is the web server's own, or that of a filter in front of WebHDFS."""
    if b"StandbyException" in body or status >= 500 or status in (408, 429):
        return outage(file_system, f"{server} answered with HTTP {status}", NoAnswerError)
    if status in (401, 403):
        return LoginError(f"{server} answered with HTTP {status}")
    return OSError(
        f"{server} does not serve WebHDFS, which yarn-gpu needs to reach {file_system}: it "
        f"answered with HTTP {status}. Check dfs.webhdfs.enabled, dfs.http.policy and the "
        "NameNode's web address in hdfs-site.xml"
    )
