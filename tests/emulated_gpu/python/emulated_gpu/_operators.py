"""Decides which of PyTorch's operators the emulated GPU replaces, and replaces them."""

import ctypes
import functools

import torch

from emulated_gpu import _composites, _native

#: These have CUDA code that launches no kernel, so it runs as it is. So does that of views.
_KEPT = {
    "_efficientzerotensor",
    "_fused_sdp_choice",
    "_local_scalar_dense",
    "_resize_output_",
    "empty",
    "empty_strided",
    "is_set_to",
    "record_stream",
    "resize_",
    "set_",
}

#: These have one implementation for all devices, which calls a CUDA kernel or cuDNN directly.
_SHARED = {"aten::_convolution", "aten::convolution", "aten::copy_"}

# Dropping this would undo its registrations.
_library = torch.library.Library("aten", "IMPL")


def _launches_kernels(full_name):
    if not full_name.startswith("aten::"):
        return False
    if not torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CUDA"):
        return False
    name, _, overload = full_name.partition(".")
    results = torch._C._get_schema(name, overload).returns
    is_view = any(r.alias_info is not None and not r.alias_info.is_write for r in results)
    return not is_view and name.removeprefix("aten::") not in _KEPT


def _drop_fills_before_capture(kernels):
    """Removes a race of PyTorch's own, which every program with a graph would otherwise report.

    capture_begin() fills the generator's seed and offset on the capturing stream. replay() fills
    them again on its own stream, and nothing orders the two. Only the second values are ever read.
    """
    capture_begin = torch.cuda.CUDAGraph.capture_begin

    @functools.wraps(capture_begin)
    def without_fills(*args, **kwargs):
        kernels.TidegateDropOperators(True)
        try:
            return capture_begin(*args, **kwargs)
        finally:
            kernels.TidegateDropOperators(False)

    torch.cuda.CUDAGraph.capture_begin = without_fills


def install():
    kernels = ctypes.CDLL(_native.FOLDER / "operators.so")
    for name in torch._C._dispatch_get_all_op_names():
        if name in _SHARED or _launches_kernels(name):
            kernels.TidegateEmulateOperator(name.encode())
    for name, function in _composites.KERNELS.items():
        _library.impl(name, function, "CUDA")
    _drop_fills_before_capture(kernels)
    ctypes.pythonapi.Py_AtExit(kernels.TidegateStopOperators)

    # With these off, PyTorch chooses operators that the CPU has too.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
