"""examples/transformer.cc against the same model in PyTorch."""

import math
import re
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

from support import EXAMPLES, ROOT, run

sys.path.append(str(EXAMPLES))
from transformer_twin import Transformer

PROGRAMS = ROOT / "build" / "bin"
LENGTH, BATCH, STEPS, WARM_UP = 64, 2 * 16, 1000, 100
PROMPT = "a small animal that"


def train_in_cpp(folder, *options):
    """Gives the held-out loss, the sample, and the exported model."""
    output = run(PROGRAMS / "transformer", "--save", folder, *options, timeout=900)
    run(PROGRAMS / "gradpool", "export", folder / "data", folder / "lm.safetensors")
    net = Transformer(depth=2, width=96, heads=4, length=LENGTH)
    net.load_export(load_file(folder / "lm.safetensors"))
    print(output)
    loss, sample = re.search(r"held-out loss ([\d.]+)\n\n(.*)", output, re.DOTALL).groups()
    return float(loss), sample, net


@pytest.fixture(scope="module")
def texts():
    """The training text and the held-out text."""
    files = [Path(f"/usr/share/wordnet/data.{part}") for part in ("noun", "verb", "adj", "adv")]
    lines = [line for file in files for line in file.read_bytes().splitlines()]
    glosses = [line.partition(b"|")[2].strip() + b"\n" for line in lines if line[:1] != b" "]
    held_out = glosses[9::10]
    del glosses[9::10]
    return [
        torch.frombuffer(bytearray(b"".join(x)), dtype=torch.uint8) for x in (glosses, held_out)
    ]


def windows(text, count):
    starts = torch.arange(count) * (len(text) - LENGTH - 1) // count
    return text.unfold(0, LENGTH + 1, 1)[starts].long()


def loss_of(net, rows):
    return functional.cross_entropy(net(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())


@torch.no_grad()
def held_out_loss(net, texts):
    return torch.stack([loss_of(net, x) for x in windows(texts[1], 1024).split(64)]).mean().item()


@pytest.mark.parametrize("mode", [[], ["--local"]], ids=["synchronous", "local"])
def test_pytorch_loads_the_export_and_gives_the_same_logits(tmp_path, texts, mode):
    loss, sample, net = train_in_cpp(tmp_path, "--steps", 30, *mode)

    logits = torch.tensor([float(line) for line in (tmp_path / "logits.txt").read_text().split()])
    expected = net(torch.tensor([list(PROMPT.encode())]))[0, -1]
    torch.testing.assert_close(logits, expected, rtol=0, atol=2e-5)
    assert loss == pytest.approx(held_out_loss(net, texts), abs=1e-4)
    assert loss < 0.7 * math.log(256)
    assert sample.startswith(PROMPT) and len(sample) >= 400


@pytest.mark.full
def test_the_held_out_loss_is_within_two_percent_of_pytorchs(tmp_path, texts):
    def rate(step):
        cosine = (1 + math.cos(math.pi * (step - WARM_UP) / (STEPS - WARM_UP))) / 2
        return (step + 1) / WARM_UP if step < WARM_UP else cosine

    *_, net = train_in_cpp(tmp_path / "initial", "--steps", 0)
    optimizer = torch.optim.AdamW(net.parameters(), lr=5e-3)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
    order = torch.randperm(STEPS * BATCH, generator=torch.Generator().manual_seed(1))
    for rows in windows(texts[0], STEPS * BATCH)[order].split(BATCH):
        optimizer.zero_grad()
        loss_of(net, rows).backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
    expected = held_out_loss(net, texts)

    loss, *_ = train_in_cpp(tmp_path / "trained")
    local, *_ = train_in_cpp(tmp_path / "local", "--local")
    print(f"held-out loss {loss}, with local steps {local}, in PyTorch {expected:.4f}")
    assert loss == pytest.approx(expected, rel=0.02)
    # Local steps are another algorithm, which trades some loss for fewer merges.
    assert local < 1.06 * expected
