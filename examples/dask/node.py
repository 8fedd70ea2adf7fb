"""Runs its arguments as a part of the job's Dask cluster, which only the job itself can enter.

Without TLS, anyone who can reach a node could run code as you. Each worker makes the same key from
the job's secret, so no key is sent or stored.
"""

import datetime
import hashlib
import os
import sys
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat


def key_and_certificate(secret):
    key = Ed25519PrivateKey.from_private_bytes(hashlib.sha256(secret.encode()).digest())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "dask")])
    start, end = datetime.datetime(2000, 1, 1), datetime.datetime(9999, 1, 1)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, start, end)
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return private + certificate.sign(key, None).public_bytes(Encoding.PEM)


pem = Path(os.environ["TMPDIR"], "dask.pem")
pem.write_bytes(key_and_certificate(os.environ["YARN_GPU_SECRET"]))
settings = {
    "SCHEDULER_ADDRESS": f"tls://{os.environ['YARN_GPU_HOSTS_SCHEDULER']}",
    "DISTRIBUTED__COMM__REQUIRE_ENCRYPTION": "True",
    "DISTRIBUTED__COMM__TLS__CA_FILE": pem,
    "DISTRIBUTED__COMM__TLS__SCHEDULER__CERT": pem,
    "DISTRIBUTED__COMM__TLS__WORKER__CERT": pem,
    "DISTRIBUTED__COMM__TLS__CLIENT__CERT": pem,
    # Dask's web pages have no login, and --no-dashboard leaves some of them on.
    "DISTRIBUTED__SCHEDULER__HTTP__ROUTES": "[]",
    "DISTRIBUTED__WORKER__HTTP__ROUTES": "[]",
}
os.environ.update({f"DASK_{name}": str(value) for name, value in settings.items()})

command = sys.argv[1:]
if os.environ["YARN_GPU_ROLE"] == "client":
    from distributed import Client

    with Client(timeout="5m") as client:
        client.wait_for_workers(len(os.environ["YARN_GPU_HOSTS_WORKER"].split(",")))
else:
    command += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
os.execvp(command[0], command)
