"""PyTorch's side of bench/autodiff.py. bench/autodiff.cc has the same workloads.

mlp       the demo's 784-256-128-100-10 network and its cross-entropy, on a batch of 128
chain     1,000 ops on 4 floats: y = tanh(y * scale), 500 times
small     a causal transformer over bytes: 2 blocks of width 128, on 16 sequences of 64
large     one with ten times the weights: 6 blocks of width 256, on 8 sequences of 128
SIZE/OP   one op, at the shapes that it has or would have in that transformer
"""

import functools
import itertools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples" / "python"))
from transformer_twin import BYTES, Transformer, attend

TOKENS, HEAD_WIDTH = 1024, 32
SIZES = {"small": (2, 128, 64), "large": (6, 256, 128)}  # Depth, width and length.


@dataclass
class Workload:
    weights: list[torch.Tensor]
    output: Callable[[], torch.Tensor]
    upstream: torch.Tensor | None = None  # The output's gradient, made by the first pass.

    def gradients(self) -> tuple[torch.Tensor, ...]:
        output = self.output()
        if self.upstream is None:
            self.upstream = pattern(*output.shape, scale=1)
        return torch.autograd.grad(output, self.weights, self.upstream)


def pattern(*shape: int, scale: float) -> torch.Tensor:
    i = torch.arange(math.prod(shape))
    return (scale * ((i * i % 10007).double() / 5003 - 1)).float().reshape(shape)


def labels(count: int, classes: int, first: int = 0) -> torch.Tensor:
    return torch.arange(first, first + count) * 7 % classes


@torch.no_grad()
def patterned(net: nn.Module) -> list[torch.Tensor]:
    for module in net.modules():
        for name, weight in module.named_parameters(recurse=False):
            if name == "weight" and isinstance(module, nn.Linear):
                weight.copy_(pattern(*weight.T.shape, scale=0.1).T)
            else:
                weight.copy_(pattern(*weight.shape, scale=1 if name == "weight" else 0.1))
    return list(net.parameters())


def mlp() -> Workload:
    layers = [nn.Linear(*widths) for widths in itertools.pairwise((784, 256, 128, 100, 10))]
    images, classes = pattern(128, 784, scale=1), labels(128, 10)

    def loss() -> torch.Tensor:
        x = images
        for layer in layers[:-1]:
            x = torch.relu(functional.linear(x, layer.weight, layer.bias))
        return functional.cross_entropy(layers[-1](x), classes)

    return Workload(patterned(nn.ModuleList(layers)), loss)


def chain() -> Workload:
    x = pattern(4, scale=1).requires_grad_()
    scale = torch.full((4,), 1.001)

    def loss() -> torch.Tensor:
        y = x
        for _ in range(500):
            y = torch.tanh(y * scale)
        return y.sum()

    return Workload([x], loss)


def transformer(depth: int, width: int, length: int) -> Workload:
    net = Transformer(depth, width, width // HEAD_WIDTH, length)
    ids, following = labels(TOKENS, BYTES).view(-1, length), labels(TOKENS, BYTES, 1)
    return Workload(
        patterned(net), lambda: functional.cross_entropy(net(ids).flatten(0, 1), following)
    )


def one_op(shapes: list[tuple[int, ...]], op: Callable[..., torch.Tensor]) -> Workload:
    inputs = [pattern(*shape, scale=1) for shape in shapes]
    if op is functional.linear:
        inputs[1] = inputs[1].T.contiguous()
    return Workload([x.requires_grad_() for x in inputs], lambda: op(*inputs))


def ops(width: int, length: int) -> dict[str, Callable[[], Workload]]:
    batch, heads, ids = TOKENS // length, width // HEAD_WIDTH, labels(TOKENS, BYTES)
    x, row, by_head = (batch, length, width), (width,), (batch, heads, length, HEAD_WIDTH)
    cases: dict[str, tuple[list[tuple[int, ...]], Callable[..., torch.Tensor]]] = {
        "Linear": ([x, (width, 4 * width), (4 * width,)], functional.linear),
        "Attention": ([x, x, x], lambda q, k, v: attend(q, k, v, heads)),
        "LayerNorm": ([x, row, row], lambda x, a, b: functional.layer_norm(x, row, a, b)),
        "RmsNorm": ([x, row], lambda x, a: functional.rms_norm(x, row, a, 1e-5)),
        "Gelu": ([(batch, length, 4 * width)], functional.gelu),
        "Softmax": ([(batch, heads, length, length)], lambda x: x.softmax(-1)),
        "CrossEntropy": (
            [(TOKENS, BYTES)],
            lambda x: functional.cross_entropy(x, ids, reduction="none"),
        ),
        "Dropout": ([x], lambda x: functional.dropout(x, 0.1)),
        "Add": ([x, x], torch.add),
        "AddPositions": ([x, (length, width)], torch.add),
        "Relu": ([(batch, length, 4 * width)], torch.relu),
        "Tanh": ([x], torch.tanh),
        "Mul": ([x, x], torch.mul),
        "Erf": ([x], torch.erf),
        "Pow": ([x], lambda x: x.abs() ** 1.5),
        "Log": ([x], lambda x: (x.abs() + 1).log()),
        "Sigmoid": ([(batch, length, 4 * width)], torch.sigmoid),
        "LogSoftmax": ([(TOKENS, BYTES)], lambda x: x.log_softmax(-1)),
        "Mean": ([x], lambda x: x.mean(-1)),
        "Transpose": ([by_head], lambda x: x.transpose(1, 2).contiguous()),
        "BatchMatMul": ([by_head, by_head], lambda a, b: a @ b.mT),
        "Gather": ([(BYTES, width)], lambda table: functional.embedding(ids, table)),
    }
    return {name: functools.partial(one_op, *case) for name, case in cases.items()}


def workloads() -> dict[str, Callable[[], Workload]]:
    found: dict[str, Callable[[], Workload]] = {"mlp": mlp, "chain": chain}
    found |= {size: functools.partial(transformer, *shape) for size, shape in SIZES.items()}
    for size, (_, width, length) in SIZES.items():
        found |= {f"{size}/{name}": make for name, make in ops(width, length).items()}
    return found
