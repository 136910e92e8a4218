"""Makes the pool PyTorch's allocator, on GPUs and on the CPU."""

import ctypes
import functools
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Literal

import torch

from tidegate import _abi, _c
from tidegate._errors import Error
from tidegate._runtime import Runtime, runtime_of
from tidegate._tracer import Traced, open_tracer
from tidegate.torch import _extension, _sharing

#: The number of a GPU, or the CPU.
Device = int | Literal["cpu"]

_GRANULE = 2 << 20
_STATS = "live", "pending", "reserved", "peak_live", "peak_reserved"


class Pool(Traced):
    """The pool that serves PyTorch on one device."""

    def __init__(self, device: Device, runtime: Runtime, tracer: _c.Handle | None) -> None:
        super().__init__(tracer)
        self.runtime = runtime
        self._device = device

    def stats(self) -> dict[str, int]:
        """Bytes as requested (live), freed but still in use (pending), and held (reserved)."""
        stats = self._stats()
        return {f"{name}_bytes": getattr(stats, name) for name in _STATS}

    def _call(self, name: str, *arguments: object) -> None:
        kind, index = kind_of(self._device), -1 if self._device == "cpu" else self._device
        _extension.call(kind, f"tg_pytorch_{kind}_{name}", index, *arguments)

    def _stats(self) -> _abi.tg_memory_stats:
        stats = _abi.tg_memory_stats()
        self._call("stats", ctypes.byref(stats))
        return stats

    def budget(self) -> int:
        """The most that it may hold, or 0 if there is no limit."""
        return int(self._stats().budget)

    def supply(self) -> _c.Pointer:
        """The interface through which a total oversees it."""
        kind = kind_of(self._device)
        function = _extension.load(kind)[f"tg_pytorch_{kind}_supply"]
        function.restype = _c.Pointer
        return _c.Pointer(function() if kind == "cpu" else function(self._device))

    def reset_peaks(self) -> None:
        self._call("reset_peaks")

    def trim(self) -> None:
        """Gives free memory back to the system, if no work can use it after a millisecond."""
        self._call("trim")


# By process, since a forked child may install a pool of its own for the CPU. The runtimes must
# never be closed, because tensors outlive the interpreter.
_installed: dict[int, dict[Device, Pool]] = {}
_installing = threading.Lock()


def _renew_lock() -> None:
    """The thread that held it at the fork is not in the child."""
    global _installing
    _installing = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)


def _trim_before_fork(owner: int) -> None:
    """A child would otherwise keep a copy of each free page that its parent uses again."""
    if os.getpid() == owner:
        _installed[owner]["cpu"].trim()


def _install_on_gpus(runtimes: Mapping[Device, Runtime]) -> None:
    handles = (_c.Pointer * torch.cuda.device_count())()
    for device, runtime in runtimes.items():
        if device != "cpu":
            handles[device] = runtime._as_parameter_
    _extension.call("cuda", "tg_pytorch_install_cuda", handles, len(handles))
    _sharing.install()


def _parse(device: object) -> Device:
    is_index = isinstance(device, int) and not isinstance(device, bool)
    name = f"cuda:{device}" if is_index else device
    try:
        parsed = torch.device(name)  # type: ignore[call-overload]
    except (RuntimeError, TypeError):
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda"):
        raise ValueError(f'devices has {device!r}, but takes only "cpu", "cuda:N" and numbers')
    # A torch.device keeps only the low byte of its index.
    return "cpu" if parsed.type == "cpu" else int(str(name).partition(":")[2] or 0)


def _choose(devices: Sequence[int | str | torch.device] | None) -> list[Device]:
    if devices is not None and (isinstance(devices, int | str | torch.device) or not devices):
        raise ValueError(
            f'devices is {devices!r}, but must list the devices to serve, as [0, "cpu"] does'
        )
    chosen = list(dict.fromkeys(map(_parse, devices or ())))
    if chosen == ["cpu"]:
        return chosen
    if not torch.cuda.is_available():
        raise Error(
            f"there is no CUDA allocator to replace: PyTorch {torch.__version__} finds no GPU. "
            'For the CPU\'s, give devices=["cpu"].'
        )
    count = torch.cuda.device_count()
    for device in chosen:
        if device != "cpu" and not 0 <= device < count:
            raise ValueError(f"devices has cuda:{device}, but PyTorch finds {count} CUDA devices")
    return chosen or list(range(count))


def install_allocator(
    budget: int | float | str | None = None,
    *,
    devices: Sequence[int | str | torch.device] | None = None,
    trace: bool = False,
) -> dict[Device, Pool]:
    """Makes the pool PyTorch's allocator for good. Older tensors stay with PyTorch's own.

    Args:
        budget: The most that each device's pool may hold: bytes, or a size such as "8GiB".
        devices: GPUs, and "cpu". By default every visible GPU, each started when it is first used.
        trace: Whether to record what any pool's `write_trace()` and `write_snapshot()` write.

    Returns:
        The pools, by the number of their GPU or by "cpu".

    Raises:
        tidegate.Error: There is no GPU, or that kind of device has its allocator already.
    """
    limit = 0 if budget is None else _c.size("budget", budget)
    if budget is not None and limit < _GRANULE:
        raise ValueError(
            f"budget is {limit} bytes, in which nothing fits: a pool grows by 2 MiB at a time. "
            "For no limit, give None."
        )
    tracer = open_tracer(trace)
    chosen = _choose(devices)
    with _installing:
        installed = _installed.setdefault(os.getpid(), {})
        kinds = {kind_of(device) for device in chosen}
        if repeated := kinds & {kind_of(device) for device in installed}:
            raise Error(f"the allocator is already installed for {min(repeated).upper()}")
        # What is likely to fail comes before anything is installed.
        for kind in kinds:
            _extension.load(kind)
        runtimes = {d: runtime_of("host" if d == "cpu" else f"cuda:{d}", tracer) for d in chosen}
        for runtime in runtimes.values():
            runtime.serve_allocators(limit)
        pools = {device: Pool(device, runtime, tracer) for device, runtime in runtimes.items()}
        if "cuda" in kinds:
            _install_on_gpus(runtimes)
            installed.update((device, pool) for device, pool in pools.items() if device != "cpu")
        if "cpu" in kinds:
            _extension.call("cpu", "tg_pytorch_install_cpu", runtimes["cpu"])
            installed["cpu"] = pools["cpu"]
            os.register_at_fork(before=functools.partial(_trim_before_fork, os.getpid()))
    return pools


def installed_pools() -> dict[Device, Pool]:
    return dict(_installed.get(os.getpid(), {}))


def pool_of(device: Device, trace: bool) -> Pool:
    """Installs the allocator for that kind of device, unless it is already."""
    installed = installed_pools()
    if all(kind_of(other) != kind_of(device) for other in installed):
        installed = install_allocator(devices=["cpu"] if device == "cpu" else None, trace=trace)
    if device not in installed:
        raise Error(
            f"a total needs the allocator on cuda:{device}, which install_allocator() left out"
        )
    return installed[device]


def kind_of(device: Device) -> _extension.Kind:
    return "cpu" if device == "cpu" else "cuda"
