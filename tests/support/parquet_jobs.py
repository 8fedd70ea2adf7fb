"""Parquet as Spark writes it, and a script that reads it in place in all the usual ways."""

from harness import ROOT, need

PYTHON = ROOT / ".venv/datasets/bin/python"
READ = """
    import multiprocessing, os, sys
    # Otherwise `datasets` reports each load to its makers.
    os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
    import datasets, pandas, pyarrow.dataset, pyarrow.fs, pyarrow.parquet as pq

    def streamed(pattern):
        rows = datasets.load_dataset("parquet", data_files=pattern, split="train", streaming=True)
        return sum(row["n"] for row in rows)

    url = sys.argv[1]
    table = pq.read_table(url)
    print("got table", sum(table["n"].to_pylist()), sorted(set(table["day"].to_pylist())))
    days = pyarrow.dataset.dataset(url, partitioning="hive")
    print("got partition", days.count_rows(filter=pyarrow.dataset.field("day") == "b:2"))
    print("got pandas", pandas.read_parquet(url)["n"].sum())
    path = pyarrow.fs.FileSystem.from_uri(url)[1]
    print("got client", len(pq.read_table(path, filesystem=pyarrow.fs.HadoopFileSystem("default"))))
    print("got streamed", streamed(f"{url}/day=*/part-?.snappy.parquet"))
    whole = datasets.load_dataset("parquet", data_files=f"{url}/**/*.parquet", cache_dir="../cache")
    print("got loaded", sum(whole["train"]["n"]))
    # As the workers of a data loader do, just after their parent has read from HDFS. A child that
    # took over its parent's connection would hang for the 60 s of Hadoop's socket timeout.
    with multiprocessing.get_context("fork").Pool(1) as pool:
        print("got forked", pool.apply_async(streamed, [f"{url}/*/*.parquet"]).get(55))
"""
GOT = [
    "got table 21 ['a', 'b:2']",
    "got partition 2",
    "got pandas 21",
    "got client 6",
    "got streamed 21",
    "got loaded 21",
    "got forked 21",
]


def spark_files():
    """By path: two partitions, with the marker and the checksum files that Spark leaves."""
    need(PYTHON.exists(), "`scripts/setup all`")
    import pyarrow as pa
    import pyarrow.parquet as pq

    files = {"_SUCCESS": b"", "._SUCCESS.crc": b"crc\0"}
    for folder, number, values in (
        ("day=a", 0, [1, 2]),
        ("day=a", 1, [3, 4]),
        ("day=b%3A2", 0, [5, 6]),
    ):
        pq.write_table(pa.table({"n": values}), out := pa.BufferOutputStream())
        files[f"{folder}/part-{number}.snappy.parquet"] = out.getvalue().to_pybytes()
        files[f"{folder}/.part-{number}.snappy.parquet.crc"] = b"crc\0"
    return files


def got(cluster, job):
    return [line for line in cluster.lines(job) if line.startswith("got ")]
