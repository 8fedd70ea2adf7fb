"""Epochs of 10 steps, each of 2 batches. Validation scores best at step 20."""

import os
import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

from yarn_gpu.training.transformers import attach


def rows(count):
    tokens = [torch.tensor([row, row + 1, row + 2]) for row in range(count)]
    return [{"input_ids": each, "labels": each} for each in tokens]


def train():
    class Talkative(Trainer):
        def training_step(self, model, inputs, *rest):
            print(f"batch {int(inputs['input_ids'][0, 0])} {self.state.global_step}")
            if os.environ.get("YARN_GPU_ATTEMPT") == "1" and self.state.global_step > 10:
                time.sleep(0.5)
            return super().training_step(model, inputs, *rest)

    def score(_):
        print(f"validated {trainer.state.global_step}")
        return {"score": abs(trainer.state.global_step - 20)}

    set_seed(0)
    config = GPT2Config(
        vocab_size=64, n_positions=4, n_embd=4, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    args = TrainingArguments(
        "output",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        logging_steps=5,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        num_train_epochs=3,
        eval_strategy="epoch",
    )
    trainer = Talkative(
        GPT2LMHeadModel(config),
        args,
        train_dataset=rows(20 * args.world_size),
        eval_dataset=rows(2),
        compute_metrics=score,
    )
    attach(trainer)
    print(f"world {args.world_size}")
    trainer.train()
    print(f"weights {sum(p.double().sum().item() for p in trainer.model.parameters())}")


if __name__ == "__main__":
    train()
