import math

import pytest

from yarn_gpu.base.yamlfile.fields import fields_by_key, shape_of
from yarn_gpu.errors import BadInputError
from yarn_gpu_scheduler.backends.described import described
from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.config.loading import load_config
from yarn_gpu_scheduler.core.model.events import NodeReport
from yarn_gpu_scheduler.core.model.resources import NOTHING
from yarn_gpu_scheduler.core.model.settings import QueueLimits


@pytest.fixture
def load(tmp_path):
    def call(text):
        path = tmp_path / "scheduler.yaml"
        path.write_text(f"state_dir: state\nlisten: 127.0.0.1:0\njob_root: jobs\n{text}\n")
        return load_config(path)

    return call


def test_a_queue_has_its_limits(load):
    keys = "guaranteed_gpus: 4, max_gpus: 8, max_gpus_per_user: 2, node_label: old, stop_any: true"
    assert load(f"queues: {{a: {{{keys}}}}}").queues["a"].limits == QueueLimits(
        4, 8, 2, "old", True
    )


@pytest.mark.parametrize(
    ("text", "value"),
    [("", None), ("90m", 5400), ("0s", 0), ("Strict", "strict"), ("never", math.inf)],
)
def test_reserve_after_is_a_duration_or_a_word(load, text, value):
    assert load(f"reserve_after: {text}").reserve_after_s == value


def test_a_later_pattern_overrides_an_earlier(load):
    config = load(
        'nodes: {"gpu-*": {gpu_model: A100, gpu_memory: 40G}, gpu-2.lan: {gpu_memory: 80G}}'
    )
    names = ("gpu-1.lan", "gpu-2.lan:8041", "cpu-1")
    nodes = [described(NodeReport(name, NOTHING, rack="/r"), config.nodes) for name in names]
    assert [(node.gpu_model, node.gpu_memory_mib, node.rack) for node in nodes] == [
        ("A100", 40960, "/r"),
        ("A100", 81920, "/r"),
        ("", 0, "/r"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("reserve_after: soon", "reserve_after: .* not a duration.* strict or never"),
        ("reserve_after: 60", "reserve_after: .* has no unit"),
        ("queues: {a: {max_time_limit: 9999999d}}", "max_time_limit: must be at most 3650d"),
        ("queues: {a: {default_time_limit: 3651d}}", "default_time_limit: must be at most 3650d"),
        ("queues: {a: {max_gpus: -1}}", "queues.a.max_gpus: must be at least 0"),
        ("queues: {a: {guaranteed_gpus: 3, max_gpus: 2}}", "must be at most max_gpus, 2"),
        ("queues: {a: {node_label: a b}}", "is not a YARN node label"),
        ("nodes: {n1: {label: old}}", "racks and labels are YARN's"),
    ],
)
def test_a_wrong_setting_is_named(load, text, message):
    with pytest.raises(BadInputError, match=message):
        load(text)


def with_each_key(struct):
    """Yield a line of YAML for each key of a struct, at any depth, with VALUE as its value."""
    for key, field in fields_by_key(struct).items():
        shape = shape_of(field.type)
        yield f"{key}: VALUE"
        if shape.struct:
            yield from (f"{key}: {{{inner}}}" for inner in with_each_key(shape.struct))
        elif shape.entry:
            yield from (f"{key}: {{VALUE: 1}}", f"{key}: {{a: VALUE}}")
        elif shape.sequence:
            yield f"{key}: [VALUE]"


@pytest.mark.parametrize(
    "value",
    [
        "postgresql://me:hunter2@db/jobs",
        "postgresql://me:hunter2,and #more@db/jobs",
        "host=db password=hunter2",
        "smtps://me:hunter2@mail:465",
        "me:hunter2@mail:587",
    ],
)
def test_a_password_in_the_wrong_place_is_refused_and_not_shown(tmp_path, value):
    path = tmp_path / "scheduler.yaml"
    for line in ("VALUE", "VALUE: 1", "VALUE: 1\nVALUE: 2", *with_each_key(Config)):
        path.write_text(line.replace("VALUE", value))
        with pytest.raises(BadInputError) as refusal:
            load_config(path)
        assert "hunter2" not in str(refusal.value), line


def test_the_refusal_of_a_password_names_its_key(load):
    with pytest.raises(BadInputError, match=r":4: advertise: looks like a password"):
        load("advertise: postgresql://me:hunter2@db/jobs")


@pytest.mark.parametrize(
    "root", ["hdfs://nn:8020/user/a@B", "hdfs://[::1]:8020/a@B", "abfs://box@account/a", "/a:b@c"]
)
def test_an_at_sign_alone_is_no_password(load, root):
    assert load(f"checkpoint_roots: ['{root}']").checkpoint_roots == (root,)
