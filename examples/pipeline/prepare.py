"""Puts made-up reviews on HDFS as partitioned Parquet, and a pretrained model beside them."""

import argparse
import itertools
import tempfile
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
from huggingface_hub import snapshot_download

MODEL_FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
THINGS = {
    "train": ["film", "meal", "hotel", "book", "concert", "journey", "lecture", "game"],
    "validation": ["play", "course"],
    "test": ["album", "holiday"],
}
# The label is the position in this list.
VERDICTS = [
    ["dull", "awful", "a waste of time", "worse than I feared", "boring"],
    ["great", "lovely", "well worth the money", "better than I hoped", "fun"],
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="an hdfs:// URL")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    args = parser.parse_args()

    rows = [
        {"text": f"The {thing} was {verdict}.", "label": label, "split": split}
        for split, things in THINGS.items()
        for thing, label in itertools.product(things, (0, 1))
        for verdict in VERDICTS[label]
    ]
    pq.write_to_dataset(
        pa.Table.from_pylist(rows),
        f"{args.folder}/reviews",
        partition_cols=["split"],
        basename_template="part-{i}.parquet",
        existing_data_behavior="delete_matching",
    )
    hdfs, folder = fsspec.url_to_fs(args.folder)
    hdfs.touch(f"{folder}/reviews/_SUCCESS")
    print(f"wrote {len(rows)} reviews")

    with tempfile.TemporaryDirectory() as download:
        snapshot_download(args.model, local_dir=download, allow_patterns=MODEL_FILES)
        for name in MODEL_FILES:
            hdfs.put_file(str(Path(download, name)), f"{folder}/pretrained/{name}")
    print(f"stored {args.model}")


if __name__ == "__main__":
    main()
