"""Makes the pool PyTorch's CUDA allocator."""

import ctypes
from collections.abc import Sequence

import torch

from tidegate import _abi, _c
from tidegate._errors import Error
from tidegate._runtime import Runtime
from tidegate._tracer import Traced, open_tracer

# A hook that is not set does nothing, and without the first memory is reused too early.
HOOKS = {
    "set_record_stream_fn": "tg_torch_record_stream",
    "set_reset_fn": "tg_torch_empty_cache",
    "set_memory_fraction_fn": "tg_torch_set_memory_fraction",
    "set_begin_allocate_to_pool": "tg_torch_refuse_capture",
}
_STATS = "live", "pending", "reserved", "peak_live", "peak_reserved"


class Pool(Traced):
    """The pool that serves PyTorch on one GPU."""

    def __init__(self, device: str, budget: int, tracer: _c.Handle | None = None) -> None:
        super().__init__(tracer)
        self._runtime = Runtime(device, tracer=tracer)
        self._runtime.set_budget(budget)
        _c.check(_c.library.tg_torch_attach(self._runtime))

    def stats(self) -> dict[str, int]:
        """Bytes as requested (live), freed but still in use (pending), and held (reserved)."""
        stats = _abi.tg_memory_stats()
        _c.api.tg_pool_stats(self._runtime, -1, ctypes.byref(stats))
        return {f"{name}_bytes": getattr(stats, name) for name in _STATS}

    def reset_peaks(self) -> None:
        _c.api.tg_pool_reset_peaks(self._runtime, -1)


#: By the number of the GPU. They are never closed, because tensors outlive the interpreter.
installed: dict[int, Pool] = {}


def _index(device: int | str | torch.device) -> int:
    parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if parsed.type != "cuda":
        raise ValueError(f"the allocator serves CUDA devices, not {parsed}")
    return parsed.index or 0


def install_allocator(
    budget: int | float | str | None = None,
    *,
    devices: Sequence[int | str | torch.device] = (0,),
    trace: bool = False,
) -> dict[int, Pool]:
    """Makes the pool PyTorch's CUDA allocator for good. Call it before PyTorch first uses CUDA.

    Each of `devices` gets a pool with that budget, and no other GPU can be used. The pools are
    returned by the number of their GPU, for `stats()`, since PyTorch's own statistics now raise.
    With `trace`, any of them can `write_trace()` and `write_snapshot()` for all.
    """
    limit = 0 if budget is None else _c.size("budget", budget)
    if budget is not None and limit == 0:
        raise ValueError("budget is 0, in which nothing fits. For no limit, give None.")
    if isinstance(devices, int | str | torch.device) or not devices:
        raise ValueError(f"devices is {devices!r}, but must list the GPUs to serve, as [0] does")
    indices = sorted({_index(device) for device in devices})
    tracer = open_tracer(trace)
    if installed:
        raise Error("the allocator is already installed")
    if not torch.cuda.is_available():
        raise Error(
            f"there is no CUDA allocator to replace: PyTorch {torch.__version__} finds no GPU"
        )
    if torch.cuda.is_initialized():
        raise Error(
            "it is too late: PyTorch has already used CUDA, and keeps its own allocator. Call "
            "install_allocator() first, even before torch.cuda.set_device()."
        )
    pools = {index: Pool(f"cuda:{index}", limit, tracer) for index in indices}
    allocator = torch.cuda.memory.CUDAPluggableAllocator(_c.PATH, "tg_torch_alloc", "tg_torch_free")
    for setter, hook in HOOKS.items():
        address = ctypes.cast(_c.library[hook], _c.Pointer).value
        getattr(allocator.allocator(), setter)(address)
    torch.cuda.memory.change_current_allocator(allocator)
    installed.update(pools)
    return dict(pools)
