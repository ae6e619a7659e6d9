"""A transformer of 250,000 weights that predicts the next byte of WordNet's glosses.

The text is read from where Debian's wordnet-base puts it, or from $WORDNET.
"""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

FOLDER = Path(os.environ.get("WORDNET", "/usr/share/wordnet"))
ALPHABET, CONTEXT, WIDTH, HEADS = 128, 64, 96, 4
ROWS = 16  # Of a worker's batch.
TOKENS = ROWS * CONTEXT
RATE, WARM_UP_STEPS = 5e-3, 100

# bfloat16 halves a step's time where the CPU has instructions for it, and is slow elsewhere.
HAS_BFLOAT16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.project = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(), nn.Linear(4 * WIDTH, WIDTH)
        )
        nn.init.xavier_uniform_(self.project.weight)
        nn.init.zeros_(self.mix.bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # Spelled out, since PyTorch's fused attention is slower on a CPU at this size.
        heads = self.project(self.norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        query, key, value = heads.flatten(1, 2)
        future = query.new_full((CONTEXT, CONTEXT), -math.inf).triu(1)
        scores = torch.baddbmm(future, query, key.mT, alpha=key.shape[2] ** -0.5)
        seen = (scores.softmax(2) @ value).unflatten(0, (-1, HEADS)).transpose(1, 2)
        x = x + self.mix(seen.flatten(2))
        return x + self.feed(x)


class Net(nn.Module):
    def __init__(self, bfloat16: bool = HAS_BFLOAT16) -> None:
        super().__init__()
        self.bfloat16 = bfloat16  # For the arithmetic. Weights and gradients are float32.
        self.letters = nn.Embedding(ALPHABET, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.body = nn.Sequential(Block(), Block(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, ALPHABET))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        """The loss, in nats a byte."""
        with torch.autocast("cpu", enabled=self.bfloat16):
            logits = self.body(self.letters(rows[:, :-1]) + self.positions)
            return nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


def rate_factor(step: float, steps: int) -> float:
    """A linear warm-up, and half a cosine down to zero."""
    return min((step + 1) / WARM_UP_STEPS, (1 + math.cos(math.pi * min(step / steps, 1))) / 2)


def _joined(glosses: list[bytes]) -> torch.Tensor:
    text = torch.frombuffer(bytearray(b"\n".join(glosses)), dtype=torch.uint8)
    return text.clamp(max=ALPHABET - 1)


def _rows(text: torch.Tensor, count: int, generator: torch.Generator) -> torch.Tensor:
    starts = torch.randint(len(text) - CONTEXT - 1, (count,), generator=generator)
    return text.unfold(0, CONTEXT + 1, 1)[starts].long()


class Text:
    """Every tenth gloss is held out."""

    def __init__(self) -> None:
        files = [FOLDER / f"data.{kind}" for kind in ("adj", "adv", "noun", "verb")]
        entries = (line for file in files for line in file.read_bytes().splitlines())
        glosses = [gloss for entry in entries if (gloss := entry.partition(b"|")[2].strip())]
        self._held_out = _rows(_joined(glosses[::10]), 1024, torch.Generator().manual_seed(1234))
        del glosses[::10]
        self._training = _joined(glosses)

    def batch(self, generator: torch.Generator) -> torch.Tensor:
        return _rows(self._training, ROWS, generator)

    @torch.no_grad()
    def held_out_loss(self, weights: Mapping[str, Any]) -> float:
        net = Net()
        net.load_state_dict({key: torch.tensor(weights[key]) for key in net.state_dict()})
        return torch.stack([net(rows) for rows in self._held_out.split(32)]).mean().item()
