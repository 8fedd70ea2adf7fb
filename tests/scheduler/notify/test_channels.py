"""One notice to a real mail server or web server."""

import asyncio
import ssl
from datetime import datetime
from ipaddress import ip_address

import pytest
from aiosmtpd.smtp import AuthResult
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from harness import free_port
from receivers import mail_server, web_server

from yarn_gpu_scheduler.config.notify import Mail
from yarn_gpu_scheduler.notify import webhook
from yarn_gpu_scheduler.notify.failures import DeliveryError
from yarn_gpu_scheduler.notify.mail import send_mail
from yarn_gpu_scheduler.state.notices import Content, Notice

NAMES = [
    "<a long name>" * 9,
    "résnet 50 👩\u200d💻 " * 9,
    "=?utf-8?q?x=0D=0ABcc:_other@a.test?=",
    '<!channel> <http://a.test|x> @all `"}',
]


def notice(receiver, name="resnet", message="It failed."):
    fields = {"job_id": "1-bcdfg", "owner": "me", "state": "FAILED", "time": "2026"}
    content = Content(event="job", name=name, message=message, **fields)
    return Notice(id="abc", content=content, receiver=receiver, made_s=0, allocations=1)


def config(box, **more):
    return Mail(server=f"127.0.0.1:{box.port}", sender="gpu@a.test", **more)


@pytest.mark.parametrize("name", NAMES)
def test_a_users_text_stays_text(name):
    message = "one\n.\nRCPT TO:<other@a.test>\n<b>two</b>"
    with mail_server() as box, web_server() as web:
        send_mail(config(box), notice("me@a.test", name, message), "")
        asyncio.run(webhook.post(notice(f"{web.url}/a%2Fb?c=%7E", name, message), ""))
    assert [envelope.rcpt_tos for envelope in box.envelopes] == [["me@a.test"]]
    [mail], [post] = box.to("me@a.test"), web.to("/a%2Fb?c=%7E")
    assert mail["Subject"] == f"[yarn-gpu] Job 1-bcdfg ({name}): FAILED"
    assert (mail["Bcc"], mail.get_content_type()) == (None, "text/plain")
    assert message in mail.get_content()
    assert (post["name"], post["message"], post["text"]) == (name, message, "Job 1-bcdfg: FAILED")


@pytest.fixture
def certificate(tmp_path):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=mail")
    years = datetime(2000, 1, 1), datetime(2200, 1, 1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *years)
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
    signed = builder.add_extension(loopback, critical=False).sign(key, hashes.SHA256())
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    (path := tmp_path / "mail.pem").write_bytes(private + signed.public_bytes(pem))
    return path


@pytest.mark.filterwarnings("ignore:Session.login_data", "ignore:Requiring AUTH")
@pytest.mark.parametrize(("tls", "option"), [("starttls", "tls"), ("implicit", "ssl")])
def test_a_login_goes_only_to_a_trusted_server(tls, option, certificate, tmp_path, monkeypatch):
    logins = []

    def check(_server, _session, _envelope, _mechanism, given):
        logins.append(tuple(given))
        return AuthResult(success=True)

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    (password := tmp_path / "password").write_bytes("\ufeffpass word\r\n".encode())
    options = {f"{option}_context": context, "authenticator": check, "auth_require_tls": False}
    with mail_server(**options) as box:
        mail = config(box, tls=tls, user="gpu", password_file=str(password))
        with pytest.raises(DeliveryError, match="its certificate is not trusted"):
            send_mail(mail, notice("me@a.test"), "")
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        send_mail(mail, notice("me@a.test"), "")
    assert (logins, len(box.envelopes)) == ([(b"gpu", b"pass word")], 1)


def test_a_mail_server_without_the_required_tls_gets_nothing():
    with mail_server() as box, pytest.raises(DeliveryError, match="does not offer STARTTLS"):
        send_mail(config(box, tls="starttls"), notice("me@a.test"), "")
    assert not box.envelopes


def test_a_webhooks_failure_is_named_without_its_path(monkeypatch):
    def failure(url):
        with pytest.raises(DeliveryError) as caught:
            asyncio.run(webhook.post(notice(url), ""))
        return str(caught.value)

    with web_server() as web:
        assert failure(f"http://127.0.0.1:{free_port()}/s3cret") == "Connection refused"
        assert failure(f"{web.url.replace('http', 'https')}/s3cret") == "TLS failed"
        web.statuses["/s3cret"] = "hang"
        monkeypatch.setattr(webhook, "TIMEOUT_S", 0.05)
        assert failure(f"{web.url}/s3cret").startswith("no answer in")
