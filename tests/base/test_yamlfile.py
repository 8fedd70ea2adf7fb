import json
from typing import Annotated, Literal

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from yarn_gpu.base import yamlfile
from yarn_gpu.base.yamlfile import Seconds, SizeMib
from yarn_gpu.errors import BadInputError


class Queue(msgspec.Struct, frozen=True):
    weight: float = 1.0
    memory_mib: SizeMib | None = None
    grace_s: Seconds = 60.0

    def __post_init__(self):
        if self.grace_s > 3600:
            raise ValueError("grace_s is over an hour")


class Config(msgspec.Struct, frozen=True):
    title: str = ""
    port: Annotated[int, msgspec.Meta(le=65535)] = 0
    tls: bool = False
    policy: Literal["fifo", "gpu-fifo"] = "fifo"
    labels: dict[str, str] = {}
    admins: tuple[str, ...] = ()
    queues: dict[str, Queue] = {}
    spares: list[Queue] = []
    fallback: Queue | None = None


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(content, *overrides):
        data = content if isinstance(content, bytes) else content.encode()
        (tmp_path / "c.yaml").write_bytes(data)
        return yamlfile.load("c.yaml", Config, overrides)

    return load


@pytest.mark.parametrize(
    "text",
    ["1e-3", "no", "3.10", "007", "2:00:00", "0x1F", "1_000", "null", "~", "2024-01-02", "="],
)
def test_text_stays_as_written(load, text):
    config = load(f"admins: [{text}]\nlabels:\n  {text}: {text}")
    assert config == Config(admins=(text,), labels={text: text})


def test_the_type_gives_the_meaning(load):
    config = load(
        "port: 010\ntls: Yes\npolicy: GPU-FIFO\nlabels:\nfallback: null\n"
        "queues: {a: {weight: 1e-3, memory: 2 gb, grace: 0:01:30}}\nspares: [{memory: ~}]"
    )
    queues = {"a": Queue(weight=0.001, memory_mib=2048, grace_s=90)}
    assert config == Config(port=10, tls=True, policy="gpu-fifo", queues=queues, spares=[Queue()])
    assert load(json.dumps(yamlfile.to_dict(config))) == config


def test_anchors_and_merges(load):
    config = load(
        "queues:\n  a: &a {weight: 2, grace: 5s}\n  b: &b {weight: 3, memory: 1G}\n"
        "  c: {grace: 6s, <<: [*a, *b]}\n  d: *a",
        "queues.d.weight=9",
    )
    assert config.queues["c"] == Queue(weight=2, memory_mib=1024, grace_s=6)
    assert (config.queues["a"].weight, config.queues["d"].weight) == (2, 9)


TEXT = "title: |\n  café 😀\n  two\nport: 1\n"


@pytest.mark.parametrize(
    "content",
    [
        *[TEXT.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32")],
        ("\ufeff" + TEXT).encode("utf-16-be"),
        TEXT.encode("utf-16-le"),
        json.dumps({"title": "café 😀\ntwo\n", "port": 1}, indent="\t"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.replace("port: 1", "port:\t1\t# tabs"),
        f"---\n{TEXT}---\n",
        json.dumps({"title": "café 😀\ntwo\n", "port": 1}),
        json.dumps({"title": "café 😀\ntwo\n", "port": 1}, indent="\t", ensure_ascii=False),
    ],
)
def test_however_it_was_saved(load, content):
    assert load(content) == Config(title="café 😀\ntwo\n", port=1)


def test_tabs_and_question_marks_stay_in_values(load):
    config = load("title: a\tb\t\nadmins: [http://a/b?c=1,\tc\td, '\\ud83d\\ude00']")
    assert config == Config(title="a\tb", admins=("http://a/b?c=1", "c\td", "\\ud83d\\ude00"))


ALIAS_BOMB = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(9))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("tls: no\nport: 1\nport: 2", "c.yaml:3: port: duplicate key, first at c.yaml:2"),
        ("\nprot: 1", "c.yaml:2: prot: unknown key; did you mean 'port'?"),
        ("weight: 1", "c.yaml:1: weight: unknown key; did you mean 'fallback.weight'?"),
        ("fallback:\n  tls: no", "c.yaml:2: fallback.tls: unknown key; did you mean 'tls' at the"),
        ("fallback: {grace_s: 5}", "c.yaml:1: fallback.grace_s: unknown key; did you mean 'fall"),
        ("fallback.weight: 2", "c.yaml:1: fallback.weight: unknown key; write it as 'fallback: {"),
        ("zzz: 1", "c.yaml:1: zzz: unknown key; the keys here are title, port, tls"),
        ("port: 1.5", "c.yaml:1: port: expected a whole number, not '1.5'"),
        ("port: 70000", "c.yaml:1: port: Expected `int` <= 65535"),
        (
            "title: null",
            'c.yaml:1: title: has no value; give one or remove the key, or write "null"',
        ),
        ("port:", "c.yaml:1: port: has no value"),
        ("tls: 2", "c.yaml:1: tls: expected true or false, not '2'"),
        ("policy: fifi", "c.yaml:1: policy: expected one of fifo, gpu-fifo, not 'fifi'; did you"),
        ("title: [a]", "c.yaml:1: title: expected text, not a list; put quotes around it"),
        ("admins: ann", "c.yaml:1: admins: expected a list such as [a, b], not text"),
        ("port:1", "c.yaml:1: expected a mapping"),
        ("spares:\n- {}\n- weight: .nan", "c.yaml:3: spares[1].weight: expected a number"),
        ("fallback:\n  memory: 32", "c.yaml:2: fallback.memory: '32' has no unit"),
        ("queues:\n  a:\n    grace: 2h", "c.yaml:3: queues.a.grace: grace_s is over an hour"),
        ("title: ! grep x", "c.yaml:1: title: the tag '!' is not supported"),
        ("title: *x", "c.yaml:1: title: no anchor &x is defined above"),
        ("admins: &a [*a]", "c.yaml:1: admins[0]: no anchor &a is defined above"),
        ("title: &x y\nlabels: {<<: *x}", "c.yaml:2: labels: << takes a mapping"),
        ("port: 1\n---\nport: 2", "c.yaml:3: a second document starts here"),
        ("port: 1\ntitle: café".encode("latin-1"), "c.yaml:2: byte 0xE9 is not UTF-8"),
        (b"\xef\xbb\xbfport: 1\ntitle: caf\xe9", "c.yaml:2: byte 0xE9 is not UTF-8"),
        ("port: 1\0", "c.yaml:1: control character U+0000"),
        ("labels:\n\xa0\xa0a: b", "c.yaml:2: U+00A0 is not a plain space"),
        pytest.param(
            "a: " + "[" * 40 + "]" * 40, "c.yaml:1: nested more than 32 levels", id="deep"
        ),
        pytest.param(ALIAS_BOMB, "c.yaml:6: over 50000 keys and values", id="aliases"),
        pytest.param("#" * (2**20 + 1), "c.yaml: the file is over the limit of 1 MiB", id="large"),
    ],
)
def test_an_error_names_file_line_and_key(load, content, message):
    with pytest.raises(BadInputError) as error:
        load(content)
    assert str(error.value).startswith(message)


@pytest.mark.parametrize(
    ("content", "line", "fix"),
    [
        ("labels:\n\ta: b", 2, "indent with spaces, not tabs"),
        ("labels:\n  a: b\n\tc: d", 3, "indent with spaces, not tabs"),
        ("port: 1\ntitle: 'open\ntls: no\n", 2, "each quote and bracket is closed"),
        ("admins: [a, ${params.b}]", 1, "put quotes around a value that has"),
        ("admins: [a,\n  ${params.b}]", 2, "put quotes around a value that has"),
        ("```yaml\nport: 1\n```", 1, "remove the Markdown fence"),
        ('// note\n{"port": 1}', 2, "start comments with #"),
        ("port: 1\ntitle: a: b", 2, "quote a whole value that has ': '"),
        ("port: 1\ntls:no\ntitle: a", 2, "with a space after the colon"),
        ('title: "C:\\data"', 1, "single quotes"),
    ],
)
def test_a_syntax_error_gives_the_fix(load, content, line, fix):
    with pytest.raises(BadInputError, match=f"^c.yaml:{line}: not valid YAML .*{fix}"):
        load(content)


def test_a_missing_file(tmp_path):
    with pytest.raises(BadInputError, match=r"cannot read .*gone\.yaml: No such file"):
        yamlfile.load(tmp_path / "gone.yaml", Config)


def test_overrides(load):
    config = load(
        "port: not a number\nlabels: {a: b}\nfallback: {weight: 2}",
        *["port=1", "port=2.0", "title= 'a=b' # [c]: ", "labels.x.y=", "labels.n=null"],
        *["admins=[ann, 007]", "queues.a.grace=1m30s", "fallback=null"],
    )
    assert config == Config(
        title=" 'a=b' # [c]: ",
        port=2,
        labels={"a": "b", "x.y": "", "n": "null"},
        admins=("ann", "007"),
        queues={"a": Queue(grace_s=90)},
    )


@pytest.mark.parametrize(
    ("override", "problem"),
    [
        ("port", "expected KEY=VALUE"),
        ("prot=1", "prot: unknown key; did you mean 'port'?"),
        ("port=x", "port: expected a whole number"),
        ("port.a=1", "port: has no keys inside it"),
        ("admins=[a", "not valid YAML"),
        ("fallback.grace=2h", "fallback.grace: grace_s is over an hour"),
    ],
)
def test_an_error_names_the_override(load, override, problem):
    with pytest.raises(BadInputError) as error:
        load("fallback: {weight: 2}", override)
    assert str(error.value).startswith(f"--set {override}: {problem}")


def test_any_file_loads_or_is_refused_plainly(load):
    parts = [
        *"\n\t :-[]{},\"'#|>?!%\\",
        "title: ",
        "labels:",
        "admins",
        "&a ",
        "*a",
        "<<",
        "\\ud800",
    ]
    texts = st.lists(st.sampled_from(parts) | st.characters(codec="utf-8")).map("".join)

    @settings(max_examples=300, derandomize=True, database=None, deadline=None)
    @given(texts)
    def check(text):
        for arguments in [(text,), ("", f"admins={text}"), ("", text)]:
            try:
                outcome = repr(load(*arguments))
            except BadInputError as error:
                outcome = str(error)
            assert outcome.startswith(("Config(", "c.yaml:", "--set "))

    check()


@pytest.mark.parametrize(
    ("content", "ending"),
    [
        (f"? {'k' * 2000}\n: 1", "a key is over 1024 characters long"),
        (f"port: {'1' * 900_000}x", "1x'"),
    ],
    ids=["key", "value"],
)
def test_long_text_gives_a_short_message(load, content, ending):
    with pytest.raises(BadInputError) as refused:
        load(content)
    assert str(refused.value).endswith(ending)
    assert len(str(refused.value)) < 2000
