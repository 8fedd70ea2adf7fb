"""Logging in to Hadoop's web servers with Kerberos."""

import base64
import http.client
import re

_COOKIE = re.compile(r"hadoop\.auth=[^;]{3,}")


class NoTicketError(OSError):
    """This process has no Kerberos ticket. The text is meant to follow a server's address."""


def authorization(host: str) -> str:
    """An Authorization header, from this process's own Kerberos login."""
    try:
        import gssapi
    except ImportError:
        raise NoTicketError(
            "it wants Kerberos; install yarn-gpu with its `kerberos` extra"
        ) from None
    try:
        name = gssapi.Name(f"HTTP@{host}", gssapi.NameType.hostbased_service)
        token = gssapi.SecurityContext(name=name, usage="initiate").step()
    except gssapi.raw.misc.GSSError as error:
        cause = "; ".join(error.get_all_statuses(error.min_code, False))
        raise NoTicketError(
            f"it wants Kerberos, and no ticket for HTTP/{host} could be had: {cause}; "
            "check yarn.principal and yarn.keytab_file"
        ) from error
    return f"Negotiate {base64.b64encode(token or b'').decode()}"


def cookie_in(headers: http.client.HTTPMessage) -> str | None:
    """The login cookie of a reply, which spares later requests a Kerberos exchange."""
    found = _COOKIE.search(";".join(headers.get_all("Set-Cookie", [])))
    return found[0] if found else None
