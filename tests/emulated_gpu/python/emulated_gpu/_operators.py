"""Decides which of PyTorch's operators the emulated GPU replaces, and replaces them."""

import ctypes

import torch

from emulated_gpu import _composites, _native, _patches

#: These have CUDA code that launches no kernel, so it runs as it is. So does that of views.
_KEPT = {
    "_efficientzerotensor",
    "_fused_sdp_choice",
    "_local_scalar_dense",
    "_resize_output_",
    "_use_cudnn_ctc_loss",
    "_use_miopen_ctc_loss",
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


def install():
    kernels = ctypes.CDLL(_native.FOLDER / "operators.so")
    for name in torch._C._dispatch_get_all_op_names():
        if name in _SHARED or _launches_kernels(name):
            kernels.TidegateEmulateOperator(name.encode())
    for name, function in _composites.KERNELS.items():
        _library.impl(name, function, "CUDA")
    ctypes.pythonapi.Py_AtExit(kernels.TidegateStopOperators)
    _patches.avoid_nvidia_libraries()
    _patches.drop_fills_before_capture(kernels)
