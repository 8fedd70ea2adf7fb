"""A blocking client for the web servers of Hadoop's daemons, over HTTPS and SPNEGO if need be."""

import getpass
import http.client
import json
import os
import ssl
from typing import NamedTuple
from urllib.parse import parse_qs, urlencode, urljoin, urlsplit

from yarn_gpu.hadoop import spnego
from yarn_gpu.hadoop.conf import HadoopConf
from yarn_gpu.hadoop.trust import Trust
from yarn_gpu_scheduler.hadoop.replies import Json

_MAX_REDIRECTS = 3


class WebError(OSError):
    """A failed request. Its text is a phrase that can follow the address in a message."""

    def __init__(self, cause: str, status: int = 0, body: bytes = b"") -> None:
        super().__init__(cause)
        self.status = status
        self.body = body


class NoTicketWebError(WebError):
    """The server wants Kerberos, and this process has no ticket."""


class _Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes


class Web:
    """Gets pages from Hadoop's daemons. It is thread-safe.

    It uses no proxy, since one meant for the internet would not reach a cluster. A client's
    configuration often omits how the servers authenticate, so their challenge decides.
    """

    def __init__(self, conf: HadoopConf, *, timeout_s: float = 5, user: str = "") -> None:
        """`user` is our name for servers without Kerberos, by default this process's."""
        self._user = user or os.environ.get("HADOOP_USER_NAME") or getpass.getuser()
        self._timeout_s = timeout_s
        self.scheme = (
            "https" if conf.get("yarn.http.policy", "").upper() == "HTTPS_ONLY" else "http"
        )
        self._trust = Trust(conf)
        # The key is a server's scheme and address.
        self._cookies: dict[tuple[str, str], str] = {}

    def get(self, url: str) -> Json:
        return document(self.get_from(url)[0])

    def get_from(self, url: str) -> tuple[bytes, str]:
        """Return the page at `url`, and the URL that served it after any redirects.

        Raises WebError, or BadInputError if the site's trust store cannot be read.
        """
        for _ in range(_MAX_REDIRECTS + 1):
            reply = self._authenticated(url)
            if reply.status // 100 != 3 or not reply.headers["Location"]:
                return _body(reply), url
            before, url = url, urljoin(url, reply.headers["Location"])
            if urlsplit(url).scheme not in ("https", urlsplit(before).scheme):
                raise WebError(f"it redirects to {url}, which is less secure")
        raise WebError("it redirects in a circle, as two standbys do")

    def is_logged_in(self, url: str) -> bool:
        """Whether this server has said, in an earlier reply, that it knows who we are."""
        return urlsplit(url)[:2] in self._cookies

    def _authenticated(self, url: str) -> _Reply:
        parts = urlsplit(url)
        if "user.name" not in parse_qs(parts.query):
            # By default a server takes a nameless caller for a guest, and may hide things from it.
            query = "&".join(filter(None, (parts.query, urlencode({"user.name": self._user}))))
            url = parts._replace(query=query).geturl()
        server = (parts.scheme, parts.netloc)
        cookie = self._cookies.get(server)
        reply = self._request(url, {"Cookie": cookie} if cookie else {})
        if cookie and reply.status == 403:
            # Hadoop's answer to a cookie that it can no longer verify.
            self._cookies.pop(server, None)
            reply = self._request(url, {})
        challenges = " ".join(reply.headers.get_all("WWW-Authenticate", [])).lower()
        if reply.status == 401 and "negotiate" in challenges:
            try:
                ticket = spnego.authorization(parts.hostname or "")
            except spnego.NoTicketError as error:
                raise NoTicketWebError(str(error)) from error
            reply = self._request(url, {"Authorization": ticket})
        if cookie := spnego.cookie_in(reply.headers):
            self._cookies[server] = cookie
        return reply

    def _request(self, url: str, headers: dict[str, str]) -> _Reply:
        parts = urlsplit(url)
        connection: http.client.HTTPConnection | None = None
        try:
            if parts.scheme == "https":
                connection = http.client.HTTPSConnection(
                    parts.netloc, timeout=self._timeout_s, context=self._trust.context()
                )
            else:
                connection = http.client.HTTPConnection(parts.netloc, timeout=self._timeout_s)
            target = parts._replace(scheme="", netloc="").geturl() or "/"
            connection.request("GET", target, headers={"Accept": "application/json", **headers})
            response = connection.getresponse()
            return _Reply(response.status, response.headers, response.read())
        except ssl.SSLCertVerificationError as error:
            raise WebError(self._trust.refused(error)) from error
        except (ssl.SSLError, http.client.BadStatusLine) as error:
            if isinstance(error, ConnectionError):
                raise WebError(str(error)) from error
            raise WebError(f"it may not speak {parts.scheme}; check yarn.http.policy") from error
        except (OSError, http.client.HTTPException, UnicodeError) as error:
            raise WebError(str(error)) from error
        finally:
            if connection:
                connection.close()


def _body(reply: _Reply) -> bytes:
    if reply.status in (401, 403):
        raise WebError(f"HTTP {reply.status}: it refuses our credentials", reply.status)
    if reply.status == 307:
        raise WebError("it is a standby, and knows of no active one", reply.status)
    if reply.status != 200:
        raise WebError(f"HTTP {reply.status}", reply.status, reply.body)
    return reply.body


def document(body: bytes) -> Json:
    try:
        return dict(json.loads(body).items())
    except (AttributeError, ValueError):
        raise WebError("its reply is not a JSON object", 200) from None
