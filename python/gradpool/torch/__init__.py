"""Moves a PyTorch job onto gradpool.

optimizer = torch.optim.AdamW(net.parameters(), lr=1e-3)
optimizer = gradpool.torch.DistributedOptimizer(optimizer, net, name="resnet", backups=1)
optimizer.attach(scheduler)
"""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "gradpool.torch needs PyTorch: pip install torch", name=error.name
    ) from error

from gradpool.torch._embedding import Embedding, EmbeddingBag, lookup, prefetch
from gradpool.torch._optimizer import DistributedOptimizer
from gradpool.torch._sampler import ElasticSampler

__all__ = [
    "DistributedOptimizer",
    "ElasticSampler",
    "Embedding",
    "EmbeddingBag",
    "lookup",
    "prefetch",
]
