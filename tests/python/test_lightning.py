"""gradpool.lightning, against Lightning's single device."""

import csv
import shutil
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import (
    EarlyStopping,
    GradientAccumulationScheduler,
    ModelCheckpoint,
)
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.data import DataLoader

import gradpool
import gradpool.lightning
import gradpool.torch

from frameworks import (
    Range,
    assert_close,
    die_if_first,
    note,
    regression_data,
    wait_for_event,
    weights_of,
)
from support import fails
from torch_support import mlp

PLAIN = None
LOCAL = {"every": 3, "outer": gradpool.SGD(lr=1)}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")


class Regression(lightning.LightningModule):
    def __init__(self, interval="step"):
        super().__init__()
        self.net, self.interval, self.validated = mlp(dtype=torch.float32), interval, []

    def training_step(self, batch):
        return (self.net(batch[1]) - batch[2]).square().mean()

    def validation_step(self, batch):
        self.log("held_out", (self.net(batch[1]) - batch[2] / 3).square().mean())

    def on_validation_end(self):
        note("validate", self.global_step)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.05)
        schedulers = torch.optim.lr_scheduler
        if self.interval == "plateau":
            scheduler = schedulers.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return [optimizer], [{"scheduler": scheduler, "monitor": "held_out"}]
        steps = self.trainer.estimated_stepping_batches if self.interval == "step" else 4
        scheduler = schedulers.CosineAnnealingLR(optimizer, steps)
        return [optimizer], [{"scheduler": scheduler, "interval": self.interval}]


class ByHand(Regression):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(super().training_step(batch))
        self.clip_gradients(optimizer, 1.0)
        optimizer.step()
        self.lr_schedulers().step()


class AccumulatesByHand(ByHand):
    def training_step(self, batch, batch_idx):
        self.manual_backward(Regression.training_step(self, batch) / 2)
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()
        if self.trainer.is_last_batch:
            self.lr_schedulers().step()


def trainer_for(pool, **options):
    rank_zero_only.rank = 0
    defaults = {"max_epochs": 3, "logger": False, "enable_progress_bar": False}
    defaults |= {"enable_model_summary": False, "num_sanity_val_steps": 0, "accelerator": "cpu"}
    defaults["enable_checkpointing"] = "callbacks" in options
    strategy = "auto" if pool is PLAIN else gradpool.lightning.Strategy(**pool)
    return lightning.Trainer(strategy=strategy, **defaults | options)


def fit(pool, batch_size, size=22, interval="step", saves=None, resume=None, **options):
    module = ByHand() if interval == "by hand" else Regression(interval)
    if interval != "by hand":
        options["gradient_clip_val"] = 1.0
    if saves:
        options["callbacks"] = [
            ModelCheckpoint(saves, "{step}", save_top_k=-1, every_n_train_steps=2)
        ]
    if options.pop("scales", False):
        options["plugins"] = [
            MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**17))
        ]
    trainer = trainer_for(pool, **options)
    loaders = DataLoader(regression_data(size), batch_size), DataLoader(regression_data(8), 8)
    trainer.fit(module, *loaders, ckpt_path=resume)
    return weights_of(module), trainer.global_step


@pytest.mark.parametrize(
    "options",
    [
        {"size": 23, "val_check_interval": 2},
        {"size": 24, "accumulate_grad_batches": 2, "interval": "epoch"},
        {
            "max_steps": 15,
            "max_epochs": -1,
            "check_val_every_n_epoch": None,
            "val_check_interval": 4,
        },
        {"interval": "plateau", "max_epochs": 5},
        {"interval": "by hand", "limit_train_batches": 3},
    ],
    ids=["a short batch", "accumulating", "by steps", "a plateau", "by hand"],
)
def test_two_workers_equal_one_device_on_the_joined_batches(crew, options):
    expected, steps = fit(PLAIN, 4, **options)
    validated = crew.events("validate")
    Path("events").unlink()
    for weights, ours in crew.run(fit, 2, pool={}, batch_size=2, **options):
        assert_close(weights, expected)
        assert ours == steps
    assert crew.events("validate") == validated


@pytest.mark.parametrize("pool", [{}, LOCAL], ids=["server", "local"])
@pytest.mark.parametrize(
    "options",
    [{"accumulate_grad_batches": 3}, {"scales": True, "interval": "epoch"}],
    ids=["a short window", "a scaler"],
)
def test_one_worker_equals_one_device(crew, pool, options):
    assert_close(fit(pool, 2, **options), fit(PLAIN, 2, **options))


def test_checkpoints_go_both_ways_in_mid_epoch(crew):
    expected, _ = fit(PLAIN, 4, saves="plain")
    options = {"batch_size": 2, "saves": "ours", "resume": "plain/step=4.ckpt"}
    for weights, _ in crew.run(fit, 2, pool={}, **options):
        assert_close(weights, expected)
    assert {path.name for path in Path("ours").iterdir()} == {
        f"step={step}.ckpt" for step in range(6, 19, 2)
    }
    assert_close(fit({"name": "again"}, 4, resume="ours/step=8.ckpt")[0], expected)
    # In mid-epoch, Lightning itself reads the epoch's first batches again.
    assert_close(
        fit(PLAIN, 4, resume="ours/step=8.ckpt"), fit(PLAIN, 4, resume="plain/step=8.ckpt")
    )


def stop_early(pool, batch_size):
    callbacks = [EarlyStopping("held_out", patience=2), ModelCheckpoint("best", monitor="held_out")]
    trainer, module = trainer_for(pool, max_epochs=20, callbacks=callbacks), Regression("epoch")
    loaders = DataLoader(regression_data(16), batch_size), DataLoader(regression_data(8), 8)
    trainer.fit(module, *loaders)
    return weights_of(module), trainer.current_epoch, trainer.checkpoint_callback.best_model_path


def test_early_stopping_and_the_best_model_are_those_of_one_device(crew):
    expected, epochs, best = stop_early(PLAIN, 4)
    assert epochs < 20
    shutil.rmtree("best")
    for weights, *rest in crew.run(stop_early, 2, pool={}, batch_size=2):
        assert_close(weights, expected)
        assert rest == [epochs, best]
    assert crew.run(stop_early, 1, pool={}, batch_size=2)[0][1:] == (
        epochs,
        best,
    )  # It is too late.
    assert list(Path("best").resolve().iterdir()) == [Path(best)]


class Counter(lightning.LightningModule):
    """Weight i counts how often sample i was trained on."""

    def __init__(self, size, dies_in=None):
        super().__init__()
        self.counts, self.dies_in = torch.nn.Parameter(torch.zeros(size)), dies_in

    def training_step(self, batch):
        if self.dies_in == "training" and self.global_step == 3 and self.trainer.is_global_zero:
            die_if_first("killed")
        self.log("sum", self.counts.sum())
        return -self.counts[batch].mean()

    def validation_step(self, batch):
        if self.dies_in == "validation":
            die_if_first("killed")
        self.log("least", self.counts.min())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1)


def survive(pool, dies_in):
    module, callbacks = Counter(24, dies_in), [ModelCheckpoint(save_top_k=-1)]
    options = {"logger": CSVLogger("logs"), "log_every_n_steps": 1, "enable_progress_bar": True}
    trainer = trainer_for({"reduction": "sum", **pool}, callbacks=callbacks, **options)
    trainer.fit(module, DataLoader(range(24), shuffle=True), DataLoader(range(1)))
    trainer.save_checkpoint("final.ckpt")
    assert Path("final.ckpt").exists()
    return module.counts.tolist()


@pytest.mark.parametrize(
    ("pool", "dies_in"), [({}, "training"), ({}, "validation"), (LOCAL, "training")]
)
def test_counted_and_once_when_the_main_worker_is_killed_and_replaced(crew, pool, dies_in):
    for _ in range(2):
        crew.start(survive, 2, pool=pool, dies_in=dies_in)
    wait_for_event("killed")
    ((victim, _),) = crew.events_by_rank("killed")
    crew.start(survive, 1, pool=pool, dies_in=None)
    assert crew.results(killed=[victim]) == [[3] * 24] * 2
    (folder,) = Path("logs/lightning_logs").iterdir()
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == [
        f"epoch={epoch}-step={12 * (epoch + 1)}.ckpt" for epoch in range(3)
    ]
    rows = list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))
    assert [float(row["least"]) for row in rows if row["least"]] == [1, 2, 3]
    steps = [int(row["step"]) for row in rows if row["sum"]]
    assert steps[:3] == [0, 1, 2] and steps[-1] >= 33
    assert pool or steps == sorted(set(steps))


@pytest.mark.parametrize("pool", [{}, LOCAL], ids=["server", "local"])
def test_accumulating_and_ending_an_epoch_by_hand(crew, pool):
    modules = AccumulatesByHand(), AccumulatesByHand()
    for module, options in zip(modules, (pool, PLAIN), strict=True):
        module.interval = "epoch"
        trainer_for(options).fit(module, DataLoader(regression_data(8)))
    assert_close(*map(weights_of, modules))


class SumsUp(Counter):
    def on_fit_start(self):
        rank_zero_only(note)("start", None)

    def on_train_epoch_start(self):
        self.seen = []

    def training_step(self, batch):
        if self.global_step == 4:
            die_if_first("killed")
        self.seen.append(batch)
        return super().training_step(batch)

    def on_train_epoch_end(self):
        note("epoch", len(torch.cat(self.seen)))


def sum_up():
    trainer_for({}).fit(SumsUp(4), DataLoader(range(4)))


def test_epoch_hooks_are_left_out_on_a_worker_that_had_no_batch(crew):
    crew.start(sum_up, 1).join()
    crew.start(sum_up, 1)
    crew.results(killed=[0])
    assert (crew.events("epoch"), crew.events("start")) == ([4, 4, 4], [None])


def test_a_stop_is_followed_by_a_validation(crew):
    class Stops(Regression):
        def on_train_batch_end(self, *_):
            self.trainer.should_stop = self.global_step == 3

    for pool in (PLAIN, {}):
        trainer_for(pool).fit(Stops(), *(DataLoader(regression_data(8)) for _ in range(2)))
    assert crew.events("validate") == [3, 3]


def test_a_callback_that_changes_the_plan_is_refused(crew):
    callbacks = [GradientAccumulationScheduler({0: 4})]
    with fails("INVALID_ARGUMENT", "GradientAccumulationScheduler"):
        trainer_for({}, callbacks=callbacks).fit(Counter(4), DataLoader(range(4)))


def stream():
    module = Counter(13)
    trainer_for({"reduction": "sum"}).fit(module, DataLoader(Range(13), 2), DataLoader(range(1)))
    return module.counts.tolist()


def test_an_iterable_dataset_is_shared_out(crew):
    assert crew.run(stream, 2) == [[3] * 13] * 2


def test_the_progress_bar_shows_the_jobs_batches(crew, capsys):
    trainer = trainer_for({"start_quorum": 2, "start_wait": 0}, enable_progress_bar=True)
    trainer.fit(Counter(8), DataLoader(range(8)))
    assert "4/4" in capsys.readouterr().out
    assert trainer.global_step == 12


def test_plain_lightning_with_a_gradpool_optimizer_stops_with_the_line_to_change(crew):
    class Wraps(Counter):
        def configure_optimizers(self):
            plain = super().configure_optimizers()
            with gradpool.torch.DistributedOptimizer(plain, self) as wrapped:
                return wrapped

    with fails("FAILED_PRECONDITION", r"strategy=gradpool\.lightning\.Strategy"):
        trainer_for(PLAIN).fit(Wraps(4), DataLoader(range(4)))
    with fails("INVALID_ARGUMENT", "give the framework the plain optimizer"):
        trainer_for({}).fit(Wraps(4), DataLoader(range(4)))


def test_clipping_by_value_needs_local_steps(crew):
    options = {"gradient_clip_val": 0.5, "gradient_clip_algorithm": "value", "max_epochs": 1}
    with fails("INVALID_ARGUMENT", "cannot clip by value"):
        trainer_for({}, **options).fit(Counter(4), DataLoader(range(4)))
    trainer_for({"name": "local", **LOCAL}, **options).fit(
        module := Counter(4), DataLoader(range(4))
    )
    assert module.counts.tolist() == [0.5] * 4
