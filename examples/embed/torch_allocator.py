"""Makes Tidegate's pool PyTorch's CUDA allocator: torch_allocator.py PATH/libtidegate.so"""

import ctypes
import sys

import torch

TG_IMPORT_LAZY = 1
HOOKS = {
    "set_record_stream_fn": "tg_torch_record_stream",
    "set_reset_fn": "tg_torch_empty_cache",
    "set_memory_fraction_fn": "tg_torch_set_memory_fraction",
    "set_begin_allocate_to_pool": "tg_torch_refuse_capture",
}


class Options(ctypes.Structure):
    """The start of tg_runtime_options. The rest keeps its defaults."""

    _fields_ = [
        ("struct_size", ctypes.c_size_t),
        ("device", ctypes.c_char_p),
        ("budget", ctypes.c_uint64),
        ("host_budget", ctypes.c_uint64),
        ("granule", ctypes.c_uint64),
        ("polling", ctypes.c_int32),
        ("foreign_streams", ctypes.c_int32),
    ]


def attach(library: ctypes.CDLL, device: str, budget: int) -> ctypes.c_void_p:
    """Opens the runtime that serves one device. It is never closed."""
    # PyTorch never destroys its own streams. Retire an ExternalStream before destroying it.
    options = Options(
        ctypes.sizeof(Options), device.encode(), budget, foreign_streams=TG_IMPORT_LAZY
    )
    runtime = ctypes.c_void_p()
    status = library.tg_runtime_open(ctypes.byref(options), ctypes.byref(runtime))
    if status or library.tg_torch_attach(runtime):
        library.tg_last_error.restype = ctypes.c_char_p
        raise RuntimeError(library.tg_last_error().decode())
    return runtime


def install(path: str, device: str, budget: int) -> ctypes.c_void_p:
    """Call it before PyTorch first uses CUDA. Returns the runtime, for tg_pool_stats()."""
    library = ctypes.CDLL(path)
    runtime = attach(library, device, budget)
    allocator = torch.cuda.memory.CUDAPluggableAllocator(path, "tg_torch_alloc", "tg_torch_free")
    for setter, hook in HOOKS.items():
        getattr(allocator.allocator(), setter)(ctypes.cast(library[hook], ctypes.c_void_p).value)
    torch.cuda.memory.change_current_allocator(allocator)
    return runtime


if __name__ == "__main__":
    install(sys.argv[1], "cuda:0", budget=1 << 30)
    print(torch.ones(1 << 20, device="cuda:0").sum().item())
