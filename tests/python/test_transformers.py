"""gradpool.transformers, against the plain Trainer."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers

import gradpool
import gradpool.torch
from gradpool._frontend.order import Sampled
from gradpool.transformers import Trainer

from frameworks import (
    Range,
    assert_close,
    die,
    die_if_first,
    note,
    rank,
    read_events,
    wait_for_event,
    weights_of,
)
from support import fails

PLAIN = None


def language_model(seed=0, lora=False):
    torch.manual_seed(seed)
    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0)
    sizes = {"vocab_size": 32, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"
    if lora:
        torch.manual_seed(rank())
        return peft.get_peft_model(model, peft.LoraConfig(r=2, fan_in_fan_out=True))
    return model


def texts(count, seed=0):
    """Of different lengths, so that weighing by batches or by samples would show."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(2, 16, (count,), generator=generator).tolist()
    return [{"input_ids": torch.randint(1, 9, (n,), generator=generator)} for n in lengths]


def pad(samples):
    ids = torch.nn.utils.rnn.pad_sequence([one["input_ids"] for one in samples], batch_first=True)
    return {"input_ids": ids, "attention_mask": ids > 0, "labels": ids.where(ids > 0, -100)}


class Counter(torch.nn.Module):
    """Weight i counts how often sample i was trained on, times the rate."""

    def __init__(self, size):
        super().__init__()
        self.counts = torch.nn.Parameter(torch.zeros(size))

    def forward(self, x, return_loss=True):
        return {"loss": -self.counts[x].mean()}


def as_sample(i):
    return {"x": i}


class Witness(transformers.TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            note("log", state.global_step)

    def on_evaluate(self, args, state, control, **_):
        note("evaluate", state.global_step)

    def on_save(self, args, state, control, **_):
        note("save", state.global_step)


class Fate(transformers.TrainerCallback):
    """The first worker to be process zero at this event and step is killed."""

    def __init__(self, event, step):
        def strike(args, state, control, **_):
            if state.global_step == step and state.is_world_process_zero:
                die_if_first("killed")

        setattr(self, event, strike)


def trainer_for(model, data, pool, callbacks=(), extra=None, **settings):
    defaults = {"output_dir": "out", "learning_rate": 0.01, "adam_epsilon": 1e-4}
    defaults |= {"per_device_train_batch_size": 2, "num_train_epochs": 2, "save_strategy": "no"}
    defaults |= {"use_cpu": True, "disable_tqdm": True, "report_to": []}
    args = transformers.TrainingArguments(**defaults | settings)
    options = {"data_collator": None if isinstance(model, Counter) else pad, **(extra or {})}
    options |= {"model": model, "args": args, "train_dataset": data, "callbacks": list(callbacks)}
    return transformers.Trainer(**options) if pool is PLAIN else Trainer(**options, pool=pool)


def train(pool, size=22, resume=None, seed=0, lora=False, **settings):
    model = language_model(seed, lora)
    trainer = trainer_for(model, texts(size), pool, **settings)
    trainer.train(resume)
    return weights_of(model), trainer.state.log_history


def counting(pool, size, data=None, callbacks=(), **settings):
    """With a constant rate and no clipping."""
    model = Counter(size)
    options = {"optim": "sgd", "learning_rate": 1, "lr_scheduler_type": "constant"}
    options |= {"max_grad_norm": 0, "per_device_train_batch_size": 1} | settings
    data = [as_sample(i) for i in range(size)] if data is None else data
    return trainer_for(model, data, pool, callbacks, **options)


SCHEDULED = {"warmup_steps": 2, "weight_decay": 0.1, "max_grad_norm": 0.5, "logging_steps": 2}
ADADELTA = {"optimizer_cls_and_kwargs": (torch.optim.Adadelta, {})}  # The daemon has none.


@pytest.mark.parametrize(
    "settings",
    [{}, {"gradient_accumulation_steps": 2, "activation_checkpointing": True}, {"max_steps": 9}],
    ids=["plain", "accumulating", "by steps"],
)
def test_two_workers_equal_the_plain_trainer_on_the_joined_batches(crew, settings):
    expected, logs = train(PLAIN, per_device_train_batch_size=4, **SCHEDULED, **settings)
    for weights, history in crew.run(train, 2, pool={}, **SCHEDULED, **settings):
        assert_close(weights, expected)
        assert [entry["step"] for entry in history] == [entry["step"] for entry in logs]
        for ours, theirs in zip(history[:-1], logs, strict=False):
            assert ours == pytest.approx(theirs, rel=1e-4)
        assert history[-1]["train_loss"] == pytest.approx(logs[-1]["train_loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("pool", "settings"),
    [
        ({}, {"bf16": True, "optim": "sgd"}),
        ({}, {"train_sampling_strategy": "sequential", "dataloader_drop_last": True}),
        ({}, {"dataloader_num_workers": 1, "data_seed": 7, "num_train_epochs": 1.5}),
        ({"every": 3, "outer": gradpool.SGD(lr=1)}, {"extra": ADADELTA, **SCHEDULED}),
    ],
    ids=["bf16", "in order", "loader process", "local steps"],
)
def test_one_worker_equals_the_plain_trainer(crew, pool, settings):
    assert_close(train(pool, 21, **settings)[0], train(PLAIN, 21, **settings)[0])


def survive(pool, event, step, **settings):
    """Evaluates and saves every 4 steps."""
    options = {"eval_strategy": "steps", "eval_steps": 4, "save_strategy": "steps", "save_steps": 4}
    options |= {"extra": {"eval_dataset": [as_sample(0)]}, "logging_steps": 2} | settings
    trainer = counting(pool, 24, None, [Fate(event, step), Witness()], **options)
    trainer.train()
    trainer.save_model("final")
    return trainer.model.counts.tolist(), trainer.state.log_history


@pytest.mark.parametrize("event", ["on_step_begin", "on_evaluate"])
def test_counted_and_once_when_the_main_worker_is_killed(crew, event):
    for _ in range(3):
        crew.start(survive, 3, pool={"reduction": "sum"}, event=event, step=4)
    wait_for_event("killed")
    ((victim, _),) = crew.events_by_rank("killed")
    for counts, history in crew.results(killed=[victim]):
        assert counts == [2] * 24
        assert [entry["step"] for entry in history if "eval_loss" in entry] == [4, 8, 12, 16]
    assert crew.events("evaluate") == crew.events("save") == [4, 8, 12, 16]
    assert crew.events("log") == list(range(2, 17, 2))
    assert len({who for who, step in crew.events_by_rank("save") if step > 4}) == 1
    assert safetensors.torch.load_file("final/model.safetensors")["counts"].tolist() == [2] * 24


def lose_half(**settings):
    class Dies(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if rank() == 0 and state.global_step == 2:
                die()

    trainer = counting({"reduction": "sum"}, 16, None, [Dies()], **settings)
    trainer.train()
    return trainer.model.counts.tolist(), trainer.state.global_step


def test_a_schedule_follows_the_data_when_workers_are_missing(crew):
    options = {"lr_scheduler_type": "linear", "train_sampling_strategy": "sequential"}
    ((counts, steps),) = crew.run(lose_half, 2, killed=[0], num_train_epochs=1, **options)
    assert steps == 8
    assert sorted(counts, reverse=True) == [1 - i // 2 / 8 for i in range(16)]


def test_max_steps_counts_the_steps_of_whoever_is_there(crew, client):
    ((_, steps),) = crew.run(lose_half, 2, killed=[0], max_steps=20)
    assert steps == client.model("model").pull().step == 20


def join_late(pool):
    class Waits(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if rank() == 1:
                note("joined", state.global_step)
            elif state.global_step == 17:
                note("halfway", None)
                wait_for_event("joined")

    options = {"eval_strategy": "epoch", "extra": {"eval_dataset": [as_sample(0)]}}
    trainer = counting(pool, 16, None, [Waits(), Witness()], num_train_epochs=3, **options)
    trainer.train()
    return trainer.model.counts.tolist(), trainer.state.global_step


@pytest.mark.parametrize("local", [{}, {"every": 2, "outer": gradpool.SGD(lr=1)}])
def test_a_worker_that_is_added_goes_by_the_jobs_plan(crew, local):
    pool = {"reduction": "sum", **local}
    crew.start(join_late, 1, pool=pool)
    wait_for_event("halfway")
    crew.start(join_late, 5, pool=pool)
    assert crew.results() == [([3] * 16, 48)] * 2
    assert crew.events("evaluate") == [16, 32, 48]


def stop_early(pool, batch_size, fate=()):
    model = language_model()
    options = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    options |= {"load_best_model_at_end": True, "save_total_limit": 1, "num_train_epochs": 20}
    options |= {"per_device_train_batch_size": batch_size, "learning_rate": 0.05}
    callbacks = [*(Fate(*one) for one in fate), transformers.EarlyStoppingCallback(3)]
    extra = {"eval_dataset": texts(8, seed=1)}
    trainer = trainer_for(model, texts(8), pool, callbacks, extra, **options)
    trainer.train()
    return weights_of(model), trainer.state.global_step, trainer.state.best_global_step


def test_early_stopping_and_the_best_model_are_the_plain_trainers(crew):
    expected, *steps = stop_early(PLAIN, 4)
    assert steps[0] == steps[1] + 6 < 40
    shutil.rmtree("out")
    for weights, *ours in crew.run(stop_early, 2, pool={}, batch_size=2):
        assert ours == steps
        assert_close(weights, expected)
    assert [path.name for path in Path("out").iterdir()] == [f"checkpoint-{steps[1]}"]


def test_the_patience_outlives_the_worker_that_counted_it(crew):
    _, last, best = stop_early(PLAIN, 2)
    shutil.rmtree("out")
    crew.start(stop_early, 1, pool={}, batch_size=2, fate=[("on_evaluate", last)]).join()
    crew.start(stop_early, 1, pool={}, batch_size=2)
    assert [result[1:] for result in crew.results(killed=[0])] == [(last, best)]


SAVING = {"save_strategy": "steps", "save_steps": 4, **SCHEDULED}


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
def test_checkpoints_go_both_ways_in_mid_epoch(crew, lora):
    joined = {"per_device_train_batch_size": 4, "lora": lora, **SAVING}
    expected, _ = train(PLAIN, output_dir="plain", **joined)
    options = {"resume": "plain/checkpoint-4", "lora": lora, **SAVING}
    for weights, _ in crew.run(train, 2, pool={}, output_dir="ours", **options):
        assert_close(weights, expected)
    assert_close(train(PLAIN, resume="ours/checkpoint-8", **joined)[0], expected)
    again = train({"name": "again"}, resume="ours/checkpoint-8", **joined)
    assert_close(again[0], expected)


def test_checkpoints_of_local_steps_go_both_ways(crew):
    pool = {"every": 3, "outer": gradpool.SGD(lr=1)}
    expected, _ = train(PLAIN, output_dir="plain", **SAVING)
    assert_close(train(pool, resume="plain/checkpoint-4", **SAVING)[0], expected)
    assert_close(train(PLAIN, resume="out/checkpoint-16", **SAVING)[0], expected)
    assert_close(train(pool | {"name": "b"}, resume="out/checkpoint-16", **SAVING)[0], expected)


def test_a_checkpoint_of_other_steps_goes_on_where_its_data_was(crew):
    counting(PLAIN, 16, save_strategy="steps", save_steps=6).train()
    results = crew.run(resume_counting, 2, folder="out/checkpoint-6")
    assert results == [[2] * 16] * 2


def resume_counting(folder):
    trainer = counting({"reduction": "sum"}, 16)
    trainer.train(folder)
    return trainer.model.counts.tolist()


def test_a_job_can_be_taken_back_to_a_checkpoint_on_its_own_daemon(crew):
    expected, _ = train({}, **SAVING)
    shutil.rmtree("out/checkpoint-12")
    assert_close(train({}, resume="out/checkpoint-8", **SAVING)[0], expected)
    assert json.loads(Path("out/checkpoint-12/trainer_state.json").read_text())["global_step"] == 12


def test_with_lora_only_the_adapters_are_in_the_job(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights, _ = train({}, lora=True, **SAVING)
    adapters = {key: value for key, value in weights.items() if "lora_" in key}
    gradpool.connect().checkpoint()
    assert_close(cluster.export(), adapters)
    with fails("FAILED_PRECONDITION", r"frozen base.*checksums.*transformer\.wte\.weight"):
        train({}, lora=True, seed=1, **SAVING)


@pytest.mark.filterwarnings("ignore::gradpool.GradpoolWarning")
def test_a_job_that_its_daemon_takes_back_ends_as_if_it_had_not(cluster, tmp_path, monkeypatch):
    class Crashes(transformers.TrainerCallback):
        has_crashed = False

        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 6 and not self.has_crashed:
                gradpool.connect().checkpoint("early")
            if state.global_step == 13 and not self.has_crashed:
                self.has_crashed = True
                cluster.go_back_to("early")

    monkeypatch.chdir(tmp_path)
    expected, logs = train(PLAIN, **SAVING)
    weights, history = train({}, callbacks=[Crashes(), Witness()], **SAVING)
    assert_close(weights, expected)
    assert [entry["step"] for entry in history] == [entry["step"] for entry in logs]
    assert [step for _, step in read_events(".", "save")] == [4, 8, 12, 8, 12, 16, 20, 22]


def stream(pool):
    trainer = counting(pool, 13, Range(13, as_sample), max_steps=14, dataloader_num_workers=2)
    trainer.train()
    return trainer.model.counts.tolist()


def test_an_iterable_dataset_is_shared_out(crew):
    assert crew.run(stream, 2, pool={"reduction": "sum"}) == [[2] * 13] * 2


def test_workers_that_differ_in_their_data_are_told(crew):
    train({}, num_train_epochs=1)
    with fails("FAILED_PRECONDITION", "differ in the checksum of the first epoch's order"):
        train({}, data_seed=3)


def test_a_second_training_is_a_new_job_and_a_second_trainer_needs_a_name(crew):
    trainer = counting({}, 4)
    trainer.train()
    trainer.train()
    assert trainer.model.counts.tolist() == [4] * 4
    with fails("FAILED_PRECONDITION", "has ended at step 8, earlier in this script"):
        counting({}, 4).train()


def write_results():
    trainer = counting({}, 4, save_strategy="steps", save_steps=4, logging_steps=2)
    metrics = trainer.train(transformers.trainer_utils.get_last_checkpoint("out")).metrics
    trainer.save_metrics("train", metrics)
    trainer.save_state()
    trainer.save_model()
    return [entry["step"] for entry in trainer.state.log_history]


def test_a_worker_that_comes_after_the_end_writes_nothing(crew):
    def times():
        return {path: path.stat().st_mtime_ns for path in Path("out").rglob("*")}

    Path("out").mkdir()
    assert crew.run(write_results, 1) == [[2, 4, 6, 8, 8]]
    before = times()
    assert crew.run(write_results, 1) == [[2, 4, 6, 8, 8]]
    assert times() == before and Path("out/train_results.json") in before


def test_a_job_that_has_ended_says_so(crew, caplog):
    (weights, _), *_ = crew.run(train, 1, pool={})
    assert_close(train({})[0], weights)
    assert "has ended at step 22" in caplog.text


class Sized(Range):
    def __len__(self):
        return self.size


def test_an_iterable_dataset_with_a_length_goes_by_epochs_when_workers_are_missing(crew):
    pool = {"start_quorum": 2, "start_wait": 0}
    trainer = counting(pool, 9, Sized(9, as_sample))
    trainer.train()
    assert (trainer.model.counts.tolist(), trainer.state.global_step) == ([2] * 9, 10)


def test_an_epoch_cannot_be_cut_short(crew):
    class Cuts(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = True

    with fails("INVALID_ARGUMENT", "should_epoch_stop cannot end one"):
        counting({}, 4, None, [Cuts()]).train()


def keep_the_best(is_slow_to_join):
    """The best metric is the first, at step 2."""

    class Paces(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step in (1, 5):
                note(f"at {state.global_step}", None)
                wait_for_event("joining" if state.global_step == 1 else "joined")

        def on_train_begin(self, args, state, control, **_):
            if is_slow_to_join:
                note("joined", None)

    def checksum(order, plain=Sampled.checksum):
        note("joining", None)
        wait_for_event("at 5")
        return plain(order)

    if is_slow_to_join:
        Sampled.checksum = checksum
    options = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    options |= {"metric_for_best_model": "loss", "greater_is_better": True, "num_train_epochs": 4}
    extra = {"eval_dataset": [as_sample(i) for i in range(4)]}
    trainer = counting({}, 4, None, [Paces()], extra=extra, **options)
    trainer.train()
    return trainer.state.best_global_step


def test_a_worker_that_is_slow_to_join_does_not_wipe_the_best_metric(crew):
    crew.start(keep_the_best, 1, is_slow_to_join=False)
    wait_for_event("at 1")
    crew.start(keep_the_best, 1, is_slow_to_join=True)
    assert crew.results() == [2, 2]


def test_a_misspelt_option_is_refused_at_once(crew):
    with pytest.raises(TypeError, match=r"'backup' is not an option.*backups"):
        counting({"backup": 1}, 4)


def test_a_plain_trainer_with_a_gradpool_optimizer_stops_with_the_line_to_change(crew):
    trainer = counting(PLAIN, 4)
    plain = torch.optim.SGD(trainer.model.parameters(), 1)
    trainer.optimizer = gradpool.torch.DistributedOptimizer(plain, trainer.model)
    with fails("FAILED_PRECONDITION", "from gradpool.transformers import Trainer"):
        trainer.train()
