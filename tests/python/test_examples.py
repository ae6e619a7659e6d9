"""Whole jobs in processes of their own: the examples, and DistributedDataParallel as the peer."""

import difflib
import os
import re
import socket
import sys
from functools import partial
from statistics import mean

import pytest

import gradpool

from support import EXAMPLES, GRADPOOL, ROOT, run, wait_until

LONG = 1200  # Seconds.


def torchrun(workers, *script, **options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={workers}"]
    place = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return run(*launcher, *place, *script, env=environment, **options)


def gradpool_run(workers, *script, **options):
    return run(*GRADPOOL, "run", "-n", workers, "--", sys.executable, *script, **options)


def figures(label, output):
    return [float(figure) for figure in re.findall(rf"{label} ([\d.]+)", output)]


@pytest.mark.full
def test_four_workers_under_torchrun_match_distributed_data_parallel(server):
    output = torchrun(4, ROOT / "tests" / "python" / "ddp_parity.py")
    assert output.count("matched after 100 steps of 4 workers") == 4


def test_the_docs_show_the_whole_diff_between_the_two_scripts():
    scripts = [(EXAMPLES / f"train_{kind}.py").read_text() for kind in ("ddp", "gradpool")]
    diff = difflib.unified_diff(*(script.splitlines() for script in scripts), n=2, lineterm="")
    expected = "\n".join(re.sub("^@@.*", "@@", line).rstrip() for line in list(diff)[2:])
    assert f"```diff\n{expected}\n```" in (ROOT / "docs" / "pytorch.md").read_text()


@pytest.mark.full
def test_a_ddp_job_is_resumed_under_gradpool_and_back(tmp_path):
    first = torchrun(2, EXAMPLES / "train_ddp.py", "--epochs=1", cwd=tmp_path)
    second = gradpool_run(2, EXAMPLES / "train_gradpool.py", "--epochs=3", cwd=tmp_path)
    third = torchrun(1, EXAMPLES / "train_ddp.py", "--epochs=4", cwd=tmp_path)

    assert [sorted(figures("epoch", out)) for out in (first, second, third)] == [[0], [1, 2], [3]]
    assert figures("accuracy", first)[0] < figures("accuracy", second)[-1]
    assert figures("accuracy", third)[0] > 0.8


@pytest.mark.full
def test_the_recommender_beats_the_mean_rating():
    output = gradpool_run(2, EXAMPLES / "recommender.py")
    (error,), (baseline,) = figures("test error", output), figures("guessing gives", output)
    assert error < baseline / 2


@pytest.mark.full
def test_a_net_is_served_as_it_trains_widened_and_made_to_forget():
    output = run(sys.executable, EXAMPLES / "serving.py")
    *served, cold, warm = figures("accuracy", output)
    assert served[0] < 0.2 and served[-1] > 0.65
    assert warm > cold + 0.04
    assert "it copied ['head.2.bias', 'words']" in output
    before, after = re.findall(r": \[(\d+), (\d+), (\d+)\]", output)
    assert len(set(before)) == 3 and len(set(after)) == 1


@pytest.mark.full
def test_federated_averaging_learns_fashion_mnist():
    output = run(sys.executable, EXAMPLES / "federated.py", "--rounds=10")
    assert figures("test accuracy", output)[-1] > 0.75


def lora(*options):
    return sys.executable, "-u", EXAMPLES / "lora.py", *options


def lora_with_a_worker_killed(spawn, folder, *options):
    """What three workers print, of which one is killed after ten steps and replaced."""
    with gradpool.Server() as server:
        variables = {"GRADPOOL_ADDRESS": server.address, "WORLD_SIZE": "3", "OMP_NUM_THREADS": "1"}
        start = partial(spawn, *lora(*options), cwd=folder, env=os.environ | variables)
        victim, *others = start(), start(), start()
        client = gradpool.connect(server.address)
        wait_until(lambda: any(model.step >= 10 for model in client.info().models), LONG)
        victim.kill()
        others.append(start())
        output = "".join(worker.communicate(timeout=LONG)[0] for worker in others)
        assert [worker.returncode for worker in others] == [0] * 3
        return output


def held_out_loss(output):
    (loss,) = figures("'eval_loss':", output.replace(": '", ": "))
    return loss


def assert_lora_ends_as_the_plain_trainer(spawn, folder, *options):
    import peft  # It takes seconds.

    plain = run(
        *lora("--plain", "--batch-size=12", "--output=plain", *options), cwd=folder, timeout=LONG
    )
    ours = lora_with_a_worker_killed(spawn, folder, *options)
    print("held-out losses:", held_out_loss(plain), held_out_loss(ours))
    assert held_out_loss(ours) == pytest.approx(held_out_loss(plain), rel=0.01)
    opened = peft.AutoPeftModelForCausalLM.from_pretrained(folder / "wordnet-lora")
    trained = [value for key, value in opened.named_parameters() if "lora_B" in key]
    assert trained and all(value.any() for value in trained)


@pytest.mark.full
def test_lora_on_a_tiny_model_ends_as_the_plain_trainer(spawn, tmp_path):
    import transformers

    transformers.ByT5Tokenizer().save_pretrained(tmp_path / "tiny")
    sizes = {"vocab_size": 384, "n_positions": 32, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "tiny")
    assert_lora_ends_as_the_plain_trainer(spawn, tmp_path, f"--model={tmp_path / 'tiny'}")


@pytest.mark.full
def test_lora_on_distilgpt2_ends_as_the_plain_trainer(spawn, tmp_path):
    assert_lora_ends_as_the_plain_trainer(spawn, tmp_path)


@pytest.mark.full
def test_fine_tuning_goes_on_when_a_worker_is_killed_and_another_joins(client, spawn):
    def start(**environment):
        command = [sys.executable, "-u", EXAMPLES / "finetune.py", "--steps=90"]
        return spawn(*command, env={**os.environ, "OMP_NUM_THREADS": "1", **environment})

    def losses_until(step):
        losses = []
        for line in survivor.stdout:
            losses += figures("loss", line)
            if figures("step", line) >= [step]:
                return losses
        pytest.fail(f"the job ended before step {step}")

    survivor, victim = start(WORLD_SIZE="2"), start(WORLD_SIZE="2")
    before = losses_until(30)
    victim.kill()
    newcomer = start(WORLD_SIZE="2")
    between, after = losses_until(60), losses_until(90)

    assert mean(before) > mean(between) > mean(after)
    assert figures("step", newcomer.communicate()[0])[0] > 30
    assert (survivor.wait(), newcomer.wait()) == (0, 0)
    assert client.model("finetune").pull(names=[]).step == 90
