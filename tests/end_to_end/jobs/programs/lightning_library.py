"""Lightning starts the ranks, and the script attached to the library before that."""

import os
import sys

import lightning
from lightning.pytorch.demos.boring_classes import BoringModel

from yarn_gpu import training


class Model(BoringModel):
    def on_train_start(self):
        run = training.attach()
        os.write(1, f"rank {self.global_rank} is {run.rank} of {run.world_size}\n".encode())

    def on_train_batch_end(self, *_):
        run = training.attach()
        if run.step_done(self.global_step):
            with run.checkpoint() as folder:
                (folder / f"shard-{run.rank}").write_text(str(run.step))


if __name__ == "__main__":
    training.attach()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(
        accelerator="cpu", devices=2, strategy=sys.argv[1], max_epochs=-1, **quiet
    ).fit(Model())
    print("finished")
