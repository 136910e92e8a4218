"""Sees where operators find their weights, and what they leave on the device."""

import contextlib
import ctypes
import mmap

import torch
from tidegate.torch._pager import Kind, is_paged, kind_of
from tidegate.torch._patches import wrapper_behind
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_libc = ctypes.CDLL(None)


def _protect(storage, access):
    head = storage.data_ptr() % mmap.PAGESIZE
    start, size = (
        ctypes.c_void_p(storage.data_ptr() - head),
        ctypes.c_size_t(head + storage.nbytes()),
    )
    assert _libc.mprotect(start, size, access) == 0


def _pager_of(model):
    wrapper = next(vars(m)["_apply"] for m in model.modules() if "_apply" in vars(m))
    return wrapper_behind(wrapper).around.__self__._residence.pager


@contextlib.contextmanager
def unreadable_homes(model):
    """An operator that the pager misses then crashes, where it would have read the right values.

    On a GPU a paged weight points nowhere anyway. Buffers are left alone, since on the CPU what is
    written is written at home.
    """
    plain = [p for p in model.parameters() if p.is_cpu and type(p) is torch.nn.Parameter]
    homes = [p.untyped_storage() for p in plain if is_paged(p)]
    homes = [storage for storage in homes if kind_of(storage) != Kind.SCRATCH]
    if homes:
        # As at the start of a call: what was written to homes has to be read from them.
        pager = _pager_of(model)
        pager.begin_call(ends_pass=False)
        pager.end_call(nested=False)
    try:
        for storage in homes:
            _protect(storage, 0)
        yield
    finally:
        for storage in homes:
            _protect(storage, mmap.PROT_READ | mmap.PROT_WRITE)


class Results(TorchDispatchMode):
    """Remembers the results of operators that have at least this many elements."""

    def __init__(self, elements):
        super().__init__()
        self._elements = elements
        self._storages = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            is_large = type(tensor) is torch.Tensor and tensor.numel() >= self._elements
            if is_large and not func.is_view:
                self._storages.add(StorageWeakRef(tensor.untyped_storage()))
        return result

    def on_device(self):
        """How many of them are alive, and not at home."""
        alive = [torch.UntypedStorage._new_with_weak_ptr(weak.cdata) for weak in self._storages]
        return sum(storage is not None and not is_paged(storage) for storage in alive)
