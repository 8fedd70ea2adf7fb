"""Fine-tunes a small pretrained encoder to tell good reviews from bad ones, on made-up data."""

import argparse
import itertools
import time

from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--pause", type=float, default=0, help="seconds to wait after each step")
options = parser.parse_args()

THINGS = ["film", "meal", "hotel", "book", "concert", "journey", "lecture", "game"]
WORDS = [
    ["dull", "awful", "a waste of time", "worse than I feared", "boring"],
    ["great", "lovely", "well worth the money", "better than I hoped", "fun"],
]


class Progress(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        print(f"step {state.global_step} of {state.max_steps}", flush=True)
        time.sleep(options.pause)


def reviews(things):
    return [
        {**tokenizer(f"The {thing} was {word}."), "label": label}
        for thing, label in itertools.product(things, (0, 1))
        for word in WORDS[label]
    ]


set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(options.model)
model = AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=2)
# Only the layers above the embeddings are tuned, which halves the optimizer's state.
model.base_model.embeddings.requires_grad_(False)
trainer = Trainer(
    model,
    TrainingArguments(
        "checkpoints",
        num_train_epochs=options.epochs,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        warmup_steps=4,
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=1,
        load_best_model_at_end=True,
        logging_steps=3,
        disable_tqdm=True,
        report_to="none",
    ),
    train_dataset=reviews(THINGS[:-1]),
    eval_dataset=reviews(THINGS[-1:]),
    processing_class=tokenizer,
    callbacks=[Progress()],
)
trainer.train()
trainer.save_model("model")
print("evaluation", trainer.evaluate()["eval_loss"])
