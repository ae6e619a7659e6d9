"""share_frozen=False: a frozen base that stays out of the job."""

import pytest
import torch

from gradpool.torch import DistributedOptimizer, LocalOptimizer

from support import fails
from torch_support import ADAM, assert_same_weights, mlp, train

pytestmark = pytest.mark.parametrize("kind", [DistributedOptimizer, LocalOptimizer])


def with_a_frozen_base(seed=0):
    net = mlp(seed)
    net[0].requires_grad_(False)
    return net


def wrap(kind, net):
    """The optimizer lists the base too, as `parameters()` gives it."""
    return kind(ADAM(net.parameters()), net, share_frozen=False)


def test_it_is_neither_sent_nor_copied(kind, server):
    net = with_a_frozen_base()
    with wrap(kind, net) as optimizer:
        train(net, optimizer, range(3))
        assert set(optimizer.model.pull().variables) == {"2.weight", "2.bias"}
        assert optimizer._replica.names() == ["2.weight", "2.bias"]
    late = with_a_frozen_base()
    with wrap(kind, late):
        assert_same_weights(late, net)


def test_a_base_that_differs_in_one_element_is_refused_also_after_a_load(kind, server):
    net, other = with_a_frozen_base(), with_a_frozen_base()
    other[0].bias[3] = torch.nextafter(other[0].bias[3], torch.tensor(9.0))
    with wrap(kind, net) as optimizer:
        saved = optimizer.state_dict()
        train(net, optimizer, range(8))
        optimizer.load_state_dict(saved)
        with fails("FAILED_PRECONDITION", r"1 of its tensors differ, first of '0\.bias'"):
            wrap(kind, other)


def test_it_cannot_be_thawed(kind, server):
    net = with_a_frozen_base()
    with wrap(kind, net) as optimizer:
        net.requires_grad_(True)
        with fails("FAILED_PRECONDITION", "'0.weight' was frozen.*share_frozen=True"):
            train(net, optimizer, range(1))
