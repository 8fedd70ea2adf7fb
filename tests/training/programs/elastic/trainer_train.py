"""An ordinary script for the Hugging Face Trainer."""

import torch
import transformers
from common import OPTIONS, dawdle, inputs_and_targets, layers, say, say_weights


class Mean(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = layers()

    def errors(self, input_ids, rows, labels):
        if self.training:
            say("batch", [Watcher.step + 1, rows.tolist()])
        return ((self.layers(input_ids) - labels) ** 2)[labels != -100]

    def forward(self, input_ids, rows, labels):
        return {"loss": self.errors(input_ids, rows, labels).mean()}


class PerToken(Mean):
    """Like a language model, it divides by the number of labels that are not masked."""

    def forward(self, input_ids, rows, labels, num_items_in_batch=None, **_):
        return {"loss": self.errors(input_ids, rows, labels).sum() / (num_items_in_batch or 1)}


class IgnoresTokens(Mean):
    def forward(self, input_ids, rows, labels, **_):
        return super().forward(input_ids, rows, labels)


class Watcher(transformers.TrainerCallback):
    step = 0

    def on_step_begin(self, args, state, control, **_):
        Watcher.step = state.global_step

    def on_step_end(self, args, state, control, optimizer, **_):
        say("step", state.global_step)
        say("event", [state.global_step, round(state.epoch, 6), optimizer.param_groups[0]["lr"]])
        dawdle()

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs or "eval_loss" in logs:
            say("event", [state.global_step, "loss" in logs])

    def on_save(self, args, state, control, **_):
        say("event", [state.global_step, "saved"])


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(rows())


def rows():
    """29 rows leave a short last batch, which the ranks pad."""
    inputs, targets = inputs_and_targets(29)
    labels = targets.repeat(1, 3)
    labels[::3, 1:] = -100
    return [{"input_ids": inputs[n], "rows": n, "labels": labels[n]} for n in range(29)]


def main(**changes):
    transformers.set_seed(0)
    options = {
        "per_device_train_batch_size": 2,
        "num_train_epochs": 3,
        "optim": "sgd",
        "learning_rate": 0.05,
        "lr_scheduler_type": "cosine",
        "warmup_steps": 2,
        "max_grad_norm": 100.0,
        "logging_steps": 3,
        "save_strategy": "no",
        **OPTIONS,
        **changes,
    }
    model = globals()[options.pop("model", "Mean")]()
    data = Stream() if options.pop("stream", False) else rows()
    if options.get("group_by_length") and not transformers.__version__.startswith("4"):
        options["train_sampling_strategy"] = options.pop("group_by_length") and "group_by_length"
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True}
    args = transformers.TrainingArguments("out", **quiet, **options)
    transformers.Trainer(model, args, None, data, rows()[:4], callbacks=[Watcher()]).train()
    say_weights(model)


if __name__ == "__main__":
    main()
