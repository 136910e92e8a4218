"""Tagged memory, which can be paused: it gives its pages back, and keeps its addresses."""

import contextlib
import ctypes
import dataclasses
import os
import threading
from collections.abc import Iterable, Iterator
from typing import Literal

import torch

from tidegate import _abi, _c
from tidegate._errors import Error
from tidegate.torch import _allocator, _extension, _total
from tidegate.torch._serial_loading import serial_loading

_Kind = Literal["cpu", "cuda"]

# By process: each tag, in the order of first use, with the kinds of device that have it.
_known: dict[int, dict[str, set[_Kind]]] = {}
# Each thread's present tag, under the name of the kind of device.
_current = threading.local()
# The process, kind of device and tag of each block of tagged() that any thread is in.
_blocks: list[tuple[int, _Kind, str]] = []


@dataclasses.dataclass(frozen=True)
class TagStats:
    """One tag's memory, added up over the devices."""

    paused: bool
    #: The size of its tensors, whether or not they are paused.
    live_bytes: int
    #: What it holds of the devices' memory.
    reserved_bytes: int
    #: What the host holds of its contents while it is paused.
    saved_bytes: int


def _tags() -> dict[str, set[_Kind]]:
    return _known.setdefault(os.getpid(), {})


def _choose_kind(device: object) -> _Kind:
    if device not in (None, "cpu", "cuda"):
        raise ValueError(f'device is {device!r}, but must be "cpu" or "cuda"')
    installed = {_allocator.kind_of(served) for served in _allocator.installed_pools()}
    kind: _Kind
    for kind in ("cuda", "cpu"):
        if kind in installed and device in (None, kind):
            return kind
    arguments = 'devices=["cpu"]' if device == "cpu" else ""
    raise Error(f"tags need the allocator. Call install_allocator({arguments}) first")


def _check_name(tag: object) -> None:
    if not isinstance(tag, str):
        raise TypeError(f"a tag must be a string, not {tag!r}")
    if not tag:
        raise ValueError("the tag is empty")


def _set_tag(kind: _Kind, tag: str) -> None:
    _extension.call(kind, f"tg_pytorch_{kind}_set_tag", _c.text(tag))
    setattr(_current, kind, tag)


@contextlib.contextmanager
def _excluding_totals(kind: _Kind, tag: str) -> Iterator[None]:
    """A total moves tensors itself, and can neither count tagged ones nor make room for them."""
    block = os.getpid(), kind, tag
    with _total.changing:
        for total in _total.totals():
            if total.device.type == kind:
                raise Error(
                    f"memory cannot be tagged while {total.device} is under a total budget, which "
                    "moves tensors itself. Call remove() on the models' handles first"
                )
        _blocks.append(block)
    try:
        yield
    finally:
        _blocks.remove(block)


def check_no_tags(device: torch.device) -> None:
    """Raises if tags rule out a total on the device. Hold `_total.changing`."""
    refusal = f"{device} cannot have a total budget, which moves tensors itself,"
    for process, kind, tag in list(_blocks):
        if (process, kind) == (os.getpid(), device.type):
            raise Error(f"{refusal} while a thread is in tagged({tag!r}). Leave that block first")
    pool = _allocator.installed_pools().get("cpu" if device.type == "cpu" else device.index)
    for tag in list(_tags()):
        if pool is not None and _stats_of(tag, [pool]).live_bytes:
            raise Error(
                f"{refusal} while the tag {tag!r} holds memory there. Delete its tensors and "
                "graphs first, or give offload() only a budget"
            )


@contextlib.contextmanager
def tagged(tag: str | None, *, device: _Kind | None = None) -> Iterator[None]:
    """Tags the memory that this thread allocates in the block, so that it can be paused.

    Args:
        tag: Any name. None leaves the memory untagged, inside another such block.
        device: Whose tensors are tagged: "cuda" or "cpu". By default it is "cuda" if the
            allocator is installed for GPUs.

    Raises:
        tidegate.Error: `install_allocator()` has not been called, or a total budget is in force.
    """
    if tag is not None:
        _check_name(tag)
    kind = _choose_kind(device)
    outer = getattr(_current, kind, "")
    excluding = contextlib.nullcontext() if tag is None else _excluding_totals(kind, tag)
    # The weights that transformers' own threads loaded would get no tag.
    with excluding, serial_loading():
        try:
            _set_tag(kind, tag or "")
            if tag is not None:
                _tags().setdefault(tag, set()).add(kind)
            yield
        finally:
            _set_tag(kind, outer)


def _select(names: tuple[str, ...]) -> list[tuple[str, _Kind]]:
    known = dict(_tags())
    for name in names:
        _check_name(name)
        if name not in known:
            raise ValueError(f"there is no tag {name!r}. The tags are {list(known)}")
    return [(name, kind) for name in names or known for kind in sorted(known[name])]


def pause(*tags: str, keep: bool = True) -> None:
    """Gives the memory of these tags, or of all, back to the system. It first waits for the GPUs.

    Until `resume()`, any use of their tensors' contents is a fault that ends the process or its
    CUDA context. The tensors may be deleted. A tag that is paused already stays as it is.

    Args:
        keep: True saves the contents in host memory. After False they are arbitrary bytes.
    """
    if not isinstance(keep, bool):
        raise TypeError(f"keep must be True or False, not {keep!r}")
    for tag, kind in _select(tags):
        _extension.call(kind, f"tg_pytorch_{kind}_pause", _c.text(tag), keep)


def resume(*tags: str) -> None:
    """Brings these tags, or all, back at the same addresses, so that CUDA graphs stay valid.

    Raises:
        torch.OutOfMemoryError: A tag does not fit. It and the later ones stay paused, and have
            lost nothing.
    """
    for tag, kind in _select(tags):
        _extension.call(kind, f"tg_pytorch_{kind}_resume", _c.text(tag))


def _stats_of(tag: str, pools: Iterable[_allocator.Pool]) -> TagStats:
    paused, live, reserved, saved = False, 0, 0, 0
    for pool in pools:
        info, stats = _abi.tg_tag_info(), _abi.tg_memory_stats()
        with contextlib.suppress(FileNotFoundError):  # This device does not have the tag.
            _c.api.tg_tag_describe(pool.runtime, -1, _c.text(tag), ctypes.byref(info))
            _c.api.tg_tag_stats(pool.runtime, -1, _c.text(tag), ctypes.byref(stats))
        paused |= bool(info.paused)
        live += stats.live
        reserved += stats.reserved
        saved += info.saved
    return TagStats(paused, live, reserved, saved)


def tag_stats() -> dict[str, TagStats]:
    """Every tag that `tagged()` has been given, with its state and its sizes."""
    pools = _allocator.installed_pools().values()
    return {tag: _stats_of(tag, pools) for tag in list(_tags())}
