"""TorchRec's EmbeddingBagCollection, over a server's tables."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from gradpool._errors import InvalidArgumentError
from gradpool.torch._embedding import EmbeddingBag, lookup

_DTYPES = {"FP32": "float32", "FP16": "float16", "BF16": "bfloat16"}


class EmbeddingBagCollection(torch.nn.Module):
    """As torchrec.EmbeddingBagCollection: pools a KeyedJaggedTensor into a KeyedTensor.

    All tables are looked up in one call. Each is an EmbeddingBag in `embedding_bags`, and has no
    size, so `num_embeddings` only sets the range of the initial values, as it does in TorchRec.

    tables: TorchRec's EmbeddingBagConfigs.
    device: Where the rows are pooled. "meta" means the CPU, since there is nothing to allocate.
    options: Those of gradpool.Table, for every table.
    """

    def __init__(
        self,
        tables: Sequence[Any],
        is_weighted: bool = False,
        device: torch.device | str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self._configs, self._is_weighted = list(tables), is_weighted
        self._features: dict[str, list[str]] = {}  # By table.
        self.embedding_bags = torch.nn.ModuleDict()
        for config in self._configs:
            if config.name in self._features:
                raise InvalidArgumentError(f"two tables are named {config.name!r}")
            config.feature_names = config.feature_names or [config.name]
            self._features[config.name] = list(config.feature_names)
            self.embedding_bags[config.name] = _bag(config, is_weighted, options)
        if device is not None and torch.device(device).type != "meta":
            self.to(device)

    def embedding_bag_configs(self) -> list[Any]:
        return self._configs

    def is_weighted(self) -> bool:
        return self._is_weighted

    def forward(self, features: Any) -> Any:
        from torchrec import KeyedTensor  # Whoever has a KeyedJaggedTensor has TorchRec.

        by_name = features.to_dict()
        tables_of = Counter(itertools.chain(*self._features.values()))
        if missing := sorted(tables_of.keys() - by_name.keys()):
            raise InvalidArgumentError(f"the batch lacks {missing}; it has {sorted(by_name)}")
        if self._is_weighted and features.weights_or_none() is None:
            raise InvalidArgumentError("the collection is weighted, and the batch has no weights")

        pooled = dict(self._pool(by_name))
        if (inverse := features.inverse_indices_or_none()) is not None:
            # Each feature came with only its distinct bags.
            bag_of_sample = dict(zip(*inverse, strict=True))
            pooled = {key: bags[bag_of_sample[key[0]]] for key, bags in pooled.items()}
        return KeyedTensor(
            keys=[name if tables_of[name] == 1 else f"{name}@{table}" for name, table in pooled],
            length_per_key=[bags.shape[1] for bags in pooled.values()],
            values=torch.cat(list(pooled.values()), dim=1).float(),
        )

    def _pool(self, by_name: Mapping[str, Any]) -> Iterator[tuple[tuple[str, str], torch.Tensor]]:
        """The bags of each feature and table. Features that share a table are pooled together."""
        inputs: dict[Any, Any] = {}
        for table, names in self._features.items():
            bag: Any = self.embedding_bags[table]
            parts = [by_name[name] for name in names]
            lengths = torch.cat([part.lengths() for part in parts])
            weights = None
            if self._is_weighted:
                weights = torch.cat([part.weights() for part in parts]).to(bag.anchor.dtype)
            ids = torch.cat([part.values() for part in parts])
            inputs[bag] = ids, lengths.cumsum(0) - lengths, weights
        for (table, names), bags in zip(self._features.items(), lookup(inputs), strict=True):
            counts = [len(by_name[name].lengths()) for name in names]
            keys = [(name, table) for name in names]
            yield from zip(keys, torch.split(bags, counts), strict=True)


def _bag(config: Any, is_weighted: bool, options: dict[str, Any]) -> EmbeddingBag:
    mode, kind = config.pooling.name.lower(), config.data_type.name
    if mode not in (("sum",) if is_weighted else ("sum", "mean")):
        raise InvalidArgumentError(
            f"the table {config.name!r} pools by {mode}, but must by sum, or by mean if unweighted"
        )
    if "dtype" not in options:
        if kind not in _DTYPES:
            raise InvalidArgumentError(
                f"the table {config.name!r} is {kind}; it must be one of {', '.join(_DTYPES)}"
            )
        options = {"dtype": _DTYPES[kind], **options}
    if "init" not in options:
        options = {"init": "uniform", "init_scale": _bound_of_initial_values(config), **options}
    return EmbeddingBag(config.embedding_dim, mode=mode, **options)


def _bound_of_initial_values(config: Any) -> float:
    """TorchRec puts its own choice in `init_fn` too, so that is all there is to read."""
    draw = config.init_fn
    if isinstance(draw, partial) and draw.func is torch.nn.init.uniform_:
        bound = draw.keywords.get("b", 1)
        if draw.keywords.get("a") == -bound:
            return float(bound)
    raise InvalidArgumentError(
        f"the server cannot draw the rows of {config.name!r} as its init_fn does, or in a range "
        "that is not centred on 0; give the collection init= and init_scale="
    )
