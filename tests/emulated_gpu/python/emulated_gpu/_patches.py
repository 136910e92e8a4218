"""The few changes to PyTorch's Python side that a program needs in order to run unmodified."""

import functools

import torch


def avoid_nvidia_libraries():
    """Makes PyTorch choose ordinary operators over cuDNN, fused attention and NCCL."""
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    # DataParallel, which Trainer uses by itself on two devices, needs only these of NCCL.
    torch.cuda.nccl.is_available = lambda tensors: False
    torch._C._broadcast = _broadcast
    torch._C._broadcast_coalesced = _broadcast_coalesced


def _broadcast(tensor, devices):
    return [tensor if tensor.get_device() == d else tensor.detach().cuda(d) for d in devices]


def _broadcast_coalesced(tensors, devices, buffer_size):
    return [[_broadcast(tensor, [device])[0] for tensor in tensors] for device in devices]


def drop_fills_before_capture(kernels):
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
