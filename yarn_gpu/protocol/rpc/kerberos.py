"""Authenticates a caller with a Kerberos ticket."""

import base64
import os
from collections.abc import Callable
from typing import Any

import grpc

from yarn_gpu.errors import AccessError, YarnGpuError


def load_gssapi(needed_by: str) -> Any:
    """Import gssapi, which is an optional dependency, or explain how to install it."""
    try:
        import gssapi
    except ImportError as error:
        raise YarnGpuError(
            f"{needed_by} needs Kerberos, but {error.name or 'gssapi'} cannot be imported. "
            "Install yarn-gpu with its `kerberos` extra, or run `pip install gssapi`; building "
            "that takes Kerberos's headers (libkrb5-dev or krb5-devel).",
            reason="KERBEROS_MISSING",
        ) from None
    return gssapi


def cause_of(error: Any) -> str:
    """Return the cause of a GSSError, whose own text is mostly numbers."""
    said = error.get_all_statuses(error.min_code, False) if error.min_code else []
    if said in ([], ["Success"]):
        said = error.get_all_statuses(error.maj_code, True)
    return "; ".join(said).rstrip(".")


def negotiate(principal: str) -> str:
    """Return the `authorization` header for one call.

    The ticket cache is read each time, so a `kinit` in another terminal helps a running command.
    """
    gssapi = load_gssapi("This scheduler")
    try:
        # The name is a whole principal and not a host's service, so that DNS cannot change it.
        target = gssapi.Name(principal, gssapi.NameType.kerberos_principal)
        # The flags ask for neither delegation nor a reply, because TLS has authenticated the
        # scheduler.
        token = gssapi.raw.init_sec_context(
            target, mech=gssapi.MechType.kerberos, flags=[gssapi.RequirementFlag.integrity]
        ).token
    except gssapi.exceptions.GSSError as error:
        names = ("KRB5_CONFIG", "KRB5CCNAME")
        used = ", ".join(f"{name}={os.environ[name]}" for name in names if name in os.environ)
        raise AccessError(
            f"Cannot get a Kerberos ticket for the scheduler, {principal}: {cause_of(error)}. "
            f"Log in again with `kinit`{f' (with {used})' if used else ''}, "
            "or set YARN_GPU_TOKEN. Jobs that are already submitted carry on.",
            reason="UNAUTHENTICATED",
        ) from None
    return f"Negotiate {base64.b64encode(token).decode()}"


class Negotiator(
    grpc.UnaryUnaryClientInterceptor,
    grpc.UnaryStreamClientInterceptor,
    grpc.StreamUnaryClientInterceptor,
    grpc.StreamStreamClientInterceptor,
):
    """Gives each call a header of its own, since the scheduler accepts none twice."""

    def __init__(self, principal: str) -> None:
        self._principal = principal

    def _sign(self, continuation: Callable[[Any, Any], Any], details: Any, request: Any) -> Any:
        metadata = (*(details.metadata or ()), ("authorization", negotiate(self._principal)))
        return continuation(details._replace(metadata=metadata), request)

    intercept_unary_unary = intercept_unary_stream = _sign  # type: ignore[assignment]
    intercept_stream_unary = intercept_stream_stream = _sign  # type: ignore[assignment]
