"""What notices say, and what `status` says of those that have not arrived."""

from yarn_gpu.spec.notify import parse_url
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.state.notices import Content, Notice

_MAX_WARNINGS = 12


def headline(content: Content, name: str) -> str:
    """Return the notice's first line. `name` is the job's name, already escaped, or "" for none."""
    name = f" ({name})" if name else ""
    if content.event == "sweep":
        return f"Sweep {content.sweep_id}{name}: {content.state}"
    if content.event == "first_failure":
        return f"Sweep {content.sweep_id}{name}: job {content.job_id} FAILED"
    return f"Job {content.job_id}{name}: {content.state}"


def body(content: Content, page: str) -> str:
    target = content.job_id or content.sweep_id
    rows = {
        "Owner": content.owner,
        "Time": content.time,
        "Reason": content.reason,
        "Best job": content.best_job_id,
        "Status": f"yarn-gpu status {target}",
        "Output": content.job_id and f"yarn-gpu logs {target} --tail 50",
        "Dashboard": page,
    }
    table = "\n".join(f"{f'{label}:':11}{text}" for label, text in rows.items() if text)
    paragraphs = [headline(content, content.name), content.message, table]
    if content.event == "first_failure":
        paragraphs.append("The sweep has not ended. Its further failures are counted at its end.")
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def failure_warning(notice: Notice) -> str:
    shown = parse_url("", notice.receiver).hidden if notice.is_webhook else notice.receiver
    result = f"was given up at try {notice.tries}" if notice.is_given_up else "has not arrived yet"
    again = "" if notice.is_given_up else " It will be sent again."
    return f"The {notice.content.state} notice to {shown} {result}: {notice.error}.{again}"


def warnings_about(engine: Engine, job_or_sweep_id: str) -> list[str]:
    failed = [notice for notice in engine.notices.about(job_or_sweep_id) if notice.error]
    return [failure_warning(notice) for notice in failed[-_MAX_WARNINGS:]]
