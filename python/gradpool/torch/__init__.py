"""Moves a PyTorch job onto gradpool.

optimizer = torch.optim.AdamW(net.parameters(), lr=1e-3)
optimizer = gradpool.torch.DistributedOptimizer(optimizer, net, name="resnet", backups=1)
optimizer.attach(scheduler)
loader = gradpool.torch.ElasticLoader(data, batch_size=32)
"""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "gradpool.torch needs PyTorch: pip install torch", name=error.name
    ) from error

from gradpool.torch._collection import EmbeddingBagCollection
from gradpool.torch._embedding import Embedding, EmbeddingBag
from gradpool.torch._lion import Lion
from gradpool.torch._loader import ElasticLoader
from gradpool.torch._local_optimizer import LocalOptimizer
from gradpool.torch._optimizer import DistributedOptimizer
from gradpool.torch._serving.reader import Reader
from gradpool.torch._table_module import lookup, prefetch

__all__ = [
    "DistributedOptimizer",
    "ElasticLoader",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "Lion",
    "LocalOptimizer",
    "Reader",
    "lookup",
    "prefetch",
]
