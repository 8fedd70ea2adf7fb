"""What a job file and the operator's list accept as a receiver."""

import msgspec
import pytest
import yaml
from people import refused

from yarn_gpu import JobSpec, Notify, load_spec
from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu_scheduler.config import notify as config
from yarn_gpu_scheduler.notify.receivers import admit_receivers

ALLOWED = config.Notify(
    mail=config.Mail(server="mail.test:25", sender="gpu@a.test", domains=("A.test",)),
    webhooks=("https://chat.test/hooks", "http://ci.test:8080/team-secret/"),
)


def admitted(allowed=ALLOWED, task=None, **notify):
    task = task or Task()
    task.spec.CopyFrom(JobSpec(command="true", notify=Notify(**notify)).to_proto())
    admit_receivers(allowed, task)
    return task


@pytest.mark.parametrize(
    "url",
    [
        "https://chat.test/hooks",
        "HTTPS://Chat.Test:443/hooks/a.b/c%20d@e?next=/../x&ids[]=1",
        "http://ci.test:8080/team-secret/x",
    ],
)
def test_a_url_at_or_below_an_entry_is_taken_and_hidden(url):
    task = admitted(webhook=url)
    assert task.webhook_url == url
    assert task.spec.notify.webhook in ("https://chat.test/***", "http://ci.test:8080/***")


@pytest.mark.parametrize(
    "url",
    [
        "http://chat.test/hooks/s3cret",
        "https://chat.test:444/hooks/s3cret",
        "https://chat.test.other.test/hooks/s3cret",
        "https://chat.test/hooks-s3cret",
        "https://chat.test/?/hooks/s3cret",
        "https://chat.test//hooks/s3cret",
        "https://chat.test@other.test/hooks/s3cret",
        "https://chat.test\\@other.test/hooks/s3cret",
        "https://other.test#@chat.test/hooks/s3cret",
        "https://chat.test/hooks/../s3cret",
        "https://chat.test/hooks/s3cret/..",
        "https://chat.test/hooks/%2e%2E/s3cret",
        "https://chat.test/hooks/%252e%252e%252fs3cret",
        "https://chat.test/hooks/..;/s3cret",
        "https://chat.test/hooks/..%20/s3cret",
        "https://chat.test/hooks/..%5cs3cret",
        "https://chat.test/hooks/%c0%ae%c0%ae/s3cret",
        "https://chat.test/hooks/.%09./s3cret",
        "https://chat.test/hooks/s3cret\n",
        "https://chat.test/hooks/s3cret HTTP/1.1",
        "https://chat\u3002test/hooks/s3cret",
        "file:///hooks/s3cret",
        "https://chat.test/***",
    ],
)
def test_any_other_url_is_refused_without_being_quoted(url):
    with pytest.raises(YarnGpuError, match="webhook: ") as caught:
        admitted(webhook=url)
    assert "s3cret" not in str(caught.value)
    assert "team-secret" not in str(caught.value)


def test_the_hidden_form_keeps_the_url_and_its_absence_drops_it():
    task = admitted(webhook="https://chat.test/hooks/a")
    assert admitted(task=task, webhook=task.spec.notify.webhook).webhook_url.endswith("/hooks/a")
    assert not admitted(task=task, email="me@a.TEST").webhook_url


def test_by_default_nothing_is_allowed():
    with refused("RECEIVER_NOT_ALLOWED", "has no mail server"):
        admitted(config.Notify(), email="me@a.test")
    with refused("RECEIVER_NOT_ALLOWED", "calls no webhooks"):
        admitted(config.Notify(), webhook="https://chat.test/hooks/a")
    with refused("RECEIVER_NOT_ALLOWED", r"Use an address at: a\.test"):
        admitted(email=("me@a.test", "me@b.a.test"))


@pytest.mark.parametrize(
    "address",
    ["me", "a@a.test, b@a.test", "a@a.test\nBcc: b@b.test", "Me <a@a.test>", "b%b.test@a.test", ""],
)
def test_an_address_is_one_plain_address(address):
    with pytest.raises(BadInputError, match="is not one plain address"):
        Notify(email=address)


def test_the_key_on_survives_yaml_1_1(tmp_path):
    text = "command: train\nnotify: {on: [failed, SUCCEEDED], email: me@a.test}\n"
    for each in (text, yaml.safe_dump(yaml.safe_load(text))):
        (path := tmp_path / "job.yaml").write_text(each)
        assert load_spec(path).notify == Notify(on=("FAILED", "SUCCEEDED"), email="me@a.test")
    assert load_spec(path, ["notify.on=CANCELLED"]).notify.on == ("CANCELLED",)
    assert load_spec(path, ["notify=null"]).notify is None
    with pytest.raises(BadInputError, match="notify: "):
        JobSpec(**yaml.safe_load(text))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("{on: [END], email: me@a.test}", "notify.on: must list one or more of SUCCEEDED"),
        ("{on: [], email: me@a.test}", "notify.on: must list"),
        ("{on: FAILED}", "notify: names nobody to tell"),
    ],
)
def test_a_notify_that_would_tell_nobody_is_refused(tmp_path, text, said):
    (path := tmp_path / "job.yaml").write_text(f"command: train\nnotify: {text}\n")
    with pytest.raises(BadInputError, match=f"job.yaml:2: {said}"):
        load_spec(path)


def test_the_operators_mistakes_are_refused():
    mail = {"server": "mail.test:25", "sender": "gpu@a.test"}
    assert config.Mail(**mail).tls == "starttls"
    for section, said in [
        ({"webhooks": ["https://chat.test/*"]}, "no wildcard"),
        ({"webhooks": ["chat.test"]}, "must be https://HOST/PATH"),
        ({"mail": mail | {"server": "mail.test"}}, "must be HOST:PORT"),
        ({"mail": mail | {"user": "a"}}, "needs both"),
        ({"mail": mail | {"user": "a", "password_file": "b", "tls": "none"}}, "in the clear"),
    ]:
        with pytest.raises(BadInputError, match=said):
            msgspec.convert(section, config.Notify)
