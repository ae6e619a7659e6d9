"""TorchRec's EmbeddingBagCollection, over a server's tables."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from gradpool._errors import InvalidArgumentError
from gradpool.torch._embedding import EmbeddingBag
from gradpool.torch._pooling import sum_bags
from gradpool.torch._table_module import Rows, look_up

_DTYPES = {"FP32": "float32", "FP16": "float16", "BF16": "bfloat16"}


class _Arguments(NamedTuple):
    """For one table's EmbeddingBag, with its features one after another."""

    ids: torch.Tensor
    offsets: torch.Tensor
    weights: torch.Tensor | None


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

        bags: list[Any] = [self.embedding_bags[table] for table in self._features]
        arguments = [self._arguments_for(table, by_name) for table in self._features]
        found = look_up([(bag, given.ids) for bag, given in zip(bags, arguments, strict=True)])
        is_even = not features.variable_stride_per_key() and not features.inverse_indices_or_none()
        values = _sum_at_once(found, arguments, features.stride()) if is_even else None
        if values is None:
            values = self._pool_each(found, arguments, features)
        columns = [(name, table) for table, names in self._features.items() for name in names]
        return KeyedTensor(
            keys=[name if tables_of[name] == 1 else f"{name}@{table}" for name, table in columns],
            length_per_key=[self.embedding_bags[table].embedding_dim for _, table in columns],
            values=values,
        )

    def _arguments_for(self, table: str, by_name: Mapping[str, Any]) -> _Arguments:
        parts = [by_name[name] for name in self._features[table]]
        weights = None
        if self._is_weighted:
            bag: Any = self.embedding_bags[table]
            weights = torch.cat([part.weights() for part in parts]).to(bag.anchor.dtype)
        if len(parts) == 1:
            return _Arguments(parts[0].values(), parts[0].offsets()[:-1], weights)
        lengths = torch.cat([part.lengths() for part in parts])
        ids = torch.cat([part.values() for part in parts])
        return _Arguments(ids, lengths.cumsum(0) - lengths, weights)

    def _pool_each(
        self, found: list[Rows], arguments: list[_Arguments], features: Any
    ) -> torch.Tensor:
        bags_in = dict(zip(features.keys(), features.stride_per_key(), strict=True))
        # With these, each feature came with only its distinct bags.
        inverse = features.inverse_indices_or_none()
        bag_of_sample = None if inverse is None else dict(zip(*inverse, strict=True))
        columns = []
        for names, rows, given in zip(self._features.values(), found, arguments, strict=True):
            pooled = rows.call_module(*given).split([bags_in[name] for name in names])
            for name, bags in zip(names, pooled, strict=True):
                columns.append(bags if bag_of_sample is None else bags[bag_of_sample[name]])
        return torch.cat(columns, dim=1).float()


def _is_plain(bag: torch.nn.Module) -> bool:
    """Whether calling it would run nothing but EmbeddingBag's own `forward`."""
    kinds = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"
    has_hooks = any(
        vars(bag)[f"_{kind}"] or getattr(torch.nn.modules.module, f"_global_{kind}")
        for kind in kinds
    )
    return type(bag) is EmbeddingBag and "forward" not in vars(bag) and not has_hooks


def _sum_at_once(
    found: list[Rows], arguments: list[_Arguments], samples: int
) -> torch.Tensor | None:
    """Every table's bags straight into their columns. None if some module must be called."""
    tables, width = [], 0
    for rows, (_, offsets, weights) in zip(found, arguments, strict=True):
        bag: Any = rows.module
        bags = bag._to_sum(rows, offsets, weights) if _is_plain(bag) else None
        if bags is None or (len(bags.bounds) - 1) % samples != 0:
            return None
        tables.append(bags)
        width += (len(bags.bounds) - 1) // samples * bags.rows.shape[1]
    return sum_bags(tables, [samples, width])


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
