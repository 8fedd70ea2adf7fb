"""The usual recipe for the best model. Each step raises the one weight by the rate, and the
evaluation is best at 1. Its arguments are the output folder, the rate and the number of steps."""

import os
import sys
import time

import torch
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

output_dir, rate, steps = sys.argv[1:]
if os.path.isdir(output_dir) and os.listdir(output_dir) and not get_last_checkpoint(output_dir):
    sys.exit("The output directory is not empty.")


class Climber(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def forward(self, x, labels):
        if not self.training:
            return {"loss": ((self.weight - 1) ** 2).sum(), "logits": x}
        print(f"weight {output_dir} {self.weight.item()}")
        # Time for the test to stop it.
        if os.environ.get("SLOW") == os.environ["YARN_GPU_ATTEMPT"] and self.weight > 1.5:
            time.sleep(1)
        return {"loss": -self.weight.sum()}


args = TrainingArguments(
    output_dir,
    max_steps=int(steps),
    learning_rate=float(rate),
    optim="sgd",
    lr_scheduler_type="constant",
    max_grad_norm=0,
    eval_strategy="steps",
    eval_steps=4,
    save_steps=4,
    save_total_limit=1,
    load_best_model_at_end=True,
    report_to="none",
    disable_tqdm=True,
)
data = [{"x": torch.zeros(1), "labels": torch.zeros(1)}] * 32
trainer = Trainer(Climber(), args, train_dataset=data, eval_dataset=data)
trainer.train()
print(f"final {output_dir} {trainer.model.weight.item()}")
