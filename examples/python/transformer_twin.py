"""The model of examples/transformer.cc in PyTorch, with the weights under the same names.

net = Transformer(depth=2, width=96, heads=4, length=64)
net.load_export(safetensors.torch.load_file("lm.safetensors"))
"""

from collections.abc import Mapping

import torch
from torch import nn
from torch.nn import functional

BYTES = 256


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width)
        self.output = nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.output(attend(self.query(x), self.key(x), self.value(x), self.heads))


def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, heads: int) -> torch.Tensor:
    q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    seen = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    return seen.transpose(1, 2).flatten(2)


class FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(functional.gelu(self.up(x)))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention = Attention(width, heads)
        self.feed_forward_norm = nn.LayerNorm(width)
        self.feed_forward = FeedForward(width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.feed_forward(self.feed_forward_norm(x))


class Transformer(nn.Module):
    def __init__(self, depth: int, width: int, heads: int, length: int) -> None:
        super().__init__()
        self.bytes = nn.Parameter(torch.zeros(BYTES, width))
        self.positions = nn.Parameter(torch.zeros(length, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.output = nn.Linear(width, BYTES)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = functional.embedding(ids, self.bytes) + self.positions[: ids.shape[1]]
        return self.output(self.norm(self.blocks(x)))

    def load_export(self, weights: Mapping[str, torch.Tensor]) -> None:
        """A dense layer's kernel is the transpose of PyTorch's weight."""
        renamed = {"kernel": "weight", "scale": "weight", "offset": "bias"}
        state = {}
        for name, value in weights.items():
            key = ".".join(renamed.get(part, part) for part in name.split("/"))
            state[key] = value.T if name.endswith("/kernel") else value
        self.load_state_dict(state)
