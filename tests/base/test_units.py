import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from yarn_gpu.base.units import format_duration, format_size, parse_duration_s, parse_size_mib


@pytest.mark.parametrize(
    ("texts", "mib"),
    [
        (["32GiB", "32G", "32 gb", "32Gi", " 32\N{NO-BREAK SPACE}GB ", "32768m"], 32768),
        (["512Mi", ".5G", "536870912 bytes"], 512),
        (["1.5G"], 1536),
        (["1.1G"], 1127),
        (["1K", "1024KiB"], 1),
        (["2T"], 2097152),
    ],
)
def test_sizes(texts, mib):
    assert {parse_size_mib(text) for text in texts} == {mib}


@pytest.mark.parametrize(
    ("texts", "seconds"),
    [
        (["90s", "1.5m", "00:01:30", "90 Seconds"], 90),
        (["1h30m", "1h 30m", "1 hour, 30 minutes", "1 hr and 30 min", "90M"], 5400),
        (["2 hours", "02:00:00", "2:00:00"], 7200),
        (["3d", "72:00:00"], 259200),
        (["1-12:00:00", "1-12:00", "1d12h"], 129600),
        (["500ms", "0.5s"], 0.5),
        (["1.1h"], 3960),
    ],
)
def test_durations(texts, seconds):
    assert {parse_duration_s(text) for text in texts} == {seconds}


@pytest.mark.parametrize(
    ("parse", "text", "fix"),
    [
        (parse_size_mib, "32", "write 32GiB or 32MiB"),
        (parse_duration_s, "90", "write 90s, 90m or 90h"),
        (parse_duration_s, "30:00", "write 30h0m or 30m0s"),
        *[
            (parse_size_mib, text, "write it like 32GiB")
            for text in ["", "G", "-1G", "1,5G", "1,024MB", "8Gbit", "1e3M", "9" * 400 + "G"]
        ],
        *[
            (parse_duration_s, text, "write it like 90s")
            for text in ["", "1h30", "1h1h", "-5s", "1,5h", "1 month", "1-12", "inf", "1h,"]
        ],
    ],
)
def test_a_refusal_gives_the_fix(parse, text, fix):
    with pytest.raises(ValueError, match=fix):
        parse(text)


def test_formats():
    sizes = [format_size(mib) for mib in (0, 1000, 1536, 1537, 32768, 2**20)]
    assert sizes == ["0MiB", "1000MiB", "1.5GiB", "1537MiB", "32GiB", "1TiB"]
    durations = [format_duration(s) for s in (0, 0.5, 10, 59.9999, 5400, 86402.5, -90)]
    assert durations == ["0s", "500ms", "10s", "1m", "1h30m", "1d2.5s", "-1m30s"]


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(0, 2**38))
def test_what_is_formatted_reads_back_exactly(number):
    assert parse_size_mib(format_size(number)) == number
    assert parse_duration_s(format_duration(number / 1000)) == number / 1000
