"""The light reader of the ResourceManager's lists agrees with the plain one."""

import json

import pytest

from yarn_gpu_scheduler.hadoop.listings import Listing
from yarn_gpu_scheduler.hadoop.replies import MISSHAPEN, listed

APPS = Listing("apps", "app", "id queue")
APP = {"id": "a", "queue": None}


@pytest.mark.parametrize(
    "inner", [None, {}, {"app": None}, {"app": []}, {"app": APP}, {"app": [APP, {"id": "b"}] * 50}]
)
def test_each_shape_of_a_list(inner):
    reply = {"apps": inner}
    assert list(APPS.entries(json.dumps(reply).encode())) == listed(reply, "apps", "app")


def test_only_the_wanted_keys_are_read():
    body = json.dumps({"apps": {"app": [APP | {"timeouts": {"id": 1}}]}}).encode()
    assert list(APPS.entries(body)) == [APP]


@pytest.mark.parametrize("body", [b"", b"<html>", b"[]", b'{"apps": 1}', b'{"apps":{"app":[1]}}'])
def test_anything_else_is_misshapen(body):
    with pytest.raises(MISSHAPEN):
        list(APPS.entries(body))


def test_text_that_is_no_unicode_hides_no_application():
    """Java cuts diagnostics anywhere, in the middle of a surrogate pair too."""
    reply = {"apps": {"app": [APP | {"diagnostics": "\ud83d cut"}, APP]}}
    assert [app["id"] for app in APPS.entries(json.dumps(reply).encode())] == ["a", "a"]
