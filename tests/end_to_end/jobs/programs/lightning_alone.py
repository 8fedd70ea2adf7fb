"""An ordinary Lightning script. Two CPU devices stand for two visible GPUs."""

import os

import lightning
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.utilities import rank_zero_only


class Model(BoringModel):
    def on_train_start(self):
        threads = os.environ["OMP_NUM_THREADS"]
        os.write(1, f"rank {self.global_rank} of {self.trainer.world_size} {threads}\n".encode())


rank_zero_only(os.write)(1, f"first {os.environ.get('LOCAL_RANK')}\n".encode())
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
trainer = lightning.Trainer(accelerator="cpu", devices=2, max_steps=2, **quiet)
trainer.fit(Model())
trainer.test(Model(), verbose=False)
