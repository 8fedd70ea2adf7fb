"""Epochs of 10 steps, each of 2 batches. Validation scores best at step 20."""

import importlib
import os
import time

import torch
from torch.utils.data import DataLoader

from yarn_gpu.training.lightning import attach

pl = importlib.import_module(os.environ.get("PACKAGE", "lightning.pytorch"))


class Model(pl.LightningModule):
    def __init__(self, say):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.say = torch.nn.Linear(1, 1), say

    def training_step(self, batch, index):
        self.say(f"batch {self.current_epoch} {index} {self.global_step}")
        if os.environ.get("YARN_GPU_ATTEMPT") == "1" and self.global_step > 10:
            time.sleep(0.5)
        loss = self.layer(torch.ones(1)).square().sum()
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, index):
        self.say(f"validated {self.global_step}")
        self.log("score", float(abs(self.global_step - 20)), batch_size=1)

    def on_train_epoch_end(self):
        self.say(f"ended {self.current_epoch}")

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def train(say=print, **options):
    trainer = pl.Trainer(
        accelerator="cpu",
        accumulate_grad_batches=2,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"max_epochs": 3, **options},
    )
    attach(trainer)
    say(f"world {trainer.world_size}")
    model, ranks = Model(say), trainer.world_size
    trainer.fit(model, DataLoader(range(20 * ranks)), DataLoader(range(ranks)))
    say(f"weights {[p.item() for p in model.parameters()]}")


if __name__ == "__main__":
    train()
