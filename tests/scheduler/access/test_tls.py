"""A scheduler with a certificate from its site's own authority."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from yarn_gpu.protocol.rpc.endpoint import open_async_channel, read_endpoint
from yarn_gpu.protocol.rpc.server import TokenGuard, guarded_server
from yarn_gpu_scheduler.api.server import PUBLIC_CLIENT_FILE, ClientFiles, bind
from yarn_gpu_scheduler.config.file import Config, Tls
from yarn_gpu_scheduler.state.identity import Identity

PEM = serialization.Encoding.PEM


def issue(name, authority=None):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    issuer, signer = (authority[0].subject, authority[1]) if authority else (subject, key)
    span = (now - timedelta(days=1), now + timedelta(days=1))
    builder = x509.CertificateBuilder(
        issuer, subject, key.public_key(), x509.random_serial_number(), *span
    )
    builder = builder.add_extension(x509.BasicConstraints(not authority, None), critical=True)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), False)
    return builder.sign(signer, hashes.SHA256()), key


def serve_and_call(folder, pair, chain, trusted=None):
    """With the key in the certificate's file. Returns the public file, and how a call ended."""
    plain = (serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    certificates = b"".join(each.public_bytes(PEM) for each in (pair[0], *chain))
    (both := folder / "both.pem").write_bytes(pair[1].private_bytes(PEM, *plain) + certificates)
    config = Config(
        state_dir=str(folder),
        backend="local",
        listen="127.0.0.1:0",
        advertise="localhost",
        tls=Tls(certificate_file=str(both), key_file=str(both)),
    )

    async def call():
        server = guarded_server(TokenGuard(lambda *_: False))
        identity = Identity.load(folder / "identity.json")
        ClientFiles(config, identity).write(bind(server, config, identity))
        await server.start()
        public = read_endpoint(folder / PUBLIC_CLIENT_FILE)
        try:
            async with open_async_channel(trusted or public) as channel:
                return public, (await channel.unary_unary("/any/Call")(b"").code()).name
        finally:
            await server.stop(0)

    return asyncio.run(call())


@pytest.mark.parametrize("with_authority", [True, False])
def test_the_public_file_has_no_key_and_trusts_only_what_it_should(tmp_path, with_authority):
    authority, stranger = issue("authority.test"), issue("authority.test")
    chain = [authority[0]] if with_authority else []
    public, code = serve_and_call(tmp_path, issue("localhost", authority), chain)
    assert code == "UNAUTHENTICATED"
    assert "PRIVATE" not in (tmp_path / PUBLIC_CLIENT_FILE).read_text()
    renewed = serve_and_call(tmp_path, issue("localhost", authority), chain, public)[1]
    assert renewed == ("UNAUTHENTICATED" if with_authority else "UNAVAILABLE")
    for wrong in (issue("localhost", stranger), issue("elsewhere.test", authority)):
        assert serve_and_call(tmp_path, wrong, chain, public)[1] == "UNAVAILABLE"
