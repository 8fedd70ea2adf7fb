"""Lightning scripts that know nothing of yarn-gpu. They print what a resume must not change."""

import hashlib
import importlib
import os
import random
import runpy
import sys
import time
from pathlib import Path

import numpy
import torch
import torchmetrics
from torch.optim import lr_scheduler
from torch.utils import data

PACKAGE = os.environ.get("PACKAGE", "lightning.pytorch")
pl = importlib.import_module(PACKAGE)
SAMPLES = 24


def say(*words):
    os.write(1, f"\n= {' '.join(map(str, words))}\n".encode())


def digest(model):
    tensors = [getattr(each, "full_tensor", lambda t=each: t)() for each in model.parameters()]
    return hashlib.sha256(b"".join(bytes(t.detach().numpy()) for t in tensors)).hexdigest()[:12]


def noise():
    return torch.rand(()).item() + random.random() + numpy.random.rand()


class Samples(data.Dataset):
    """Each is its number and some random augmentation."""

    def __init__(self, count=SAMPLES):
        self.count = count
        self.generator = numpy.random.default_rng(5)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        os.write(1, f"\nloaded {index}\n".encode())
        return torch.tensor([index, noise() + self.generator.random()])


class Stream(data.IterableDataset):
    """Shuffles through a buffer, with the generator that dropout uses, and has no length."""

    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        worker = data.get_worker_info()
        buffer = []
        for index in range(
            worker.id if worker else 0, SAMPLES, worker.num_workers if worker else 1
        ):
            buffer.append(torch.tensor([index, noise() + self.passes]))
            if len(buffer) > 4:
                yield buffer.pop(torch.randint(len(buffer), ()))
        yield from buffer


class Buckets:
    """A batch sampler that shuffles its list in place, with a seed that it counts up."""

    def __init__(self):
        self.batches, self.epoch = [[n, n + 1] for n in range(0, SAMPLES, 2)], 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        self.epoch += 1
        random.Random(self.epoch).shuffle(self.batches)
        return iter(self.batches)


class Stateful:
    """A loader that saves its own position. Each rank has other samples."""

    def __init__(self):
        self.epoch, self.position = 100 * int(os.environ.get("RANK", 0)), 0

    def __iter__(self):
        if self.position == SAMPLES // 2:
            self.epoch, self.position = self.epoch + 1, 0
        order = random.Random(self.epoch).sample(range(SAMPLES), SAMPLES)
        while self.position < SAMPLES // 2:
            self.position += 1
            indices = order[2 * self.position - 2 : 2 * self.position]
            yield torch.tensor([[index, noise()] for index in indices])

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class SizedStateful(Stateful):
    def __len__(self):
        return SAMPLES // 2


class Counting(data.SequentialSampler):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(range(SAMPLES), SAMPLES))


class Unseeded(data.SequentialSampler):
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(SAMPLES), SAMPLES))


def loader(kind="shuffled", **options):
    def of(dataset, **more):
        return data.DataLoader(dataset, **{"batch_size": 2, **more, **options})

    return {
        "shuffled": lambda: of(Samples(), shuffle=True),
        "seeded": lambda: of(Samples(), shuffle=True, generator=torch.Generator().manual_seed(3)),
        "buckets": lambda: of(Samples(), batch_size=1, batch_sampler=Buckets()),
        "counting": lambda: of(Samples(), sampler=Counting(Samples())),
        "unseeded": lambda: of(Samples(), sampler=Unseeded(Samples())),
        "stream": lambda: of(Stream()),
        "stateful": Stateful,
        "sized stateful": SizedStateful,
        "two": lambda: [of(Samples(), shuffle=True), of(Samples(10), shuffle=True)],
    }[kind]()


SCHEDULES = {
    "none": lambda optimizer, steps: None,
    "epoch": lambda optimizer, steps: {"scheduler": lr_scheduler.StepLR(optimizer, 1, 0.5)},
    "cosine": lambda optimizer, steps: {
        "interval": "step",
        "scheduler": lr_scheduler.SequentialLR(
            optimizer,
            [
                lr_scheduler.LinearLR(optimizer, 0.1, total_iters=5),
                lr_scheduler.CosineAnnealingLR(optimizer, steps() - 5, eta_min=0.001),
            ],
            [5],
        ),
    },
    "cycle": lambda optimizer, steps: {
        "interval": "step",
        "scheduler": lr_scheduler.OneCycleLR(optimizer, optimizer.defaults["lr"], steps()),
    },
    "plateau": lambda optimizer, steps: {
        "monitor": "loss",
        "scheduler": lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.99),
    },
}


class Model(pl.LightningModule):
    """Validation scores best in the second epoch."""

    def __init__(self, lr=0.01, schedule="none", data=None, note=None):
        super().__init__()
        self.save_hyperparameters()
        layers = torch.nn.Linear(2, 16), torch.nn.Dropout(0.5), torch.nn.Linear(16, 1)
        self.net = torch.nn.Sequential(*layers)

    def train_dataloader(self):
        return loader(**self.hparams.data or {})

    def val_dataloader(self):
        options = {k: v for k, v in (self.hparams.data or {}).items() if "workers" in k}
        return data.DataLoader(range(4), batch_size=4, **options)

    test_dataloader = val_dataloader

    def training_step(self, batch, index):
        batch = torch.cat(batch) if isinstance(batch, list) else batch
        say("samples", self.current_epoch, index, *batch[:, 0].int().tolist())
        say("rate", self.global_step, self.trainer.optimizers[0].param_groups[0]["lr"])
        loss = (self.net(batch.float() / SAMPLES) - noise()).square().mean()
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True, batch_size=2)
        return loss

    def validation_step(self, batch, index):
        if not self.trainer.sanity_checking:
            say("validated", self.global_step, noise())
        self.log("score", float(abs(self.current_epoch - 1)), batch_size=1, sync_dist=True)

    def test_step(self, batch, index):
        say("tested", digest(self))

    def on_train_epoch_end(self):
        say("ended", self.current_epoch, self.trainer.callback_metrics["loss"].item())

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=self.hparams.lr)
        make = SCHEDULES[self.hparams.schedule]
        schedule = make(optimizer, lambda: self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, **({"lr_scheduler": schedule} if schedule else {})}


class Hooked(Model):
    """Its hooks change what a checkpoint holds, and set up what it does not."""

    def on_train_epoch_start(self):
        self.offset = noise()
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.5
        self.net[0].bias.data.mul_(0.5)
        if self.current_epoch == 1:
            self.net[2].bias.requires_grad = False

    def training_step(self, batch, index):
        return super().training_step(batch + torch.tensor([0, self.offset]), index)

    def on_train_end(self):
        self.net[0].weight.data.mul_(2)


class Measured(Model):
    """It logs a metric of torchmetrics over each epoch."""

    def __init__(self, **options):
        super().__init__(**options)
        self.mean = torchmetrics.MeanMetric()

    def training_step(self, batch, index):
        self.mean(loss := super().training_step(batch, index))
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        say("mean", self.trainer.callback_metrics["mean"].item())


class Manual(Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, index))
        self.optimizers().step()


class FileForEachRank(pl.strategies.DDPStrategy):
    """Like FSDP and DeepSpeed, it uses rank 0's path on every rank."""

    def save_checkpoint(self, checkpoint, filepath, storage_options=None):
        folder = Path(self.broadcast(filepath))
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(checkpoint, folder / f"shard-{self.global_rank}")

    def load_checkpoint(self, checkpoint_path, **_):
        folder = Path(self.broadcast(checkpoint_path))
        shards = [folder / f"shard-{rank}" for rank in range(self.world_size)]
        return [torch.load(shard, weights_only=False) for shard in shards][self.global_rank]


class SlowWrites(pl.plugins.TorchCheckpointIO):
    def save_checkpoint(self, *args, **kwargs):
        time.sleep(0.1)
        super().save_checkpoint(*args, **kwargs)


class Sharded(Model):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        if not hasattr(self.net, "unshard"):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def make_trainer(callbacks=(), strategy="auto", slow_writes=False, **options):
    strategies = {
        "file for each rank": FileForEachRank,
        "model parallel": lambda: pl.strategies.ModelParallelStrategy(
            data_parallel_size=2, tensor_parallel_size=1
        ),
    }
    for _, settings in callbacks:
        if "scheduling" in settings:
            # JSON has no numbers as keys, so it comes as pairs.
            settings["scheduling"] = dict(settings["scheduling"])
    return pl.Trainer(
        accelerator="cpu",
        strategy=strategies.get(strategy, lambda: strategy)(),
        callbacks=[getattr(pl.callbacks, name)(**settings) for name, settings in callbacks],
        plugins=[pl.plugins.AsyncCheckpointIO(SlowWrites())] if slow_writes else None,
        enable_model_summary=False,
        **{"max_epochs": 3, "enable_progress_bar": False, **options},
    )


def seed(number=0):
    """Each rank has its own. With None, only the samplers of a gang get one, by chance."""
    if number is None:
        os.environ["PL_GLOBAL_SEED"] = os.environ.get("MASTER_PORT", "0")
        return
    for seed_with in (torch.manual_seed, random.seed, numpy.random.seed):
        seed_with(number + int(os.environ.get("RANK", 0)))


def before_fit(trainer):
    """A test of `attach` replaces this."""


def fit(model="Model", trainer=None, test=None, ckpt_path=None, seeded_with=0, **options):
    seed(seeded_with)
    model = globals()[model](**options)
    trainer = make_trainer(**trainer or {})
    before_fit(trainer)
    trainer.fit(model, ckpt_path=ckpt_path)
    say("weights", trainer.global_step, trainer.current_epoch, digest(model), noise())
    if test:
        best = trainer.checkpoint_callback
        say("best", Path(best.best_model_path).name, best.best_model_score)
        say("files", *sorted(file.name for file in Path().rglob("*.ckpt")))
        trainer.test(model, ckpt_path=test, verbose=False)


def fit_with_any_hyperparameter():
    fit(note=Path("note"))


def fit_with_one_loader():
    """Validation uses it too, so the sanity check has started its workers."""
    seed()
    model = Model()
    samples = torch.tensor([[index, 1.0] for index in range(SAMPLES)])
    both = data.DataLoader(samples, 2, shuffle=True, num_workers=2, persistent_workers=True)
    make_trainer().fit(model, both, both)
    say("weights", digest(model))


def fit_in_stages():
    """Three calls: the second goes on with the first's trainer, the third from its best model."""
    seed()
    model = Model()
    trainer = make_trainer([("ModelCheckpoint", {"monitor": "score"})], max_epochs=1)
    trainer.fit(model)
    trainer.fit_loop.max_epochs = 3
    trainer.fit(model)
    model = Model.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, lr=0.001)
    make_trainer(max_epochs=1).fit(model)
    say("weights", digest(model))


def tune_and_fit():
    seed()
    model, trainer = Model(), make_trainer()
    model.train_dataloader = lambda: loader("shuffled")
    output = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    pl.tuner.Tuner(trainer).lr_find(model, num_training=15)
    os.dup2(output, 1)
    trainer.fit(model)
    say("weights", model.hparams.lr, digest(model))


def load_file(path):
    say("weights", digest(Model.load_from_checkpoint(path)))


def fit_as_version(version):
    pl.__version__ = version
    fit()


def script_file():
    sys.path.insert(0, os.path.dirname(os.environ["SCRIPT"]))
    runpy.run_path(os.environ["SCRIPT"], run_name="__main__")
