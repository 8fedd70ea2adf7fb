"""A blocking client for the web servers of Hadoop's daemons, over HTTPS and SPNEGO if need be."""

import base64
import getpass
import http.client
import json
import os
import re
import ssl
import threading
import time
from typing import NamedTuple
from urllib.parse import urlencode, urljoin, urlsplit

from yarn_gpu.hadoop.conf import HadoopConf
from yarn_gpu.hadoop.trust import tls_context
from yarn_gpu_scheduler.backends.yarn.replies import Json

_MAX_REDIRECTS = 3
_REREAD_TRUST_S = 60
_COOKIE = re.compile(r"hadoop\.auth=[^;]{3,}")


class WebError(OSError):
    """Its text is a phrase, to follow the address that was asked."""

    def __init__(self, cause: str, status: int = 0, body: bytes = b"") -> None:
        super().__init__(cause)
        self.status = status
        self.body = body


class _Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes


class Web:
    """Thread-safe. It uses no proxy, since one meant for the internet would not reach a cluster.

    A client's configuration often omits how the servers authenticate, so their challenge decides.
    """

    def __init__(self, conf: HadoopConf, *, timeout_s: float = 5) -> None:
        self._conf = conf
        self._timeout_s = timeout_s
        self.scheme = (
            "https" if conf.get("yarn.http.policy", "").upper() == "HTTPS_ONLY" else "http"
        )
        self._lock = threading.Lock()
        self._tls: ssl.SSLContext | None = None
        self._tls_read_s = 0.0
        # By server. A cookie spares it a Kerberos exchange on each request.
        self._cookies: dict[tuple[str, str], str] = {}

    def get(self, url: str) -> Json:
        return document(self.get_from(url)[0])

    def get_from(self, url: str) -> tuple[bytes, str]:
        """The page at `url`, and the URL that gave it after redirects.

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

    def _authenticated(self, url: str) -> _Reply:
        parts = urlsplit(url)
        server = (parts.scheme, parts.netloc)
        cookie = self._cookies.get(server)
        reply = self._request(url, {"Cookie": cookie} if cookie else {})
        if cookie and reply.status == 403:
            # Hadoop's answer to a cookie that it can no longer verify.
            self._cookies.pop(server, None)
            reply = self._request(url, {})
        if reply.status == 401:
            challenges = " ".join(reply.headers.get_all("WWW-Authenticate", [])).lower()
            if "negotiate" in challenges:
                reply = self._request(url, {"Authorization": _negotiate(parts.hostname or "")})
            else:
                user = os.environ.get("HADOOP_USER_NAME") or getpass.getuser()
                query = "&".join(filter(None, (parts.query, urlencode({"user.name": user}))))
                reply = self._request(parts._replace(query=query).geturl(), {})
        if found := _COOKIE.search(";".join(reply.headers.get_all("Set-Cookie", []))):
            self._cookies[server] = found[0]
        return reply

    def _request(self, url: str, headers: dict[str, str]) -> _Reply:
        parts = urlsplit(url)
        connection: http.client.HTTPConnection | None = None
        try:
            if parts.scheme == "https":
                connection = http.client.HTTPSConnection(
                    parts.netloc, timeout=self._timeout_s, context=self._tls_context()
                )
            else:
                connection = http.client.HTTPConnection(parts.netloc, timeout=self._timeout_s)
            target = parts._replace(scheme="", netloc="").geturl() or "/"
            connection.request("GET", target, headers={"Accept": "application/json", **headers})
            response = connection.getresponse()
            return _Reply(response.status, response.headers, response.read())
        except ssl.SSLCertVerificationError as error:
            # The site may have renewed its certificates since we read the store.
            if time.monotonic() - self._tls_read_s > _REREAD_TRUST_S:
                self._tls = None
            raise WebError(
                f"its certificate is not trusted: {error.verify_message.rstrip('.')}; check "
                f"ssl.client.truststore.location in {self._conf.folder}/ssl-client.xml"
            ) from error
        except (ssl.SSLError, http.client.BadStatusLine) as error:
            if isinstance(error, ConnectionError):
                raise WebError(str(error)) from error
            raise WebError(f"it may not speak {parts.scheme}; check yarn.http.policy") from error
        except (OSError, http.client.HTTPException, UnicodeError) as error:
            raise WebError(str(error)) from error
        finally:
            if connection:
                connection.close()

    def _tls_context(self) -> ssl.SSLContext:
        with self._lock:
            if (context := self._tls) is None:
                self._tls = context = tls_context(self._conf)
                self._tls_read_s = time.monotonic()
            return context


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


def _negotiate(host: str) -> str:
    """An Authorization header, from this process's own Kerberos login."""
    try:
        import gssapi
    except ImportError:
        raise WebError("it wants Kerberos; install yarn-gpu with its `kerberos` extra") from None
    try:
        name = gssapi.Name(f"HTTP@{host}", gssapi.NameType.hostbased_service)
        token = gssapi.SecurityContext(name=name, usage="initiate").step()
    except gssapi.raw.misc.GSSError as error:
        cause = "; ".join(error.get_all_statuses(error.min_code, False))
        raise WebError(
            f"it wants Kerberos, and no ticket for HTTP/{host} could be had: {cause}; "
            "check yarn.principal and yarn.keytab_file"
        ) from error
    return f"Negotiate {base64.b64encode(token or b'').decode()}"
