"""Where this machine keeps the certificates that it trusts.

A Python that was copied here looks for them where its own machine keeps them.
"""

import os

# Those of Red Hat, Debian and SUSE.
_BUNDLES = (
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/ssl/ca-bundle.pem",
)


def system_bundle() -> str | None:
    return next(filter(os.path.isfile, _BUNDLES), None)
