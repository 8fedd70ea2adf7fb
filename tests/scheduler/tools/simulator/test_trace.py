# ruff: noqa: E501
import pytest

from yarn_gpu.errors import BadInputError
from yarn_gpu_scheduler.tools.simulator.engine import TraceJob
from yarn_gpu_scheduler.tools.simulator.trace import read_trace

PLAIN = """\
job,submit_s,duration_s,gpus,user,queue,time_limit_s
a,0,97.5,1,zoë,vision,3600
b,1200,15801,16,bob,speech,
"""
JOBS = [
    TraceJob("a", 0, 97.5, 1, "zoë", "vision", 3600),
    TraceJob("b", 1200, 15801, 16, "bob", "speech", None),
]
HEADER = "job,submit_s,duration_s,gpus\n"
SEMICOLONS = PLAIN.replace(",", ";")
SACCT = """\
JobID|JobName|User|Partition|Submit|Start|Elapsed|Timelimit|AllocTRES|State
101|"bert big|ann|gpu|2024-03-01T10:00:00|2024-03-01T10:00:05|1-02:00:00|2-00:00:00|cpu=8,gres/gpu:a100=8,gres/gpu=8,gres/gpumem=80G|COMPLETED
101.batch|batch|||2024-03-01T10:00:05|2024-03-01T10:00:05|1-02:00:00||cpu=8,gres/gpu=8|COMPLETED
102_1|a|b "c"|bob|gpu|2024-03-01T10:01:00|2024-03-01T10:01:00|00:00:00|Partition_Limit|cpu=1,gres/gpu:v100=1,gres/gpu:a100_1g.5gb=2|FAILED
102_[2-9]|x|bob|gpu,old|2024-03-01T10:01:00|Unknown|00:00:00|Partition_Limit||PENDING
103|two
lines"|cy|old|2024-03-01T10:02:00|2024-03-01T10:02:00|05:30|UNLIMITED|cpu=1,gres/gpu=2|REQUEUED
103|y"|cy|old|2024-03-01T10:09:00|2024-03-01T10:09:00|00:01:00|30:00|cpu=1,gres/gpu=2|CANCELLED by 1000
104|sort|cy|cpu|2024-03-01T10:09:00|2024-03-01T10:09:00|00:01:00|30:00|cpu=1,mem=2G|RUNNING
"""
MARCH_S = 1709287200
SACCT_JOBS = [
    TraceJob("101", MARCH_S, 93600, 8, "ann", "gpu", 172800),
    TraceJob("102_1", MARCH_S + 60, 0, 3, "bob", "gpu", None),
    TraceJob("103", MARCH_S + 120, 330, 2, "cy", "old", None),
    TraceJob("103#2", MARCH_S + 540, 60, 2, "cy", "old", 1800),
]


@pytest.fixture
def read(tmp_path):
    def call(content):
        path = tmp_path / "trace.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace(path)

    return call


SAVED = {
    "plain": PLAIN,
    "byte order mark": PLAIN.encode("utf-8-sig"),
    "UTF-16 with tabs": PLAIN.replace(",", "\t").encode("utf-16"),
    "UTF-16 with no mark": PLAIN.encode("utf-16-be"),
    "Windows": PLAIN.replace("\n", "\r\n").encode("cp1252"),
    "old Mac": PLAIN.replace("\n", "\r"),
    "separator hint": "sep=;\n" + SEMICOLONS,
    "title": 'The "big" cluster, by job,,\n\n' + PLAIN,
    "blank rows": PLAIN.replace("\n", "\n,,,\n\n"),
    "empty columns": "".join(f",{line},,\n" for line in PLAIN.splitlines()),
    "header as typed": PLAIN.replace("job,", " Job ,").replace("time_limit_s", "Time limit (s)"),
    "joined files": PLAIN.replace("b,1200", PLAIN.splitlines()[0] + "\nb,1200"),
    "total": PLAIN + "Total,1200,15898.5,17\n",
    "decimal commas": SEMICOLONS.replace("97.5", "97,5").replace("15801", "15.801"),
    "grouped by commas": PLAIN.replace("15801", '"15,801"'),
    "grouped by spaces": PLAIN.replace("15801", "15\u202f801"),
    "numbers reformatted": PLAIN.replace("1200", "1.2E+03").replace(",16,", ",16.00,"),
    "clock times": PLAIN.replace("3600", "1:00:00"),
    "padded quotes": PLAIN.replace(",bob,", ', "bob" ,'),
    "no limit in words": PLAIN.replace("speech,", "speech,UNLIMITED"),
}


@pytest.mark.parametrize("how", SAVED)
def test_however_it_was_saved_it_holds_the_same_jobs(read, how):
    assert read(SAVED[how]) == JOBS


@pytest.mark.parametrize(
    ("delimiter", "cells", "values"),
    [
        (",", ["1.234", "5"], [1.234, 5]),
        (",", ['"1,234"', '"1,234,567"'], [1234, 1234567]),
        (",", ['"3,600"', "97"], [3600, 97]),
        (";", ["1,234", "0,5"], [1.234, 0.5]),
        (";", ["1.234", "0.5"], [1.234, 0.5]),
        (";", ["3.600", "97"], [3600, 97]),
    ],
)
def test_the_rest_of_the_file_settles_a_doubtful_number(read, delimiter, cells, values):
    rows = [HEADER.strip().split(","), *([f"j{i}", "0", c, "1"] for i, c in enumerate(cells))]
    jobs = read("\n".join(map(delimiter.join, rows)))
    assert [job.duration_s for job in jobs] == values


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "trace.csv is empty"),
        (HEADER, "has a header but no jobs"),
        ("1,0,5,1\n", "has no header. It needs a header with the columns job, submit_s"),
        ("job,submit,duration_s,gpus\n", "line 1: there is no column submit_s. If submit is"),
        ("job,submit_s,duration_s,gpus,GPUs\n", "two columns are named gpus"),
        ("job,submit_s,duration_s,gpus,TimeLimit\na,0,5,1,60\n", "Name it time_limit_s"),
        (HEADER + 'a,0,"1,234",1\n', "line 2: duration_s is '1,234', which could be 1.234 or 1234"),
        (HEADER + "a,0,1,234,1\n", "line 2: it has 5 cells, but the header has 4"),
        (HEADER + "\na,0,nan,1\n", "line 3: duration_s is 'nan'. Write a number of seconds"),
        (HEADER + "a,2020-09-01,5,1\n", "submit_s is '2020-09-01'"),
        (HEADER + "a,1600000000000,5,1\n", "too large. Check its unit"),
        (HEADER + "a,0,-5,1\n", "duration_s is '-5'. Write 0 or more"),
        (HEADER + "a,0,5,0.5\n", "gpus is '0.5'. Write a whole number"),
        (HEADER + "a,0,5\n", "line 2: gpus is empty"),
        (HEADER + "a,0,5,1\na,1,5,1\n", "line 3: job 'a' is on line 2 too"),
        (HEADER + '"a,0,5,1\nb,1,5,1\n', "line 2: it is not valid CSV"),
        (HEADER + '"a,0,5,1\nb,1,5,1\nc",1,5,1\n', "line 2: it is not valid CSV (a quote joins it"),
        (
            "JobID|JobName|State\n1|a|FAILED\n",
            "not Submit, Elapsed, AllocTRES. Export it with `sacct",
        ),
        (SACCT.replace("2024-03-01T10:00:00", "03/01/24 10:00"), "line 2: submit is '03/01/24"),
        (SACCT.replace("gres/gpu", "gres/fpga"), "has no job that ran on a GPU"),
        (SACCT.replace("gpu=8", "gpu=8.0"), "line 2: alloctres is"),
        (b"PK\x03\x04\x14\x00", "Save the sheet as CSV"),
        (b"\x7fELF\x02\x00\x00", "is not text"),
    ],
)
def test_a_bad_trace_is_refused_with_the_place_and_the_fix(read, content, message):
    with pytest.raises(BadInputError) as refusal:
        read(content)
    assert message in str(refusal.value)


def test_the_output_of_sacct_loads_whole_and_says_what_cannot_be_replayed(tmp_path):
    (path := tmp_path / "jobs.psv").write_text(SACCT)
    notes = []
    assert read_trace(path, notes.append) == SACCT_JOBS
    assert notes == ["Left out 1 job that never started and 1 job with no GPU."]


@pytest.mark.parametrize(
    "content",
    [
        "JobIDRaw|Submit|ElapsedRaw|TimelimitRaw|ReqTRES|\n7|1709287200|90|5|cpu=1,gres/gpu=4|\n",
        "JobID|Submit|Start|End|Timelimit|AllocGRES\n"
        "7|2024-03-01T10:00:00|2024-03-01T11:00:00|2024-03-01T11:01:30|00:05:00|gpu:v100:4\n",
        "JobID|Submit|Elapsed|Timelimit|ReqGRES|NNodes\n7|2024-03-01T11:00:00+01:00|01:30|05:00|gpu:2|2\n",
        'JobID,Submit,Elapsed,Timelimit,AllocTRES\n7,2024-03-01 10:00:00,0:01:30,0:05:00,"cpu=1,gres/gpu=4"\n',
        "job|submit_s|duration_s|time_limit_s|gpus\n7|2024-03-01T10:00:00|00:01:30|0-00:05:00|4\n",
    ],
)
def test_each_of_saccts_ways_to_say_a_thing_gives_the_same_job(read, content):
    assert read(content) == [TraceJob("7", MARCH_S, 90, 4, time_limit_s=300)]


@pytest.mark.parametrize("delimiter", "|\t")
def test_a_quote_in_a_name_joins_no_rows(read, delimiter):
    rows = ['"bert big|0|6|8|Partition_Limit', '"x"|5|6|8|', 'y"|5|6|8|', '"a|b"|5|6|8|']
    text = "\n".join(["job|submit_s|duration_s|gpus|time_limit_s", *rows])
    names = [job.name for job in read(text.replace("|", delimiter))]
    assert names == ['"bert big', "x", 'y"', f"a{delimiter}b"]
