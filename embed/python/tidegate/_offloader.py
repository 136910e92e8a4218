"""The C interface's offloader, which knows bytes and no framework."""

import ctypes
from collections.abc import Iterable, Sequence
from ctypes import c_char_p, c_double, c_int32, c_int64, c_size_t, c_uint32, c_uint64
from typing import NamedTuple

from tidegate import _c
from tidegate._c import Pointer

_READ = 0
_IMPORT_LAZY = 1


class RuntimeOptions(_c.Struct):
    _fields_ = [
        ("device", c_char_p),
        *((name, c_uint64) for name in ("budget", "host_budget", "granule")),
        ("polling", c_int32),
        ("foreign_streams", c_int32),
        ("backend", Pointer),
        ("check", c_int64),
        *((name, Pointer) for name in ("on_race", "on_warning", "user", "tracer")),
    ]


class _DeviceInfo(_c.Struct):
    _fields_ = [("memory", c_uint64), ("granule", c_uint64)]


class _MemoryStats(_c.Struct):
    _fields_ = [(name, c_uint64) for name in ("live", "pending", "reserved", "peak_live", "peak")]


class _Options(_c.Struct):
    _fields_ = [
        *((name, c_uint64) for name in ("reserved", "pinned_limit", "pageable", "spill_limit")),
        ("spill_dir", c_char_p),
        ("cache_files", c_int64),
    ]


class _StorageInfo(_c.Struct):
    _fields_ = [
        ("name", c_char_p),
        ("size", c_uint64),
        ("path", c_char_p),
        ("offset", c_uint64),
        ("memory", Pointer),
        ("writable", c_int32),
        ("pinned", c_int32),
        ("home", Pointer),
    ]


class Plan(_c.Struct):
    _fields_ = [
        (name, c_uint64)
        for name in (
            "resident_bytes",
            "streaming_area",
            "prefetch_depth",
            "moved_per_pass",
            "smallest_budget",
            "overlap_budget",
            "resident_budget",
        )
    ]


class Stats(_c.Struct):
    _fields_ = [
        *((name, c_uint64) for name in ("loaded", "stored", "on_device", "peak_on_device")),
        *((name, c_uint64) for name in ("pinned", "pageable", "spilled", "misses")),
        ("waited_seconds", c_double),
    ]


class _Verdict(_c.Struct):
    _fields_ = [
        ("wait_share", c_double),
        ("first_pass_wait_seconds", c_double),
        ("budget", c_uint64),
        ("text", c_char_p),
    ]


class Verdict(NamedTuple):
    """By default, that of a model with no offloader. The names are those of `--json`."""

    verdict: str = "Everything stays on the device, so compute never waits for transfers."
    wait_share: float | None = 0.0
    first_pass_wait_seconds: float = 0.0
    suggested_budget_bytes: int | None = None


_runtime_device = _c.function("tg_runtime_device", Pointer, Pointer)
_pool_stats = _c.function("tg_pool_stats", Pointer, c_int32, Pointer)
_set_budget = _c.function("tg_pool_set_budget", Pointer, c_int32, c_uint64)
_add_storage = _c.function("tg_offloader_add_storage", Pointer, Pointer, Pointer)
_add_unit = _c.function(
    "tg_offloader_add_unit", Pointer, c_char_p, Pointer, c_size_t, Pointer, c_size_t, Pointer
)
_set_order = _c.function("tg_offloader_set_order", Pointer, Pointer, Pointer, c_size_t)
_end_pass = _c.function("tg_offloader_end_pass", Pointer)
_plan = _c.function("tg_offloader_plan", Pointer, Pointer, Pointer, c_size_t)
_take_writes = _c.function("tg_offloader_take_writes", Pointer, Pointer, c_size_t, Pointer)
_flush = _c.function("tg_offloader_flush", Pointer)
_flush_storage = _c.function("tg_offloader_flush_storage", Pointer, c_uint32)
_park = _c.function("tg_offloader_park", Pointer)
_stats = _c.function("tg_offloader_stats", Pointer, Pointer)
_verdict = _c.function("tg_offloader_verdict", Pointer, c_uint64, Pointer)
_address = _c.function("tg_lease_address", Pointer, c_uint32, Pointer)


def _numbers(values: Sequence[int]) -> "ctypes.Array[c_uint32]":
    return (c_uint32 * len(values))(*values)


class Runtime(_c.Handle):
    """A device's pool and ordering service, for a framework that never destroys its streams."""

    def __init__(
        self,
        device: str,
        *,
        granule: int = 0,
        host_budget: int = 0,
        tracer: _c.Handle | None = None,
    ) -> None:
        options = RuntimeOptions(
            device=_c.text(device),
            granule=granule,
            host_budget=host_budget,
            foreign_streams=_IMPORT_LAZY,
            tracer=tracer and tracer._as_parameter_,
        )
        super().__init__("runtime", ctypes.byref(options))

    def granule(self) -> int:
        info = _DeviceInfo()
        _runtime_device(self, ctypes.byref(info))
        return int(info.granule)

    def set_budget(self, budget: int) -> None:
        _set_budget(self, -1, budget)

    def reserved(self) -> tuple[int, int]:
        """What the pool holds from the system, and the most that it has."""
        stats = _MemoryStats()
        _pool_stats(self, -1, ctypes.byref(stats))
        return stats.reserved, stats.peak


class Lease(_c.Handle):
    """Keeps a unit on the device, for work on a stream or, with none, on the host."""

    def __init__(self, offloader: "Offloader", unit: int, stream: int | None) -> None:
        if stream is None:
            super().__init__("lease", offloader, unit, _READ, needs=offloader, how="open_on_host")
        else:
            super().__init__("lease", offloader, unit, Pointer(stream), _READ, needs=offloader)

    def address(self, storage: int) -> int:
        address = Pointer()
        _address(self, storage, ctypes.byref(address))
        return address.value or 0


class Offloader(_c.Handle):
    """Storages and units are numbered from 0, in the order in which they are added."""

    def __init__(self, runtime: Runtime, *, cache: int = 0) -> None:
        """Up to `cache` bytes of pinned memory stage and keep what comes from files."""
        options = _Options(pinned_limit=cache, cache_files=cache > 0)
        super().__init__("offloader", runtime, ctypes.byref(options), needs=runtime)
        self.runtime = runtime
        self._storages = 0

    def add_storage(self, name: str, size: int, home: _c.Handle | None) -> None:
        info = _StorageInfo(name=_c.text(name), size=size, home=home and home._as_parameter_)
        _add_storage(self, ctypes.byref(info), ctypes.byref(c_uint32()))
        self._storages += 1

    def add_unit(self, name: str, reads: Sequence[int], writes: Sequence[int]) -> None:
        lists = (_numbers(reads), len(reads), _numbers(writes), len(writes))
        _add_unit(self, _c.text(name), *lists, ctypes.byref(c_uint32()))

    def set_order(self, uses: Iterable[tuple[int, int]]) -> None:
        """Each is a unit, and for how many steps its lease stays open."""
        units, steps = zip(*uses, strict=True)
        _set_order(self, _numbers(units), (c_size_t * len(steps))(*steps), len(units))

    def end_pass(self) -> None:
        _end_pass(self)

    def plan(self) -> tuple[Plan, list[bool]]:
        """Also says of each storage whether it is resident."""
        plan, resident = Plan(), (ctypes.c_bool * self._storages)()
        _plan(self, ctypes.byref(plan), resident, self._storages)
        return plan, list(resident)

    def take_writes(self, storages: Sequence[int] | None = None) -> bool:
        """Whether any of them, or of all, had been written through its home."""
        given, written = None if storages is None else _numbers(storages), c_size_t()
        _take_writes(self, given, len(storages or ()), ctypes.byref(written))
        return written.value > 0

    def flush(self, storage: int | None = None) -> None:
        if storage is None:
            _flush(self)
        else:
            _flush_storage(self, storage)

    def park(self) -> None:
        _park(self)

    def stats(self) -> Stats:
        stats = Stats()
        _stats(self, ctypes.byref(stats))
        return stats

    def verdict(self, others: int) -> Verdict:
        """`others` is the part of the user's budget that the offloader does not get."""
        made = _Verdict()
        _verdict(self, others, ctypes.byref(made))
        share = made.wait_share if made.wait_share >= 0 else None
        return Verdict(made.text.decode(), share, made.first_pass_wait_seconds, made.budget or None)
