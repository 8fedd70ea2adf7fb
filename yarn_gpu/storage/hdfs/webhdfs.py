"""Requests to the active NameNode of one HDFS, through its REST interface, WebHDFS."""

import contextlib
import errno
import functools
import getpass
import http.client
import json
import os
import ssl
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode, urlsplit

from yarn_gpu.errors import BadInputError
from yarn_gpu.hadoop import spnego
from yarn_gpu.hadoop.namenodes import name_service
from yarn_gpu.hadoop.site import Site
from yarn_gpu.storage.hdfs import errors, token_fetcher, tokens
from yarn_gpu.storage.hdfs.errors import NoAnswerError, NoLoginError, NoNameNodeError, outage
from yarn_gpu.storage.store import OutageError

# How long a NameNode may be silent.
TIMEOUT_S = 20.0
# How long to look for the active one of several. In a failover all are standbys for a moment.
FAILOVER_S = 15.0
_PAUSE_S = 0.5
# Nobody renews a token that we fetch, and by default it lasts for a day without that.
_KEEP_TOKEN_S = 3600
_ROOT = PurePosixPath("/")


class _Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes


class WebHdfs:
    """A thread-safe client of one HDFS, which finds the active NameNode and logs in.

    It uses no proxy, since one meant for the internet would not reach a cluster.
    """

    def __init__(self, site: Site, file_system: str, user: str | None) -> None:
        """With `user`, it acts for that user rather than as this process."""
        self.url = file_system
        self._site = site
        self._user = user
        self._secure = site.conf.is_secure
        self._service = name_service(site.conf, file_system)
        self._servers = list(self._service.web_urls)
        self._cookies: dict[str, str] = {}
        # Each token that we fetched, and the time at which to fetch another. The key says whether
        # it is the one for encryption zones.
        self._fetched: dict[bool, tuple[str, float]] = {}
        self._fetching_for_zones = threading.Lock()

    def call(self, method: str, operation: str, path: PurePosixPath, **options: str) -> Any:
        """The JSON document with which the NameNode answers, or None if it sends none."""
        server, reply = self._ask(method, path, {"op": operation, **options})
        if reply.status == 200:
            with contextlib.suppress(ValueError):
                return json.loads(reply.body or b"null")
        raise self._unexpected(server, reply)

    def datanode_for(self, method: str, operation: str, path: PurePosixPath, **options: str) -> str:
        """The URL to which the NameNode sends a read or a write. It may hold a secret token."""
        query = {"op": operation, **options}
        if self._secure and not tokens.own_tokens():
            server, reply = self._ask_with_fetched_token(method, path, query)
        else:
            server, reply = self._ask(method, path, query)
        location = urlsplit(reply.headers["Location"] or "")
        if reply.status != 307 or location.scheme not in ("https", urlsplit(server).scheme):
            raise self._unexpected(server, reply)
        # Releases of Hadoop differ in how they quote the path there.
        return location._replace(path=_target(path)).geturl()

    def connection(self, server: str, timeout_s: float) -> http.client.HTTPConnection:
        """A connection to `server`, which is opened when it is first used."""
        parts = urlsplit(server)
        if parts.scheme != "https":
            return http.client.HTTPConnection(parts.netloc, timeout=timeout_s)
        try:
            context = self._site.trust.context()
        except BadInputError as error:
            raise OSError(str(error)) from None
        return http.client.HTTPSConnection(parts.netloc, timeout=timeout_s, context=context)

    @contextlib.contextmanager
    def talking_to(self, server: str) -> Iterator[None]:
        """Turns a failure of the network into NoAnswerError."""
        try:
            yield
        except ssl.SSLCertVerificationError as error:
            cause = self._site.trust.refused(error)
            raise outage(self.url, f"{server}: {cause}", NoAnswerError) from None
        except TimeoutError:
            raise outage(self.url, f"{server} gave no answer in time", NoAnswerError) from None
        except (OSError, http.client.HTTPException, UnicodeError) as error:
            raise outage(self.url, f"{server}: {error}", NoAnswerError) from None

    def error_in(self, server: str, status: int, body: bytes) -> OSError:
        error = errors.error_in(self.url, server, status, body)
        if not isinstance(error, errors.LoginError):
            return error
        if advice := tokens.advice():
            return PermissionError(f"{self.url} took no login: {advice}")
        # The scheduler's own login has failed, for which no job is to blame.
        self._fetched = {}
        return outage(self.url, f"it took no login: {error}", NoLoginError)

    def _unexpected(self, server: str, reply: _Reply) -> OSError:
        if reply.status == 200 and reply.body.startswith(b"{"):
            return outage(self.url, f"the reply of {server} was cut short")
        return self.error_in(server, reply.status, reply.body)

    def _ask(
        self, method: str, path: PurePosixPath, query: Mapping[str, str]
    ) -> tuple[str, _Reply]:
        """Try each NameNode until one is active. That one is asked first the next time."""
        if "delegation" not in query:
            query = {**query, **self._identity()}
        target = f"{_target(path)}?{urlencode(query, quote_via=quote)}"
        with_ticket = self._secure and "delegation" not in query and not tokens.own_tokens()
        deadline_s = time.monotonic() + (FAILOVER_S if len(self._servers) > 1 else 0)
        while True:
            failures = []
            for server in self._servers:
                try:
                    reply = self._logged_in(server, method, target, with_ticket=with_ticket)
                    if reply.status >= 400:
                        raise self.error_in(server, reply.status, reply.body)
                except NoAnswerError as failure:
                    failures.append(failure)
                    others = [other for other in self._servers if other != server]
                    self._servers = [*others, server]
                else:
                    return server, reply
            if time.monotonic() >= deadline_s:
                causes = dict.fromkeys(str(failure).split(": ", 1)[1] for failure in failures)
                raise outage(self.url, "; ".join(causes), NoNameNodeError)
            time.sleep(_PAUSE_S)

    def _identity(self) -> dict[str, str]:
        if not self._secure:
            # Without Kerberos, HDFS takes anyone's word for who they are.
            name = self._user or os.environ.get("HADOOP_USER_NAME") or getpass.getuser()
            return {"user.name": name}
        if own := tokens.own_tokens():
            for token in own:
                if token.service.decode() in self._service.token_services:
                    return {"delegation": token.for_url()}
            # The NameNode will refuse us, unless the cause is that its name did not resolve.
            self._service = name_service(self._site.conf, self.url)
            return {}
        return {"doas": self._user} if self._user else {}

    def _ask_with_fetched_token(
        self, method: str, path: PurePosixPath, query: Mapping[str, str]
    ) -> tuple[str, _Reply]:
        """DataNodes take only tokens. Without ours, the NameNode would issue one for each file."""
        in_zone = bool(self._user) and self._is_in_zone(path)
        try:
            return self._ask(method, path, {**query, "delegation": self._token(in_zone)})
        except NoLoginError:
            # A site may let tokens lapse sooner than we replace them.
            return self._ask(method, path, {**query, "delegation": self._token(in_zone)})

    @functools.cached_property
    def _may_have_zones(self) -> bool:
        try:
            defaults = self.call("GET", "GETSERVERDEFAULTS", _ROOT)["FsServerDefaults"]
        except OutageError:
            raise
        except OSError:
            # An older router does not know this call.
            return True
        return bool(defaults.get("keyProviderUri"))

    def _is_in_zone(self, file: PurePosixPath) -> bool:
        if not self._may_have_zones:
            return False
        return bool(self.call("GET", "GETFILESTATUS", file.parent)["FileStatus"].get("encBit"))

    def _token(self, in_zone: bool) -> str:
        with self._fetching_for_zones if in_zone else contextlib.nullcontext():
            kept = self._fetched.get(in_zone)
            if kept and time.monotonic() < kept[1]:
                return kept[0]
            try:
                token = self._new_token(in_zone)
            except OutageError:
                if kept:
                    return kept[0]
                raise
            keep_s = min(_KEEP_TOKEN_S, (token.ends_s - token.issued_s) / 2)
            self._fetched[in_zone] = token.for_url(), time.monotonic() + keep_s
            return token.for_url()

    def _new_token(self, in_zone: bool) -> tokens.Token:
        """A DataNode asks the KMS in the user's name only if the token says who acts for them.

        From Hadoop 3.3 on, a token from WebHDFS does not say that. One from Hadoop's RPC does.
        """
        if not in_zone:
            reply = self.call("GET", "GETDELEGATIONTOKEN", _ROOT)
            return tokens.Token.from_url(reply["Token"]["urlString"])
        # This renews our ticket if it is old, which Java would not do.
        with self.talking_to(server := self._servers[0]):
            spnego.authorization(urlsplit(server).hostname or "")
        return token_fetcher.fetch(self._site.conf, self.url, self._user)

    def _logged_in(self, server: str, method: str, target: str, *, with_ticket: bool) -> _Reply:
        if not with_ticket:
            return self._request(server, method, target, {})
        if cookie := self._cookies.get(server):
            reply = self._request(server, method, target, {"Cookie": cookie})
            if reply.status not in (401, 403) or b"RemoteException" in reply.body:
                return reply
        with self.talking_to(server):
            ticket = spnego.authorization(urlsplit(server).hostname or "")
        reply = self._request(server, method, target, {"Authorization": ticket})
        self._cookies[server] = spnego.cookie_in(reply.headers) or ""
        return reply

    def _request(self, server: str, method: str, target: str, headers: dict[str, str]) -> _Reply:
        connection = self.connection(server, TIMEOUT_S)
        with contextlib.closing(connection), self.talking_to(server):
            connection.request(method, target, headers=headers)
            response = connection.getresponse()
            return _Reply(response.status, response.headers, response.read())


@functools.lru_cache(maxsize=1024)
def client(site: Site, file_system: str, user: str | None) -> WebHdfs:
    """A shared client, so that all calls know the active NameNode and log in only once."""
    return WebHdfs(site, file_system, user)


def checked(path: PurePosixPath) -> str:
    """Refuse a path that HDFS forbids, before a web server can turn it into another."""
    if ".." in path.parts or any("\ud800" <= letter <= "\udfff" for letter in str(path)):
        raise OSError(errno.EINVAL, f"HDFS does not allow the path {str(path)!r}")
    return str(path)


def _target(path: PurePosixPath) -> str:
    return f"/webhdfs/v1{quote(checked(path))}"
