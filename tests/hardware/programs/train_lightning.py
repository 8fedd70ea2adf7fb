"""An unchanged Lightning script, for which the adapter must restore the device's generator."""

import os
import time

import lightning
import torch
from device import IS_REAL


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        layers = torch.nn.Linear(16, 64), torch.nn.Dropout(0.3), torch.nn.Linear(64, 1)
        self.net = torch.nn.Sequential(*layers)

    def training_step(self, inputs, _):
        print("step", self.global_step + 1)
        time.sleep(float(os.environ["STEP_S"]) * (os.environ["YARN_GPU_ATTEMPT"] == "1"))
        return (self.net(inputs) - inputs.sum(1, keepdim=True)).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


lightning.seed_everything(0)
model, data = Model(), torch.utils.data.DataLoader(torch.randn(800, 16), batch_size=8, shuffle=True)
lightning.Trainer(
    accelerator="cuda" if IS_REAL else "cpu",
    max_epochs=3,
    deterministic=True,
    enable_progress_bar=False,
).fit(model, data)
print("weights", model.net[-1].weight.tolist())
