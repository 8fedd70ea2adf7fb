"""Which receivers the operator allows, and how a webhook's URL is kept out of sight."""

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.spec.notify import parse_url
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu_scheduler.config.notify import Mail, Notify


def admit_receivers(config: Notify, task: Task) -> None:
    """Refuse a receiver that is not allowed, and move the webhook's URL out of the task's spec.

    The spec is shown to operators and stored in the job folder, so it keeps only the hidden form.
    A resume sends that form back, and it then stands for the URL that the task has.
    """
    notify = task.spec.notify
    for address in notify.email:
        mail_server_for(config, address)
    if not notify.webhook:
        task.webhook_url = ""
        return
    hidden = parse_url("notify.webhook", notify.webhook).hidden
    if notify.webhook != hidden:
        task.webhook_url = notify.webhook
    elif not task.webhook_url or parse_url("", task.webhook_url).hidden != hidden:
        raise _refusal(f"notify.webhook: {hidden} only stands for a URL. Give the whole one.")
    check_webhook(config, task.webhook_url)
    notify.webhook = hidden


def mail_server_for(config: Notify, address: str) -> Mail:
    if not config.mail:
        raise _refusal(
            "notify.email: this scheduler has no mail server. Remove the key, or ask an operator "
            "to set notify.mail in the scheduler's configuration."
        )
    domains = [domain.lower().removeprefix("@") for domain in config.mail.domains]
    if domains and address.partition("@")[2].lower() not in domains:
        raise _refusal(
            f"notify.email: this scheduler does not send mail to {address}. Use an address at: "
            f"{', '.join(domains)}."
        )
    return config.mail


def check_webhook(config: Notify, text: str) -> None:
    url = parse_url("notify.webhook", text)
    allowed = [parse_url("notify.webhooks", each) for each in config.webhooks]
    if any(map(url.is_under, allowed)):
        return
    # An entry's path may be another team's secret.
    origins = ", ".join(sorted({each.origin for each in allowed}))
    allows = f"only certain URLs at {origins}" if allowed else "no webhooks"
    raise _refusal(
        f"notify.webhook: this scheduler calls {allows}. Change or remove the key, or ask an "
        "operator to add your URL to notify.webhooks in the scheduler's configuration."
    )


def _refusal(message: str) -> YarnGpuError:
    return YarnGpuError(message, reason="RECEIVER_NOT_ALLOWED")
