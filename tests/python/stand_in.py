"""A device that stands in for a GPU. It counts waits and copies, and finishes copies late."""

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten


class OnDevice(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        form = values.shape, values.stride(), values.storage_offset()
        return cls._make_wrapper_subclass(cls, *form, dtype=values.dtype, device="standin:0")

    def __init__(self, values):
        self.values_ = values

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise AssertionError("the StandIn is not active")


class StandIn(TorchDispatchMode):
    """It changes PyTorch for good, so give it a process of its own."""

    def __init__(self):
        super().__init__()
        backend_registration._setup_privateuseone_for_python_backend("standin")
        self.device = torch.device("standin:0")
        self.waits = self.copies = 0
        self._in_flight = []

    def _wait(self):
        self.waits += 1
        while self._in_flight:
            host, values = self._in_flight.pop()
            host.copy_(values)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        is_input_here = any(isinstance(tensor, OnDevice) for tensor in tensors)
        is_output_here = (kwargs.get("device") or self.device).type != "cpu"
        if not is_input_here and not (kwargs.get("device") and is_output_here):
            return op(*args, **kwargs)
        inner, options = tree_map_only(OnDevice, lambda tensor: tensor.values_, (args, kwargs))
        if "device" in options:
            options["device"] = torch.device("cpu")

        if op is aten.copy_.default and args[0].device != args[1].device:
            self.copies += 1
            if not any(args[2:]):
                self._wait()
            elif args[0].is_cpu:
                args[0].view(torch.uint8).fill_(255)
                self._in_flight.append((args[0], inner[1].clone()))
                return args[0]
        elif op is aten._to_copy.default and is_input_here != is_output_here:
            self.copies += 1
            if not kwargs.get("non_blocking"):
                self._wait()
        elif op in (aten._local_scalar_dense.default, aten.equal.default):
            self._wait()
        else:
            assert not any(t.is_cpu and t.dim() for t in tensors), f"{op} mixes devices"

        result = op(*inner, **options)
        if op._schema.is_mutable and op._schema.returns and torch.is_tensor(result):
            return kwargs.get("out", args[0])
        if not is_output_here:
            return result
        result = tree_map_only(torch.Tensor, OnDevice, result)
        return return_and_correct_aliasing(op, args, kwargs, result) if op.is_view else result
