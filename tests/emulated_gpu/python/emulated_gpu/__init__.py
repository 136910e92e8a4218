"""What a test can ask of the emulated GPU. See docs/emulated-gpu.md.

A program needs none of this to run there. The package can be imported only in an emulated process.
"""

import atexit
import collections
import mmap

from emulated_gpu import _native

__all__ = ["Gate", "calls", "set_granularity", "take_races"]


def take_races():
    """Returns the messages of the races so far, which then no longer make the run fail."""
    return [message.decode() for message in iter(_native.take_race, None)]


def calls():
    """Counts the calls so far by function, as in "cudaMalloc" and "cuMemMap".

    Subtract two results for the calls in between. A runtime call does not also count as a driver
    call, and an operator counts as one "cudaLaunchKernel".
    """
    lines = map(str.split, _native.calls().decode().splitlines())
    return +collections.Counter({name: int(count) for name, count in lines})


def set_granularity(size):
    """Sets the unit in which this process maps device memory, which is 2 MiB at first.

    A budget counts whole units, so a tiny model needs a smaller one to be offloaded. Call this
    before Tidegate opens a device.
    """
    if size < mmap.PAGESIZE or size & (size - 1):
        raise ValueError(f"the granularity is {size}; it must be a power of two, at least a page")
    _native.set_granularity(size)


class Gate:
    """Holds later work on a `torch.cuda.Stream`, by default the current one, until it is opened.

    Leaving a `with` block opens it. Until then, whatever waits for that stream waits for ever: that
    includes `cudaFree`, and so PyTorch's `empty_cache()`.
    """

    def __init__(self, stream=None):
        if stream is None:
            import torch

            stream = torch.cuda.current_stream()
        self._gate = _native.hold_stream(stream.cuda_stream, stream.device.index)
        if self._gate is None:
            raise RuntimeError(f"cannot hold {stream}")
        atexit.register(self.open)

    def open(self):
        gate, self._gate = self._gate, None
        if gate is not None:
            atexit.unregister(self.open)
            _native.open_gate(gate)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.open()
