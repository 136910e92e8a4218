"""Serves code that bypasses the dispatcher: Triton's kernels, ctypes, and DLPack's consumers.

A storage that is paged on a GPU has a device address only while it is exposed. Inside a module's
call or a node of the backward pass, `data_ptr()` exposes it until that ends. Anywhere else it gives
the address of the home, which is unique and lasting, as the libraries that compare addresses need.
On either device, an ordinary storage whose address has been taken is no longer moved.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils.dlpack
from torch import Tensor, UntypedStorage

from tidegate._c import api
from tidegate._errors import Error
from tidegate.torch._exposures import Exposures
from tidegate.torch._frames import never_compiled
from tidegate.torch._pager import export_home, is_paged, note_address_taken

# An attribute of a storage.
_EXPORTED = "_tidegate_exported"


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


def _address_on_a_gpu(paged: UntypedStorage) -> int:
    # Nothing says what the caller will do with the address, so the storage counts as written.
    if _thread.exposures is not None:
        _thread.exposures.add([paged])
    elif torch._C._current_autograd_node() is not None:
        _expose_for_node([paged], ())
    else:
        return export_home(paged)
    return int(torch._C.StorageBase.data_ptr(paged))  # type: ignore[attr-defined]


def storage_of(tensor: object) -> UntypedStorage | None:
    if not isinstance(tensor, Tensor):
        return None
    with torch._C.DisableTorchFunction():
        is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        return (
            tensor.untyped_storage() if torch._C._has_storage(tensor) and not is_wrapped else None
        )


def _check_home(storage: UntypedStorage | None) -> None:
    """Raises if its memory maps a checkpoint that has been overwritten or truncated."""
    if storage is not None and is_paged(storage) and not storage.is_cuda:
        api.tg_home_check(torch._C.StorageBase.data_ptr(storage))  # type: ignore[attr-defined]


def _checking_home(read: Callable[..., Any]) -> Callable[..., Any]:
    @never_compiled
    @functools.wraps(read)
    def checked(value: Tensor | UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        _check_home(value if isinstance(value, UntypedStorage) else storage_of(value))
        return read(value, *args, **kwargs)

    return checked


def _is_paged_on_a_gpu(storage: UntypedStorage) -> bool:
    """It is asked whenever the storage's address is, and tells the pager so."""
    note_address_taken(storage)
    _check_home(storage)
    return is_paged(storage) and storage.is_cuda


def _refuse_on_a_gpu(storage: UntypedStorage) -> UntypedStorage:
    if _is_paged_on_a_gpu(storage):
        raise BufferError(
            "an offloaded tensor has no lasting address on the GPU. Use a clone() of it"
        )
    return storage


def is_exported(storage: UntypedStorage) -> bool:
    """Whether an array may ever have been made of it. NumPy's mark is that it cannot be resized."""
    return _EXPORTED in vars(storage) or (storage.device.type == "cpu" and not storage.resizable())


def _exporting(export: Callable[..., Any]) -> Callable[..., Any]:
    @never_compiled
    @functools.wraps(export)
    def checked(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (storage := storage_of(tensor)) is not None:
            vars(_refuse_on_a_gpu(storage))[_EXPORTED] = True
        return export(tensor, *args, **kwargs)

    return checked


def wrap_const_data_ptr(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Older releases of PyTorch have no such method."""
    name = "const_data_ptr"
    if hasattr(Tensor, name):
        setattr(Tensor, name, wrap(getattr(Tensor, name)))


@functools.cache
def watch_exports() -> None:
    """For the rest of the process."""
    interface = vars(Tensor)["__cuda_array_interface__"].fget
    to_dlpack = _exporting(torch._C._to_dlpack)
    for owner, name, value in (
        (Tensor, "__dlpack__", _exporting(Tensor.__dlpack__)),
        (Tensor, "__cuda_array_interface__", property(_exporting(interface))),
        (torch, "to_dlpack", to_dlpack),
        (torch.utils.dlpack, "to_dlpack", to_dlpack),
    ):
        setattr(owner, name, value)


@functools.cache
def watch_addresses() -> None:
    """For the rest of the process. Tensors that are not paged on a GPU give what they did."""
    tensor_address, storage_address = Tensor.data_ptr, UntypedStorage.data_ptr
    write_file, share_cuda = UntypedStorage._write_file, UntypedStorage._share_cuda_

    @never_compiled
    @functools.wraps(tensor_address)
    def data_ptr(tensor: Tensor) -> int:
        storage = storage_of(tensor)
        if storage is None or not _is_paged_on_a_gpu(storage) or tensor.numel() == 0:
            return tensor_address(tensor)
        return _address_on_a_gpu(storage) + int(tensor.storage_offset()) * tensor.element_size()

    @never_compiled
    @functools.wraps(storage_address)
    def storage_data_ptr(storage: UntypedStorage) -> int:
        """It serves to tell storages apart, as torch.save() does for a whole model at once."""
        if not _is_paged_on_a_gpu(storage):
            return storage_address(storage)
        try:
            return export_home(storage)
        except Error:
            # It is exposed already, so its home cannot be brought up to date.
            return _address_on_a_gpu(storage)

    @never_compiled
    def share(storage: UntypedStorage) -> Any:
        return share_cuda(_refuse_on_a_gpu(storage))  # type: ignore[no-untyped-call]

    @never_compiled
    def write_through_the_cpu(storage: UntypedStorage, *args: Any) -> Any:
        """The format that pickle uses is written through a raw pointer."""
        return write_file(storage.cpu() if is_paged(storage) else storage, *args)  # type: ignore[no-untyped-call]

    for owner, name, value in (
        (Tensor, "data_ptr", data_ptr),
        (Tensor, "tolist", _checking_home(Tensor.tolist)),
        (Tensor, "numpy", _checking_home(Tensor.numpy)),
        (Tensor, "apply_", _checking_home(Tensor.apply_)),
        (UntypedStorage, "data_ptr", storage_data_ptr),
        (UntypedStorage, "_share_cuda_", share),
        (UntypedStorage, "_write_file", write_through_the_cpu),
        (UntypedStorage, "resize_", _checking_home(UntypedStorage.resize_)),
    ):
        setattr(owner, name, value)
    wrap_const_data_ptr(_checking_home)
