"""Ordinary Trainer scripts, one in each function. Each says what it trains on and ends with."""

import contextlib
import hashlib
import os
import random
import runpy
import sys

import numpy
import torch
import transformers
from transformers import (
    EarlyStoppingCallback,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    Trainer,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_utils import get_last_checkpoint

QUIET = {"report_to": "none", "disable_tqdm": True, "use_cpu": True, "logging_steps": 4}


def say(*words):
    print(*words, flush=True)


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(1, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1)
        )

    def forward(self, input_ids, labels):
        if self.training:
            say("batch", input_ids.sum().item())
        guess = self.layers(input_ids.mean(1, keepdim=True))
        return {"loss": ((guess - labels) ** 2).mean(), "logits": guess}


class Climber(torch.nn.Module):
    """Plain SGD raises its one weight by the learning rate. It evaluates best at 1."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def forward(self, input_ids, labels):
        if self.training:
            say("batch", round(self.weight.item(), 4))
            return {"loss": -self.weight.sum()}
        return {"loss": ((self.weight - 1) ** 2).sum(), "logits": input_ids}


def row(number):
    return {"input_ids": torch.tensor([number / 10]), "labels": torch.ones(1)}


def rows(count=14):
    return [row(number) for number in range(count * int(os.environ.get("WORLD_SIZE", 1)))]


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return len(rows())

    def __getitem__(self, index):
        return row(index + random.random() + numpy.random.rand() + torch.rand(1).item())


class Stream(torch.utils.data.IterableDataset):
    def __init__(self):
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (row(number + random.random() + self.epoch) for number in range(len(rows(12))))


def arguments(kind=TrainingArguments, **options):
    defaults = {"per_device_train_batch_size": 2, "save_strategy": "no", "learning_rate": 0.1}
    return kind(**{"output_dir": "out", **QUIET, **defaults, **options})


def finish(trainer, **options):
    output = trainer.train(**options)
    weights = b"".join(each.numpy().tobytes() for each in trainer.model.state_dict().values())
    logs = [entry for entry in trainer.state.log_history if "train_loss" not in entry]
    say("result", hashlib.sha256(weights).hexdigest(), output.global_step, trainer.state.epoch)
    say("result", round(output.training_loss, 3), torch.rand(1).item(), random.random())
    say("result", [(each["epoch"], round(each.get("loss", 0), 3)) for each in logs])
    return trainer


def regression(data=None, kind=Trainer, **options):
    set_seed(0)
    trainer = kind(Regression(), arguments(**options), None, data or rows(), rows(4))
    return finish(trainer)


def accumulating():
    """Three batches make a step, and an epoch has seven."""
    regression(
        gradient_accumulation_steps=3,
        num_train_epochs=4,
        eval_strategy="epoch",
        eval_on_start=True,
        lr_scheduler_type="cosine",
        warmup_steps=4,
    )


def random_data():
    regression(Noisy(), max_steps=12, eval_strategy="steps", eval_steps=3)


def random_data_in_workers():
    regression(Noisy(), max_steps=12, dataloader_num_workers=1)


def grouped_by_length(**options):
    old = transformers.__version__.startswith("4")
    key = {"group_by_length": True} if old else {"train_sampling_strategy": "group_by_length"}
    regression(max_steps=16, **key, **options)


def persistent_workers():
    grouped_by_length(dataloader_num_workers=1, dataloader_persistent_workers=True)


def stream():
    """It has no length, and starts over after three steps."""
    regression(Stream(), max_steps=12, gradient_accumulation_steps=2, eval_strategy="epoch")


def own_loader():
    class Own(Trainer):
        def get_train_dataloader(self):
            order = torch.Generator().manual_seed(1)
            return torch.utils.data.DataLoader(Noisy(), 2, shuffle=True, generator=order)

        def train(self, *args, **kwargs):
            return super().train(*args, **kwargs)

    regression(kind=Own, max_steps=16)


def climber(callbacks=None, **options):
    plain = {"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0}
    args = arguments(**{**plain, **options})
    return Trainer(Climber(), args, None, rows(), rows(4), callbacks=callbacks)


def best_model(output_dir="out", **options):
    """The best is at step 4, and it stops early at step 12."""
    trainer = climber(
        [EarlyStoppingCallback(4)],
        output_dir=os.path.abspath(output_dir),
        max_steps=40,
        learning_rate=0.25,
        eval_strategy="steps",
        eval_steps=2,
        save_strategy="steps",
        save_steps=2,
        save_total_limit=1,
        load_best_model_at_end=True,
        **options,
    )
    finish(trainer)
    say("best", trainer.model.weight.item(), trainer.state.best_metric, trainer.state.global_step)
    if trainer.is_world_process_zero():
        say("result", "model.safetensors" in os.listdir(trainer.state.best_model_checkpoint))
    return trainer


def resumes_by_itself(**options):
    """As the examples of transformers do."""
    last = get_last_checkpoint("out") if os.path.isdir("out") else None
    if os.path.isdir("out") and last is None and os.listdir("out"):
        raise ValueError("Output directory already exists and is not empty.")
    trainer = climber(max_steps=12, save_strategy="steps", save_steps=5, save_total_limit=1)
    os.makedirs("out/runs", exist_ok=True)
    finish(trainer, resume_from_checkpoint=last)
    say("result", sorted(os.listdir("out")))


def several_calls():
    """The calls take 12, 3, 3 and 4 steps. The last goes on from the first one's best model."""
    first = best_model()
    finish(regression(max_steps=3, save_strategy="steps", save_steps=2))
    args = arguments(max_steps=4, save_strategy="steps", save_steps=2)
    finish(Trainer(first.model, args, None, rows()))


def gives_up_once():
    class Failing(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 3:
                raise FloatingPointError

    with contextlib.suppress(FloatingPointError):
        climber([Failing()], max_steps=8).train()
    regression(max_steps=8)


def scheduled():
    rate, steps = float(os.environ.get("RATE", 1)), int(os.environ.get("STEPS", 8))
    schedule = {"lr_scheduler_type": "cosine", "warmup_steps": 2}
    finish(climber(learning_rate=rate, max_steps=steps, **schedule))


def own_scheduler():
    trainer = climber(max_steps=8)
    optimizer = torch.optim.SGD(trainer.model.parameters(), float(os.environ.get("RATE", 1)))
    trainer.optimizer = optimizer
    trainer.lr_scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, gamma=0.5)
    finish(trainer)


def seq2seq():
    set_seed(0)
    sizes = {"d_model": 4, "d_kv": 4, "d_ff": 4, "num_layers": 1, "num_heads": 1}
    config = transformers.T5Config(vocab_size=16, decoder_start_token_id=0, **sizes)
    data = [{"input_ids": [number, 1], "labels": [number, 1]} for number in range(2, 16)]
    model = transformers.T5ForConditionalGeneration(config)
    finish(Seq2SeqTrainer(model, arguments(Seq2SeqTrainingArguments, max_steps=10), None, data))


def renamed_weights():
    """transformers 5 saves this model's weights under other names than they have in memory."""
    set_seed(0)
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.ViTConfig(image_size=2, patch_size=1, intermediate_size=4, **sizes)
    data = [{"pixel_values": torch.rand(3, 2, 2), "labels": number % 2} for number in range(14)]
    model = transformers.ViTForImageClassification(config)
    finish(Trainer(model, arguments(max_steps=10), None, data))


def sharded():
    """accelerate chooses FSDP only for GPUs, but once it is told to, FSDP2 runs on CPUs too."""
    from accelerate import DistributedType, FullyShardedDataParallelPlugin

    set_seed(0)
    often = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    args = arguments(max_steps=12, load_best_model_at_end=True, max_grad_norm=0, **often)
    trainer = Trainer(Regression(), args, None, rows(), rows(4))
    state = trainer.accelerator.state
    state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, state_dict_type="SHARDED_STATE_DICT", cpu_ram_efficient_loading=False
    )
    state.distributed_type, trainer.is_fsdp_enabled = DistributedType.FSDP, True
    trainer.train()
    say("result", [each.full_tensor().tolist() for each in trainer.model.parameters()])


def script_file():
    sys.path.insert(0, os.path.dirname(os.environ["SCRIPT"]))
    runpy.run_path(os.environ["SCRIPT"], run_name="__main__")
