"""An ordinary Lightning script."""

import importlib
import os

import torch
from common import OPTIONS, dawdle, inputs_and_targets, layers, say, say_weights
from torch.utils import data

pl = importlib.import_module(os.environ.get("PACKAGE", "lightning.pytorch"))


class Model(pl.LightningModule):
    def __init__(self, rate, warmup):
        super().__init__()
        self.layers, self.rate, self.warmup = layers(), rate, warmup

    def training_step(self, batch, batch_idx):
        loss = 0
        for rows, inputs, targets in batch.values() if isinstance(batch, dict) else [batch]:
            say("batch", [self.global_step + 1, rows.tolist()])
            loss += ((self.layers(inputs) - targets) ** 2).mean()
        self.log("loss", loss, sync_dist=True)
        return loss

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch if isinstance(batch, dict) else (batch[0], batch[1] * 2, batch[2])

    def on_before_optimizer_step(self, optimizer):
        say("step", self.global_step + 1)
        dawdle()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        say(
            "event",
            [self.current_epoch, batch_idx, self.trainer.optimizers[0].param_groups[0]["lr"]],
        )

    def validation_step(self, batch, batch_idx):
        """There is nothing to measure."""

    def on_validation_end(self):
        say("event", [self.global_step, "validated"])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.rate, momentum=0.5)
        total = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / self.warmup, 1 - step / total)
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Manual(Model):
    automatic_optimization = False


class Mixing(Model):
    def on_train_batch_start(self, batch, batch_idx):
        batch[1].mul_(0.5)


def loader(kind, count, **options):
    """29 rows leave a short last batch, and the sampler pads them."""
    rows = data.TensorDataset(torch.arange(count), *inputs_and_targets(count))
    if kind == "two":
        return {"a": loader("shuffled", count, **options), "b": loader("shuffled", 9, **options)}
    if kind == "batch sampler":
        return data.DataLoader(rows, batch_sampler=data.BatchSampler(range(count), 2, False))
    if kind == "weighted":
        options["sampler"] = data.WeightedRandomSampler(torch.arange(count) + 1, count)
    return data.DataLoader(rows, shuffle=kind == "shuffled", **options)


def main(**changes):
    pl.seed_everything(3)
    options = {"max_epochs": 3, **OPTIONS, **changes}
    kind = globals()[options.pop("model", "Model")]
    model = kind(options.pop("rate", 0.03), options.pop("warmup", 2))
    loading = {"batch_size": options.pop("batch_size", 3), **options.pop("loading", {})}
    training = loader(options.pop("data", "shuffled"), 29, **loading)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = pl.Trainer(accelerator="cpu", num_sanity_val_steps=0, **quiet, **options)
    trainer.fit(model, training, loader("plain", 4, batch_size=2))
    say_weights(model)


if __name__ == "__main__":
    main()
