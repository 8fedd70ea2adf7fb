"""Sends a notice by mail."""

import contextlib
import smtplib
import ssl
from email.header import Header
from email.mime.text import MIMEText
from email.utils import formatdate
from pathlib import Path

from yarn_gpu.base.output import printable
from yarn_gpu.base.text import decode
from yarn_gpu.protocol.rpc.endpoint import split_address
from yarn_gpu_scheduler.config.notify import Mail
from yarn_gpu_scheduler.notify import wording
from yarn_gpu_scheduler.notify.failures import TIMEOUT_S, DeliveryError, cause_of
from yarn_gpu_scheduler.state.notices import Notice


def send_mail(config: Mail, notice: Notice, page: str) -> None:
    """Send the notice, with a link to the dashboard's `page`. This blocks."""
    password = _password(Path(config.password_file)) if config.password_file else ""
    try:
        with contextlib.closing(_connect(config)) as server:
            if config.tls == "starttls":
                server.starttls(context=ssl.create_default_context())
            if config.user:
                server.login(config.user, password)
            server.send_message(_message(config, notice, page), config.sender, [notice.receiver])
            # The mail has been accepted, so a failure to say goodbye must not send it again.
            with contextlib.suppress(OSError):
                server.quit()
    except smtplib.SMTPRecipientsRefused as error:
        code, text = error.recipients[notice.receiver]
        raise DeliveryError(_answer(code, text), is_final=code >= 500) from None
    except smtplib.SMTPResponseException as error:
        raise DeliveryError(_answer(error.smtp_code, error.smtp_error)) from None
    except smtplib.SMTPNotSupportedError:
        needs = "STARTTLS or the login that notify.mail asks for"
        raise DeliveryError(f"the mail server does not offer {needs}") from None
    except OSError as error:
        # smtplib wraps the error of a read, such as a timeout.
        cause = error.__context__ if isinstance(error, smtplib.SMTPException) else None
        raise DeliveryError(f"the mail server failed: {cause_of(cause or error)}") from None


def _password(path: Path) -> str:
    try:
        password = decode(path.read_bytes()).strip("\r\n")
    except (OSError, UnicodeError):
        raise DeliveryError("the scheduler cannot read notify.mail.password_file") from None
    if not password.isascii():
        raise DeliveryError("the password in notify.mail.password_file must be ASCII")
    return password


def _connect(config: Mail) -> smtplib.SMTP:
    host, port = split_address(config.server)
    if config.tls == "implicit":
        return smtplib.SMTP_SSL(host, port, timeout=TIMEOUT_S, context=ssl.create_default_context())
    return smtplib.SMTP(host, port, timeout=TIMEOUT_S)


def _message(config: Mail, notice: Notice, page: str) -> MIMEText:
    """Build the mail. `EmailMessage` would decode a job's name such as `=?utf-8?q?=0A?=`."""
    content = notice.content
    lines = map(printable, wording.body(content, page).split("\n"))
    message = MIMEText("\n".join(lines), "plain", "utf-8")
    subject = f"[yarn-gpu] {wording.headline(content, content.name)}"
    is_plain = subject.isascii() and subject.isprintable() and "=?" not in subject
    message["Subject"] = Header(subject, "ascii" if is_plain else "utf-8", header_name="Subject")  # type: ignore[assignment]
    message["From"], message["To"] = config.sender, notice.receiver
    message["Date"] = formatdate(localtime=True)
    # A repeat has the same id, so that a mailbox can drop it.
    message["Message-ID"] = f"<{notice.id}@{config.sender.partition('@')[2]}>"
    message["Auto-Submitted"] = "auto-generated"
    return message


def _answer(code: int, text: bytes | str) -> str:
    text = text.decode(errors="replace") if isinstance(text, bytes) else text
    return f"the mail server answered {code} {printable(text[:200])}".rstrip(". ")
