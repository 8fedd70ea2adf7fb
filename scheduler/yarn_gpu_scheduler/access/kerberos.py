"""Checks callers' Kerberos tickets, and maps their principals to users."""

import base64
import os
from collections.abc import Collection, Mapping
from pathlib import Path

from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu.protocol.rpc.kerberos import cause_of, load_gssapi
from yarn_gpu_scheduler.config.accounts import is_name
from yarn_gpu_scheduler.config.file import Access
from yarn_gpu_scheduler.hadoop.login import with_own_host


def own_principal(access: Access) -> str:
    """Return the scheduler's full principal, as callers must name it, or "" without Kerberos."""
    if not access.principal:
        return ""
    gssapi, given = load_gssapi("access.principal"), with_own_host(access.principal)
    try:
        name = gssapi.Name(given, gssapi.NameType.kerberos_principal)
        return str(name.canonicalize(gssapi.MechType.kerberos))
    except gssapi.exceptions.GSSError as error:
        raise BadInputError(
            f"access.principal: {cause_of(error)}. Write it as NAME/HOST@REALM, and check that "
            "KRB5_CONFIG names the site's krb5.conf."
        ) from None


class Acceptor:
    """Checks callers' Kerberos tickets. It needs only the keytab, and never calls the KDC."""

    def __init__(self, access: Access, state_dir: Path) -> None:
        principal = own_principal(access)
        self._gssapi = gssapi = load_gssapi("access.principal")
        self._realms = access.realms or (principal.rpartition("@")[2],)
        self._named = access.principals
        # The replay cache refuses a header that was seen before. By default it is in /var/tmp,
        # where another user could create its file first. Every version of MIT's library reads this
        # variable.
        os.environ.setdefault("KRB5RCACHEDIR", str(state_dir))
        try:
            self._credentials = gssapi.Credentials(
                name=gssapi.Name(principal, gssapi.NameType.kerberos_principal),
                usage="accept",
                # Only Kerberos is accepted, because SPNEGO would allow any other mechanism of the
                # host.
                mechs=[gssapi.MechType.kerberos],
                store={"keytab": f"FILE:{access.keytab_file}"},
            )
        except gssapi.exceptions.GSSError as error:
            raise BadInputError(
                f"access.keytab_file: cannot accept tickets for {principal} with "
                f"{access.keytab_file}: {cause_of(error)}. `klist -k FILE` shows what it holds."
            ) from None

    def accept(self, header: str) -> tuple[str, str]:
        """Check a `Negotiate` header, and return its user and principal."""
        try:
            ticket = base64.b64decode(header, validate=True)
            result = self._gssapi.raw.accept_sec_context(ticket, self._credentials)
            if result.more_steps or result.mech != self._gssapi.MechType.kerberos:
                raise _refusal("it must be a whole Kerberos token")
            name = self._gssapi.raw.display_name(result.initiator_name).name
        except ValueError:
            raise _refusal("it is not base64") from None
        except self._gssapi.exceptions.GSSError as error:
            raise _refusal(cause_of(error)) from None
        principal = name.decode(errors="backslashreplace")
        return user_of(principal, self._realms, self._named), principal


def user_of(principal: str, realms: Collection[str], named: Mapping[str, str]) -> str:
    if principal in named:
        return named[principal]
    name, _, realm = principal.partition("@")
    if realm not in realms:
        advice = "Its realm is not among the scheduler's access.realms."
    elif not is_name(name):
        # Dropping the instance would make every host's `yarn/HOST` the user `yarn`.
        advice = "Only a plain NAME@REALM is a user, unless access.principals names one for it."
    else:
        return name
    raise YarnGpuError(
        f"The principal {principal[:200]} is not a user here. {advice} "
        "Log in as another with kinit, or ask the operator.",
        reason="UNAUTHENTICATED",
    )


def _refusal(cause: str) -> YarnGpuError:
    return YarnGpuError(
        f"The scheduler refused the Kerberos ticket: {cause}. Log in again with kinit. If that "
        "does not help, check this host's clock, and the principal in client.yaml.",
        reason="UNAUTHENTICATED",
    )
