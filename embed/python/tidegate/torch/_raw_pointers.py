"""Serves kernels that bypass the dispatcher, such as Triton's, with weights paged on a GPU.

Such a storage has a device address only while it is exposed. Inside a module's call or a node of
the backward pass, `data_ptr()` exposes it until that ends. Anywhere else it gives the address of
the home, which is unique and lasting, as the libraries that compare addresses need.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from tidegate.torch._pager import Exposures, export_home, is_paged


class _Thread(threading.local):
    #: Those of the innermost call that may run such a kernel.
    exposures: Exposures | None = None


_thread = _Thread()


def _expose_for_node(written: Sequence[UntypedStorage], read: Sequence[UntypedStorage]) -> None:
    """The backward pass owns the exposure, so it ends even if the node fails."""
    exposures = Exposures()
    torch.autograd.Variable._execution_engine.queue_callback(exposures.clear)
    reference = weakref.ref(exposures)

    def end(*_: object) -> None:
        if (alive := reference()) is not None:
            alive.clear()

    torch._C._current_autograd_node().register_hook(end)
    exposures.add(written, read)


def call_exposing(
    written: Sequence[UntypedStorage], read: Sequence[UntypedStorage], call: Callable[[], Any]
) -> Any:
    """These are exposed from the start, for C++ kernels, which do not ask through Python."""
    outer, exposures = _thread.exposures, Exposures()
    try:
        _thread.exposures = exposures
        if written or read:
            exposures.add(written, read)
        result = call()
    finally:
        _thread.exposures = outer
        exposures.clear()
    node = getattr(result, "grad_fn", None)
    if read and isinstance(node, torch.autograd.function.BackwardCFunction):
        node.register_prehook(lambda _: _expose_for_node((), read))
    return result


def _address_of(storage: UntypedStorage) -> int:
    # Nothing says what the caller will do with the address, so the storage counts as written.
    if _thread.exposures is not None:
        _thread.exposures.add([storage])
    elif torch._C._current_autograd_node() is not None:
        _expose_for_node([storage], ())
    else:
        return export_home(storage)
    return int(torch._C.StorageBase.data_ptr(storage))  # type: ignore[attr-defined]


@functools.cache
def install() -> None:
    """For the rest of the process. Tensors that are not paged on a GPU behave as before."""
    tensor_address, storage_address = Tensor.data_ptr, UntypedStorage.data_ptr
    export = Tensor.__dlpack__

    @functools.wraps(tensor_address)
    def data_ptr(tensor: Tensor) -> int:
        if not is_paged(tensor) or not tensor.is_cuda or tensor.numel() == 0:
            return tensor_address(tensor)
        start = int(tensor.storage_offset()) * tensor.element_size()
        return _address_of(tensor.untyped_storage()) + start

    @functools.wraps(storage_address)
    def storage_data_ptr(storage: UntypedStorage) -> int:
        paged = is_paged(storage) and storage.is_cuda
        return _address_of(storage) if paged else storage_address(storage)

    def refuse_if_paged(tensor: Tensor) -> Tensor:
        if is_paged(tensor) and tensor.is_cuda:
            raise BufferError(
                "an offloaded tensor has no lasting address on the GPU. Export a clone() of it"
            )
        return tensor

    @functools.wraps(export)
    def dlpack(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        return export(refuse_if_paged(tensor), *args, **kwargs)

    # The format that pickle uses is written through a raw pointer.
    write_file = UntypedStorage._write_file

    def write_through_the_cpu(storage: UntypedStorage, *args: Any) -> Any:
        return write_file(storage.cpu() if is_paged(storage) else storage, *args)  # type: ignore[no-untyped-call]

    interface = vars(Tensor)["__cuda_array_interface__"].fget
    for owner, name, value in (
        (Tensor, "data_ptr", data_ptr),
        (UntypedStorage, "data_ptr", storage_data_ptr),
        (UntypedStorage, "_write_file", write_through_the_cpu),
        (Tensor, "__dlpack__", dlpack),
        (Tensor, "__cuda_array_interface__", property(lambda t: interface(refuse_if_paged(t)))),
    ):
        setattr(owner, name, value)
