"""The shapes in which the ResourceManager sends a list."""

import json

import pytest

from yarn_gpu_scheduler.hadoop.replies import SHAPE_ERRORS, entries

APP = {"id": "a", "queue": None}


def apps(inner):
    return list(entries(json.dumps({"apps": inner}).encode(), "apps", "app"))


@pytest.mark.parametrize("inner", [None, {}, {"app": None}, {"app": []}])
def test_each_shape_of_an_empty_list(inner):
    assert apps(inner) == []


def test_a_list_of_one_may_be_bare():
    assert apps({"app": APP}) == apps({"app": [APP]}) == [APP]


@pytest.mark.parametrize("body", [b"", b"<html>", b"[]", b'{"apps": 1}'])
def test_anything_else_is_misshapen(body):
    with pytest.raises(SHAPE_ERRORS):
        entries(body, "apps", "app")


def test_text_that_is_no_unicode_hides_no_application():
    """Java cuts diagnostics anywhere, in the middle of a surrogate pair too."""
    texts = ["\ud83d cut", "\ude00", "\U0001f600"]
    found = apps({"app": [APP | {"diagnostics": text} for text in texts]})
    assert [app["diagnostics"] for app in found] == ["\ufffd cut", "\ufffd", "\U0001f600"]
