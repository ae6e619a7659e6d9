"""A device that stands in for a GPU. It counts waits and copies, and finishes copies late."""

import contextlib
import threading
import types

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


class Stream:
    """A side stream. Its copies read their sources only when somebody waits for them."""

    def __init__(self, stand_in):
        self._stand_in = stand_in
        self.awaited = 0  # So many of the main stream's operations.
        self.copies = []

    def wait_stream(self, main):
        self.awaited = main.operations

    def record_event(self):
        copies, self.copies = self.copies, []

        def synchronize():
            self._stand_in.side_may_finish.wait()
            for host, values in copies:
                host.copy_(values)

        return types.SimpleNamespace(synchronize=synchronize)


class StandIn(TorchDispatchMode):
    """It changes PyTorch for good, so give it a process of its own."""

    def __init__(self):
        super().__init__()
        backend_registration._setup_privateuseone_for_python_backend("standin")
        self.device = torch.device("standin:0")
        self.waits = self.copies = self.bytes_copied = self.operations = 0
        self.side_may_finish = threading.Event()
        self.side_may_finish.set()
        self._in_flight = []
        self._side = None
        self._made_at = {}  # By the address of a storage, in operations.
        torch.standin.Stream = lambda device: Stream(self)
        torch.standin.current_stream = lambda device: self
        torch.standin.stream = self._on_side

    @contextlib.contextmanager
    def _on_side(self, stream):
        self._side = stream
        yield
        self._side = None

    def _copy_on_side(self, host, values):
        made_at = self._made_at[values.untyped_storage().data_ptr()]
        assert made_at <= self._side.awaited, "a side stream reads what may not be computed yet"
        self._side.copies.append((host, values))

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
            self.bytes_copied += inner[0].nbytes
            if not any(args[2:]):
                self._wait()
            elif args[0].is_cpu:
                args[0].view(torch.uint8).fill_(255)
                if self._side is None:
                    self._in_flight.append((args[0], inner[1].clone()))
                else:
                    self._copy_on_side(*inner[:2])
                return args[0]
        elif op is aten._to_copy.default and is_input_here != is_output_here:
            self.copies += 1
            self.bytes_copied += inner[0].nbytes
            if not kwargs.get("non_blocking"):
                self._wait()
        elif op in (aten._local_scalar_dense.default, aten.equal.default):
            self._wait()
        else:
            assert not any(t.is_cpu and t.dim() for t in tensors), f"{op} mixes devices"

        result = op(*inner, **options)
        self.operations += 1
        if torch.is_tensor(result) and not op.is_view and result.layout is torch.strided:
            self._made_at[result.untyped_storage().data_ptr()] = self.operations
        if op._schema.is_mutable and op._schema.returns and torch.is_tensor(result):
            return kwargs.get("out", args[0])
        if not is_output_here:
            return result
        result = tree_map_only(torch.Tensor, OnDevice, result)
        return return_and_correct_aliasing(op, args, kwargs, result) if op.is_view else result
