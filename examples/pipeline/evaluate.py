"""Prints a model's loss and accuracy on the test split of the reviews."""

import argparse

import pyarrow.parquet as pq
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder")
    parser.add_argument("reviews", help="a folder of Parquet, or its hdfs:// URL")
    args = parser.parse_args()

    rows = pq.read_table(args.reviews, filters=[("split", "=", "test")])
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForSequenceClassification.from_pretrained(args.model)
    labels = torch.tensor(rows["label"].to_pylist())
    with torch.no_grad():
        inputs = tokenizer(rows["text"].to_pylist(), padding=True, return_tensors="pt")
        result = model(**inputs, labels=labels)
    accuracy = (result.logits.argmax(dim=1) == labels).float().mean()
    print(f"{len(rows)} reviews: loss {result.loss:.3f}, accuracy {accuracy:.2f}")


if __name__ == "__main__":
    main()
