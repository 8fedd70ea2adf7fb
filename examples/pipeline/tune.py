"""Fine-tunes the model in ./pretrained on the Parquet in ./reviews, and writes it to ./model."""

import argparse

import pyarrow.parquet as pq
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from yarn_gpu import training


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lr", type=float, default=0.0003)
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()

    run = training.attach()
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained("pretrained")
    model = AutoModelForSequenceClassification.from_pretrained("pretrained", num_labels=2)
    model.to(run.device)
    # Only the last layer and the new head are tuned, which a CPU does in seconds.
    model.requires_grad_(False)
    tuned = torch.nn.ModuleList([model.bert.encoder.layer[-1], model.bert.pooler, model.classifier])
    optimizer = torch.optim.AdamW(tuned.requires_grad_().parameters(), lr=args.lr)
    if run.resume_from:
        state = torch.load(run.resume_from / "state.pt", map_location="cpu")
        tuned.load_state_dict(state["tuned"])
        optimizer.load_state_dict(state["optimizer"])

    def loss_of(rows):
        inputs = tokenizer(rows["text"].to_pylist(), padding=True, return_tensors="pt")
        labels = torch.tensor(rows["label"].to_pylist(), device=run.device)
        return model(**inputs.to(run.device), labels=labels).loss

    train = pq.read_table("reviews", filters=[("split", "=", "train")])
    validation = pq.read_table("reviews", filters=[("split", "=", "validation")])
    for step, indices in run.batches(len(train), global_batch=8, epochs=args.epochs):
        loss = loss_of(train.take(indices))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.log(loss=loss)
        if step % 10 == 0 or step == run.total_steps:
            with torch.no_grad():
                run.log(validation_loss=loss_of(validation))
        if run.step_done(step):
            with run.checkpoint() as folder:
                state = {"tuned": tuned.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save(state, folder / "state.pt")

    model.save_pretrained("model")
    tokenizer.save_pretrained("model")


if __name__ == "__main__":
    main()
