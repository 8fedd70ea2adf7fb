"""An ordinary Lightning script, with shuffling, dropout and the default checkpoints.

Usage: lightning_plain.py [EPOCHS [SECONDS_PER_STEP [DEVICES [STRATEGY]]]]
It leaves its final weights in weights.pt, and as text in weights.txt.
"""

import os
import sys
import time
from pathlib import Path

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset


class Model(lightning.LightningModule):
    def __init__(self, step_s):
        super().__init__()
        self.step_s = step_s
        self.net = torch.nn.Sequential(
            torch.nn.Linear(4, 16), torch.nn.ReLU(), torch.nn.Dropout(0.3), torch.nn.Linear(16, 1)
        )

    def loss(self, batch):
        _, inputs, targets = batch
        return (self.net(inputs) - targets).square().mean()

    def training_step(self, batch, index):
        say(f"step {self.global_step + 1} rank {self.global_rank} samples {batch[0].tolist()}")
        time.sleep(self.step_s)
        loss = self.loss(batch)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def test_step(self, batch, index):
        say(f"tested {self.loss(batch).item()} rank {self.global_rank}")

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


def say(line):
    # In one write, since ranks may share their output.
    os.write(1, f"{line}\n".encode())


def samples(count):
    inputs = torch.randn(count, 4)
    return TensorDataset(torch.arange(count), inputs, inputs.sum(1, keepdim=True).sin())


def main(epochs="3", step_s="0.2", devices=None, strategy="auto"):
    lightning.seed_everything(0)
    train = DataLoader(samples(96), batch_size=4, shuffle=True)
    held_out = DataLoader(samples(8), batch_size=8)
    model = Model(float(step_s))
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy=strategy,
        max_epochs=int(epochs),
        enable_progress_bar=False,
        **({"devices": int(devices)} if devices else {}),
    )
    trainer.fit(model, train, held_out)
    if trainer.is_global_zero:
        torch.save(model.state_dict(), "weights.pt")
        weights = [parameter.flatten().tolist() for parameter in model.parameters()]
        Path("weights.txt").write_text(f"{weights}\n")
        say(f"weights {weights}")
    trainer.test(model, held_out, ckpt_path="best", verbose=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
