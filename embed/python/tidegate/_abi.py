"""The declarations of embed/tidegate.h. Generated: do not edit, but run `./dev abi`.

A function takes any pointer other than a string as `c_void_p`, which accepts a handle, an address,
an array, `ctypes.byref()` and None.
"""

import ctypes
from collections.abc import Callable
from typing import Any


class Struct(ctypes.Structure):
    """It has no `__dict__`, so a misspelt field is an error."""

    __slots__ = ()


class SizedStruct(Struct):
    """A struct that sets its own `struct_size`."""

    __slots__ = ()

    def __init__(self, **fields: object) -> None:
        super().__init__(ctypes.sizeof(self), **fields)


TG_OK = 0
TG_CANCELLED = 1
TG_INVALID_ARGUMENT = 3
TG_TIMEOUT = 4
TG_NOT_FOUND = 5
TG_OUT_OF_MEMORY = 8
TG_FAILED_PRECONDITION = 9
TG_DEVICE_FAILED = 10
TG_OUT_OF_RANGE = 11
TG_UNSUPPORTED = 12
TG_INTERNAL = 13
TG_UNAVAILABLE = 14
TG_DATA_LOSS = 15

TG_POLLING_DEFAULT = 0
TG_POLLING_LOW_LATENCY = 1
TG_POLLING_MANUAL = 2

TG_IMPORT_EAGER = 0
TG_IMPORT_LAZY = 1

TG_BLOCK_LIVE = 0
TG_BLOCK_PENDING = 1
TG_BLOCK_FREE = 2

TG_CONTENTS_KEEP = 0
TG_CONTENTS_DROP = 1

TG_READ = 0
TG_WRITE = 1

TG_CALLED_BY_FORWARD = 0
TG_NEVER_CALLED = 1
TG_CALLED_BY_ENCODE_AND_DECODE = 2

TG_OWNER_OTHER = 0
TG_OWNER_NORM = 1
TG_OWNER_EMBEDDING = 2


class tg_device_info(SizedStruct):
    __slots__ = ()
    _fields_ = [
        ("struct_size", ctypes.c_size_t),
        ("memory", ctypes.c_uint64),
        ("granule", ctypes.c_uint64),
        ("host_accessible", ctypes.c_int32),
        ("index", ctypes.c_int32),
        ("name", ctypes.c_char * 64),
    ]


class tg_backend(SizedStruct):
    __slots__ = ()
    _fields_ = [
        ("struct_size", ctypes.c_size_t),
        ("context", ctypes.c_void_p),
        ("device_count", ctypes.c_int64),
        (
            "create_event",
            ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int32, ctypes.c_void_p),
        ),
        (
            "destroy_event",
            ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int32, ctypes.c_void_p),
        ),
        (
            "record_event",
            ctypes.CFUNCTYPE(
                ctypes.c_int32, ctypes.c_void_p, ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p
            ),
        ),
        (
            "query_event",
            ctypes.CFUNCTYPE(
                ctypes.c_int32, ctypes.c_void_p, ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p
            ),
        ),
        (
            "wait_event",
            ctypes.CFUNCTYPE(
                ctypes.c_int32, ctypes.c_void_p, ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p
            ),
        ),
        (
            "describe_device",
            ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int32, ctypes.c_void_p),
        ),
        (
            "identify_stream",
            ctypes.CFUNCTYPE(
                ctypes.c_int32, ctypes.c_void_p, ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p
            ),
        ),
        (
            "create_stream",
            ctypes.CFUNCTYPE(
                ctypes.c_int32, ctypes.c_void_p, ctypes.c_int32, ctypes.c_char_p, ctypes.c_void_p
            ),
        ),
        (
            "destroy_stream",
            ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int32, ctypes.c_void_p),
        ),
        (
            "allocate",
            ctypes.CFUNCTYPE(
                ctypes.c_int32, ctypes.c_void_p, ctypes.c_int32, ctypes.c_uint64, ctypes.c_void_p
            ),
        ),
        (
            "deallocate",
            ctypes.CFUNCTYPE(
                ctypes.c_int32, ctypes.c_void_p, ctypes.c_int32, ctypes.c_void_p, ctypes.c_uint64
            ),
        ),
        (
            "pin",
            ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint64),
        ),
        (
            "unpin",
            ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint64),
        ),
        (
            "copy",
            ctypes.CFUNCTYPE(
                ctypes.c_int32,
                ctypes.c_void_p,
                ctypes.c_int32,
                ctypes.c_void_p,
                ctypes.c_void_p,
                ctypes.c_void_p,
                ctypes.c_uint64,
            ),
        ),
        (
            "fill",
            ctypes.CFUNCTYPE(
                ctypes.c_int32,
                ctypes.c_void_p,
                ctypes.c_int32,
                ctypes.c_void_p,
                ctypes.c_void_p,
                ctypes.c_uint8,
                ctypes.c_uint64,
            ),
        ),
        (
            "run_on_stream",
            ctypes.CFUNCTYPE(
                ctypes.c_int32,
                ctypes.c_void_p,
                ctypes.c_int32,
                ctypes.c_void_p,
                ctypes.c_void_p,
                ctypes.c_void_p,
            ),
        ),
        ("last_error", ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_void_p)),
        ("close", ctypes.CFUNCTYPE(None, ctypes.c_void_p)),
    ]


class tg_runtime_options(SizedStruct):
    __slots__ = ()
    _fields_ = [
        ("struct_size", ctypes.c_size_t),
        ("device", ctypes.c_char_p),
        ("budget", ctypes.c_uint64),
        ("host_budget", ctypes.c_uint64),
        ("granule", ctypes.c_uint64),
        ("polling", ctypes.c_int32),
        ("foreign_streams", ctypes.c_int32),
        ("backend", ctypes.POINTER(tg_backend)),
        ("check", ctypes.c_int64),
        ("on_race", ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p)),
        ("on_warning", ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p)),
        ("user", ctypes.c_void_p),
        ("tracer", ctypes.c_void_p),
        ("alignment", ctypes.c_uint64),
        ("pool_granule", ctypes.c_uint64),
        ("separate_small_blocks", ctypes.c_int64),
    ]


class tg_memory_stats(SizedStruct):
    __slots__ = ()
    _fields_ = [
        ("struct_size", ctypes.c_size_t),
        ("live", ctypes.c_uint64),
        ("pending", ctypes.c_uint64),
        ("reserved", ctypes.c_uint64),
        ("peak_live", ctypes.c_uint64),
        ("peak_reserved", ctypes.c_uint64),
        ("allocations", ctypes.c_uint64),
        ("allocated", ctypes.c_uint64),
        ("peak_allocated", ctypes.c_uint64),
        ("peak_active", ctypes.c_uint64),
        ("live_blocks", ctypes.c_uint64),
        ("peak_live_blocks", ctypes.c_uint64),
        ("total_requested", ctypes.c_uint64),
        ("total_allocated", ctypes.c_uint64),
        ("total_reserved", ctypes.c_uint64),
        ("grown", ctypes.c_uint64),
        ("shrunk", ctypes.c_uint64),
        ("budget", ctypes.c_uint64),
    ]


class tg_sync_stats(SizedStruct):
    __slots__ = ()
    _fields_ = [
        ("struct_size", ctypes.c_size_t),
        ("events_recorded", ctypes.c_uint64),
        ("queries", ctypes.c_uint64),
        ("waits_issued", ctypes.c_uint64),
        ("waits_skipped", ctypes.c_uint64),
        ("releases_pending", ctypes.c_uint64),
        ("releases_leaked", ctypes.c_uint64),
        ("races", ctypes.c_uint64),
    ]


class tg_allocation_info(SizedStruct):
    __slots__ = ()
    _fields_ = [
        ("struct_size", ctypes.c_size_t),
        ("size", ctypes.c_uint64),
        ("number", ctypes.c_uint64),
    ]


class tg_block(SizedStruct):
    __slots__ = ()
    _fields_ = [
        ("struct_size", ctypes.c_size_t),
        ("address", ctypes.c_void_p),
        ("size", ctypes.c_uint64),
        ("stream", ctypes.c_void_p),
        ("state", ctypes.c_int64),
    ]


class tg_tag_info(SizedStruct):
    __slots__ = ()
    _fields_ = [
        ("struct_size", ctypes.c_size_t),
        ("paused", ctypes.c_int64),
        ("saved", ctypes.c_uint64),
        ("start", ctypes.c_void_p),
        ("size", ctypes.c_uint64),
    ]


class tg_checkpoint_entry(SizedStruct):
    __slots__ = ()
    _fields_ = [
        ("struct_size", ctypes.c_size_t),
        ("name", ctypes.c_char_p),
        ("dtype", ctypes.c_char_p),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("dimensions", ctypes.c_uint64),
        ("path", ctypes.c_char_p),
        ("offset", ctypes.c_uint64),
        ("size", ctypes.c_uint64),
    ]


class tg_home_info(SizedStruct):
    __slots__ = ()
    _fields_ = [
        ("struct_size", ctypes.c_size_t),
        ("size", ctypes.c_uint64),
        ("path", ctypes.c_char_p),
        ("offset", ctypes.c_uint64),
        ("contents", ctypes.c_void_p),
        ("in_memory", ctypes.c_int32),
        ("untracked", ctypes.c_int32),
    ]


class tg_module(Struct):
    __slots__ = ()
    _fields_ = [
        ("parent", ctypes.c_int64),
        ("entry_points", ctypes.c_int64),
        ("storages", ctypes.POINTER(ctypes.c_uint32)),
        ("storage_count", ctypes.c_uint64),
    ]


class tg_offload_options(SizedStruct):
    __slots__ = ()
    _fields_ = [
        ("struct_size", ctypes.c_size_t),
        ("reserved", ctypes.c_uint64),
        ("pinned_limit", ctypes.c_uint64),
        ("pageable_limit", ctypes.c_uint64),
        ("spill_limit", ctypes.c_uint64),
        ("spill_dir", ctypes.c_char_p),
        ("cache_files", ctypes.c_int64),
        ("budget", ctypes.c_uint64),
        ("granule", ctypes.c_uint64),
        ("homes", ctypes.c_void_p),
        ("lease_timeout", ctypes.c_double),
    ]


class tg_storage_info(SizedStruct):
    __slots__ = ()
    _fields_ = [
        ("struct_size", ctypes.c_size_t),
        ("name", ctypes.c_char_p),
        ("size", ctypes.c_uint64),
        ("path", ctypes.c_char_p),
        ("offset", ctypes.c_uint64),
        ("memory", ctypes.c_void_p),
        ("writable", ctypes.c_int32),
        ("pinned", ctypes.c_int32),
        ("home", ctypes.c_void_p),
        ("in_place", ctypes.c_int64),
    ]


class tg_plan(SizedStruct):
    __slots__ = ()
    _fields_ = [
        ("struct_size", ctypes.c_size_t),
        ("resident_bytes", ctypes.c_uint64),
        ("streaming_area", ctypes.c_uint64),
        ("prefetch_depth", ctypes.c_uint64),
        ("moved_per_pass", ctypes.c_uint64),
        ("smallest_budget", ctypes.c_uint64),
        ("overlap_budget", ctypes.c_uint64),
        ("resident_budget", ctypes.c_uint64),
    ]


class tg_plan_unit(Struct):
    __slots__ = ()
    _fields_ = [
        ("reads", ctypes.POINTER(ctypes.c_uint32)),
        ("read_count", ctypes.c_uint64),
        ("writes", ctypes.POINTER(ctypes.c_uint32)),
        ("write_count", ctypes.c_uint64),
    ]


class tg_plan_request(SizedStruct):
    __slots__ = ()
    _fields_ = [
        ("struct_size", ctypes.c_size_t),
        ("sizes", ctypes.POINTER(ctypes.c_uint64)),
        ("storage_count", ctypes.c_uint64),
        ("units", ctypes.POINTER(tg_plan_unit)),
        ("unit_count", ctypes.c_uint64),
        ("order", ctypes.POINTER(ctypes.c_uint32)),
        ("steps", ctypes.POINTER(ctypes.c_size_t)),
        ("order_count", ctypes.c_uint64),
        ("held", ctypes.POINTER(ctypes.c_uint32)),
        ("held_count", ctypes.c_uint64),
        ("budget", ctypes.c_uint64),
        ("granule", ctypes.c_uint64),
    ]


class tg_offload_stats(SizedStruct):
    __slots__ = ()
    _fields_ = [
        ("struct_size", ctypes.c_size_t),
        ("loaded", ctypes.c_uint64),
        ("stored", ctypes.c_uint64),
        ("on_device", ctypes.c_uint64),
        ("peak_on_device", ctypes.c_uint64),
        ("pinned", ctypes.c_uint64),
        ("pageable", ctypes.c_uint64),
        ("spilled", ctypes.c_uint64),
        ("misses", ctypes.c_uint64),
        ("waited_seconds", ctypes.c_double),
        ("reserved", ctypes.c_uint64),
        ("peak_reserved", ctypes.c_uint64),
    ]


class tg_verdict(SizedStruct):
    __slots__ = ()
    _fields_ = [
        ("struct_size", ctypes.c_size_t),
        ("wait_share", ctypes.c_double),
        ("first_pass_wait_seconds", ctypes.c_double),
        ("budget", ctypes.c_uint64),
        ("text", ctypes.c_char_p),
    ]


class tg_slot_copy(SizedStruct):
    __slots__ = ()
    _fields_ = [
        ("struct_size", ctypes.c_size_t),
        ("offset", ctypes.c_uint64),
        ("address", ctypes.c_void_p),
        ("size", ctypes.c_uint64),
        ("after", ctypes.POINTER(ctypes.c_void_p)),
        ("after_count", ctypes.c_uint64),
        ("padded", ctypes.c_int64),
    ]


class tg_swap_usage(SizedStruct):
    __slots__ = ()
    _fields_ = [
        ("struct_size", ctypes.c_size_t),
        ("in_memory", ctypes.c_uint64),
        ("spilled", ctypes.c_uint64),
        ("passes", ctypes.c_double),
        ("seconds", ctypes.c_double),
        ("waited_seconds", ctypes.c_double),
        ("first_pass_wait_seconds", ctypes.c_double),
    ]


class tg_adamw_update(SizedStruct):
    __slots__ = ()
    _fields_ = [
        ("struct_size", ctypes.c_size_t),
        ("count", ctypes.c_uint64),
        ("weights", ctypes.POINTER(ctypes.c_float)),
        ("gradient", ctypes.POINTER(ctypes.c_float)),
        ("first_moment", ctypes.POINTER(ctypes.c_float)),
        ("second_moment", ctypes.POINTER(ctypes.c_float)),
        ("bf16_weights", ctypes.POINTER(ctypes.c_uint16)),
        ("learning_rate", ctypes.c_double),
        ("beta1", ctypes.c_double),
        ("beta2", ctypes.c_double),
        ("epsilon", ctypes.c_double),
        ("weight_decay", ctypes.c_double),
        ("step", ctypes.c_int64),
        ("gradient_norm", ctypes.c_double),
        ("max_gradient_norm", ctypes.c_double),
    ]


class tg_parameter_info(SizedStruct):
    __slots__ = ()
    _fields_ = [
        ("struct_size", ctypes.c_size_t),
        ("name", ctypes.c_char_p),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("dimensions", ctypes.c_uint64),
        ("owner", ctypes.c_int32),
        ("no_weight_decay", ctypes.c_int32),
    ]


class tg_batch_summary(Struct):
    __slots__ = ()
    _fields_ = [
        ("rows", ctypes.c_int32),
        ("length", ctypes.c_int32),
        ("tokens", ctypes.c_int64),
        ("checksum", ctypes.c_uint32),
    ]


class tg_counter(Struct):
    __slots__ = ()
    _fields_ = [
        ("name", ctypes.c_char_p),
        ("value", ctypes.c_double),
    ]


class tg_trial(SizedStruct):
    __slots__ = ()
    _fields_ = [
        ("struct_size", ctypes.c_size_t),
        ("user", ctypes.c_void_p),
        ("variant", ctypes.c_char_p),
        ("batch_size", ctypes.c_int64),
        ("batches", ctypes.POINTER(tg_batch_summary)),
        ("batch_count", ctypes.c_uint64),
        ("counters", ctypes.POINTER(tg_counter)),
        ("counter_count", ctypes.c_uint64),
        ("loader_seconds", ctypes.c_double),
        ("peak_allocated", ctypes.c_uint64),
        ("peak_reserved", ctypes.c_uint64),
        ("error", ctypes.c_char_p),
    ]


class tg_throughput_options(SizedStruct):
    __slots__ = ()
    _fields_ = [
        ("struct_size", ctypes.c_size_t),
        ("output", ctypes.c_char_p),
        ("variants", ctypes.POINTER(ctypes.c_char_p)),
        ("variant_count", ctypes.c_uint64),
        ("batch_sizes", ctypes.POINTER(ctypes.c_int32)),
        ("batch_size_count", ctypes.c_uint64),
        ("warmup", ctypes.c_int32),
        ("steps", ctypes.c_int32),
        ("device", ctypes.c_char_p),
        ("version_names", ctypes.POINTER(ctypes.c_char_p)),
        ("versions", ctypes.POINTER(ctypes.c_char_p)),
        ("version_count", ctypes.c_uint64),
        ("start", ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)),
        ("step", ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)),
        ("stop", ctypes.CFUNCTYPE(None, ctypes.c_void_p)),
        ("user", ctypes.c_void_p),
    ]


class Functions:
    """The library's functions. One that returns a status gives that to `check` instead."""

    def __init__(self, library: ctypes.CDLL, check: Callable[[int], None]) -> None:
        def bind(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
            function = library[name]
            function.restype, function.argtypes = result, arguments
            return function

        self.tg_version = bind("tg_version", ctypes.c_char_p)
        self.tg_last_error = bind("tg_last_error", ctypes.c_char_p)
        self.tg_parse_size = bind("tg_parse_size", check, ctypes.c_char_p, ctypes.c_void_p)
        self.tg_runtime_open = bind("tg_runtime_open", check, ctypes.c_void_p, ctypes.c_void_p)
        self.tg_runtime_close = bind("tg_runtime_close", check, ctypes.c_void_p)
        self.tg_runtime_device = bind("tg_runtime_device", check, ctypes.c_void_p, ctypes.c_void_p)
        self.tg_runtime_stats = bind("tg_runtime_stats", check, ctypes.c_void_p, ctypes.c_void_p)
        self.tg_poll = bind("tg_poll", check, ctypes.c_void_p)
        self.tg_tracer_open = bind("tg_tracer_open", check, ctypes.c_uint64, ctypes.c_void_p)
        self.tg_tracer_close = bind("tg_tracer_close", check, ctypes.c_void_p)
        self.tg_tracer_write_trace = bind(
            "tg_tracer_write_trace", check, ctypes.c_void_p, ctypes.c_char_p
        )
        self.tg_tracer_write_snapshot = bind(
            "tg_tracer_write_snapshot", check, ctypes.c_void_p, ctypes.c_char_p
        )
        self.tg_tracer_classify = bind(
            "tg_tracer_classify", check, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p
        )
        self.tg_stream_create = bind(
            "tg_stream_create",
            check,
            ctypes.c_void_p,
            ctypes.c_int32,
            ctypes.c_char_p,
            ctypes.c_void_p,
        )
        self.tg_stream_import = bind(
            "tg_stream_import",
            check,
            ctypes.c_void_p,
            ctypes.c_int32,
            ctypes.c_void_p,
            ctypes.c_int32,
        )
        self.tg_stream_retire = bind("tg_stream_retire", check, ctypes.c_void_p, ctypes.c_void_p)
        self.tg_copy = bind(
            "tg_copy",
            check,
            ctypes.c_void_p,
            ctypes.c_void_p,
            ctypes.c_void_p,
            ctypes.c_void_p,
            ctypes.c_uint64,
        )
        self.tg_fill = bind(
            "tg_fill",
            check,
            ctypes.c_void_p,
            ctypes.c_void_p,
            ctypes.c_void_p,
            ctypes.c_uint8,
            ctypes.c_uint64,
        )
        self.tg_run_on_stream = bind(
            "tg_run_on_stream",
            check,
            ctypes.c_void_p,
            ctypes.c_void_p,
            ctypes.c_void_p,
            ctypes.c_void_p,
        )
        self.tg_mark = bind("tg_mark", check, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
        self.tg_record = bind("tg_record", check, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
        self.tg_wait = bind("tg_wait", check, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint64)
        self.tg_query = bind("tg_query", check, ctypes.c_void_p, ctypes.c_uint64, ctypes.c_void_p)
        self.tg_host_wait = bind(
            "tg_host_wait", check, ctypes.c_void_p, ctypes.c_uint64, ctypes.c_double
        )
        self.tg_synchronize = bind(
            "tg_synchronize", check, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_double
        )
        self.tg_release_when_complete = bind(
            "tg_release_when_complete",
            check,
            ctypes.c_void_p,
            ctypes.c_void_p,
            ctypes.c_size_t,
            ctypes.c_void_p,
            ctypes.c_void_p,
        )
        self.tg_release_when_ordered = bind(
            "tg_release_when_ordered",
            check,
            ctypes.c_void_p,
            ctypes.c_void_p,
            ctypes.c_size_t,
            ctypes.c_void_p,
            ctypes.c_void_p,
            ctypes.c_void_p,
        )
        self.tg_graph_begin = bind(
            "tg_graph_begin",
            check,
            ctypes.c_void_p,
            ctypes.c_void_p,
            ctypes.c_size_t,
            ctypes.c_void_p,
        )
        self.tg_graph_begin_sharing = bind(
            "tg_graph_begin_sharing",
            check,
            ctypes.c_void_p,
            ctypes.c_void_p,
            ctypes.c_size_t,
            ctypes.c_void_p,
        )
        self.tg_graph_end = bind("tg_graph_end", check, ctypes.c_void_p)
        self.tg_graph_use = bind("tg_graph_use", check, ctypes.c_void_p, ctypes.c_void_p)
        self.tg_graph_close = bind("tg_graph_close", check, ctypes.c_void_p)
        self.tg_pool_allocate = bind(
            "tg_pool_allocate",
            check,
            ctypes.c_void_p,
            ctypes.c_uint64,
            ctypes.c_void_p,
            ctypes.c_void_p,
        )
        self.tg_pool_use = bind(
            "tg_pool_use", check, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p
        )
        self.tg_pool_record_stream = bind(
            "tg_pool_record_stream",
            check,
            ctypes.c_void_p,
            ctypes.c_void_p,
            ctypes.c_int32,
            ctypes.c_void_p,
        )
        self.tg_pool_free = bind(
            "tg_pool_free", check, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p
        )
        self.tg_pool_allocate_sync = bind(
            "tg_pool_allocate_sync", check, ctypes.c_void_p, ctypes.c_uint64, ctypes.c_void_p
        )
        self.tg_pool_free_sync = bind("tg_pool_free_sync", check, ctypes.c_void_p, ctypes.c_void_p)
        self.tg_pool_set_budget = bind(
            "tg_pool_set_budget", check, ctypes.c_void_p, ctypes.c_int32, ctypes.c_uint64
        )
        self.tg_pool_set_small_limit = bind(
            "tg_pool_set_small_limit", check, ctypes.c_void_p, ctypes.c_int32, ctypes.c_uint64
        )
        self.tg_pool_trim = bind(
            "tg_pool_trim", check, ctypes.c_void_p, ctypes.c_int32, ctypes.c_void_p
        )
        self.tg_pool_stats = bind(
            "tg_pool_stats", check, ctypes.c_void_p, ctypes.c_int32, ctypes.c_void_p
        )
        self.tg_pool_budget_usage = bind(
            "tg_pool_budget_usage",
            check,
            ctypes.c_void_p,
            ctypes.c_int32,
            ctypes.c_void_p,
            ctypes.c_void_p,
        )
        self.tg_pool_expect_undeclared_uses = bind(
            "tg_pool_expect_undeclared_uses", check, ctypes.c_void_p, ctypes.c_int32
        )
        self.tg_pool_reset_peaks = bind(
            "tg_pool_reset_peaks", check, ctypes.c_void_p, ctypes.c_int32
        )
        self.tg_pool_enable_peer_access = bind(
            "tg_pool_enable_peer_access", check, ctypes.c_void_p, ctypes.c_int32, ctypes.c_int32
        )
        self.tg_pool_range = bind(
            "tg_pool_range",
            check,
            ctypes.c_void_p,
            ctypes.c_int32,
            ctypes.c_void_p,
            ctypes.c_void_p,
        )
        self.tg_pool_find = bind(
            "tg_pool_find", check, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p
        )
        self.tg_pool_blocks = bind(
            "tg_pool_blocks",
            check,
            ctypes.c_void_p,
            ctypes.c_int32,
            ctypes.c_void_p,
            ctypes.c_void_p,
        )
        self.tg_private_pool_open = bind(
            "tg_private_pool_open", check, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p
        )
        self.tg_private_pool_allocate = bind(
            "tg_private_pool_allocate",
            check,
            ctypes.c_void_p,
            ctypes.c_uint64,
            ctypes.c_double,
            ctypes.c_void_p,
        )
        self.tg_private_pool_allocate_at = bind(
            "tg_private_pool_allocate_at", check, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint64
        )
        self.tg_private_pool_blocks = bind(
            "tg_private_pool_blocks", check, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p
        )
        self.tg_private_pool_release = bind("tg_private_pool_release", check, ctypes.c_void_p)
        self.tg_private_pool_close = bind("tg_private_pool_close", check, ctypes.c_void_p)
        self.tg_tag_create = bind(
            "tg_tag_create", check, ctypes.c_void_p, ctypes.c_int32, ctypes.c_char_p
        )
        self.tg_tag_allocate = bind(
            "tg_tag_allocate",
            check,
            ctypes.c_void_p,
            ctypes.c_char_p,
            ctypes.c_uint64,
            ctypes.c_void_p,
            ctypes.c_void_p,
        )
        self.tg_tag_allocate_sync = bind(
            "tg_tag_allocate_sync",
            check,
            ctypes.c_void_p,
            ctypes.c_char_p,
            ctypes.c_uint64,
            ctypes.c_void_p,
        )
        self.tg_tag_private_pool_open = bind(
            "tg_tag_private_pool_open",
            check,
            ctypes.c_void_p,
            ctypes.c_char_p,
            ctypes.c_void_p,
            ctypes.c_void_p,
        )
        self.tg_tag_pause = bind(
            "tg_tag_pause",
            check,
            ctypes.c_void_p,
            ctypes.c_int32,
            ctypes.c_char_p,
            ctypes.c_int32,
            ctypes.c_void_p,
            ctypes.c_size_t,
            ctypes.c_double,
        )
        self.tg_tag_resume = bind(
            "tg_tag_resume",
            check,
            ctypes.c_void_p,
            ctypes.c_int32,
            ctypes.c_char_p,
            ctypes.c_double,
        )
        self.tg_tag_describe = bind(
            "tg_tag_describe",
            check,
            ctypes.c_void_p,
            ctypes.c_int32,
            ctypes.c_char_p,
            ctypes.c_void_p,
        )
        self.tg_tag_trim = bind(
            "tg_tag_trim", check, ctypes.c_void_p, ctypes.c_int32, ctypes.c_char_p, ctypes.c_void_p
        )
        self.tg_tag_stats = bind(
            "tg_tag_stats", check, ctypes.c_void_p, ctypes.c_int32, ctypes.c_char_p, ctypes.c_void_p
        )
        self.tg_tag_blocks = bind(
            "tg_tag_blocks",
            check,
            ctypes.c_void_p,
            ctypes.c_int32,
            ctypes.c_char_p,
            ctypes.c_void_p,
            ctypes.c_void_p,
        )
        self.tg_arena_allocate = bind(
            "tg_arena_allocate",
            check,
            ctypes.c_void_p,
            ctypes.c_uint64,
            ctypes.c_uint64,
            ctypes.c_void_p,
        )
        self.tg_arena_use = bind(
            "tg_arena_use", check, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p
        )
        self.tg_arena_free = bind(
            "tg_arena_free",
            check,
            ctypes.c_void_p,
            ctypes.c_void_p,
            ctypes.c_void_p,
            ctypes.c_size_t,
        )
        self.tg_arena_trim = bind("tg_arena_trim", check, ctypes.c_void_p, ctypes.c_void_p)
        self.tg_arena_stats = bind("tg_arena_stats", check, ctypes.c_void_p, ctypes.c_void_p)
        self.tg_declare = bind(
            "tg_declare",
            check,
            ctypes.c_void_p,
            ctypes.c_void_p,
            ctypes.c_int32,
            ctypes.c_void_p,
            ctypes.c_uint64,
            ctypes.c_char_p,
        )
        self.tg_declare_on_host = bind(
            "tg_declare_on_host",
            check,
            ctypes.c_void_p,
            ctypes.c_int32,
            ctypes.c_void_p,
            ctypes.c_uint64,
            ctypes.c_char_p,
        )
        self.tg_checkpoint_open = bind(
            "tg_checkpoint_open", check, ctypes.c_char_p, ctypes.c_void_p
        )
        self.tg_checkpoint_close = bind("tg_checkpoint_close", check, ctypes.c_void_p)
        self.tg_checkpoint_count = bind(
            "tg_checkpoint_count", check, ctypes.c_void_p, ctypes.c_void_p
        )
        self.tg_checkpoint_tensor = bind(
            "tg_checkpoint_tensor", check, ctypes.c_void_p, ctypes.c_uint64, ctypes.c_void_p
        )
        self.tg_host_memory = bind("tg_host_memory", check, ctypes.c_void_p, ctypes.c_void_p)
        self.tg_spill_file_open = bind(
            "tg_spill_file_open", check, ctypes.c_char_p, ctypes.c_void_p
        )
        self.tg_homes_open = bind(
            "tg_homes_open", check, ctypes.c_uint64, ctypes.c_char_p, ctypes.c_void_p
        )
        self.tg_homes_open_within = bind(
            "tg_homes_open_within",
            check,
            ctypes.c_void_p,
            ctypes.c_uint64,
            ctypes.c_char_p,
            ctypes.c_void_p,
        )
        self.tg_homes_close = bind("tg_homes_close", check, ctypes.c_void_p)
        self.tg_homes_usage = bind(
            "tg_homes_usage", check, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p
        )
        self.tg_home_open = bind(
            "tg_home_open", check, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p
        )
        self.tg_home_close = bind("tg_home_close", check, ctypes.c_void_p)
        self.tg_home_address = bind("tg_home_address", check, ctypes.c_void_p, ctypes.c_void_p)
        self.tg_home_check = bind("tg_home_check", check, ctypes.c_void_p)
        self.tg_file_keep_open = bind("tg_file_keep_open", check, ctypes.c_char_p)
        self.tg_home_trim = bind("tg_home_trim", check, ctypes.c_void_p)
        self.tg_home_expect_writes = bind("tg_home_expect_writes", check, ctypes.c_void_p)
        self.tg_find_units = bind(
            "tg_find_units",
            check,
            ctypes.c_void_p,
            ctypes.c_size_t,
            ctypes.c_void_p,
            ctypes.c_size_t,
            ctypes.c_uint64,
            ctypes.c_void_p,
        )
        self.tg_make_plan = bind(
            "tg_make_plan",
            check,
            ctypes.c_void_p,
            ctypes.c_void_p,
            ctypes.c_void_p,
            ctypes.c_size_t,
        )
        self.tg_offloader_open = bind(
            "tg_offloader_open", check, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p
        )
        self.tg_offloader_close = bind("tg_offloader_close", check, ctypes.c_void_p)
        self.tg_offloader_add_storage = bind(
            "tg_offloader_add_storage", check, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p
        )
        self.tg_offloader_adopt = bind(
            "tg_offloader_adopt",
            check,
            ctypes.c_void_p,
            ctypes.c_char_p,
            ctypes.c_void_p,
            ctypes.c_uint64,
            ctypes.c_void_p,
            ctypes.c_void_p,
            ctypes.c_void_p,
            ctypes.c_void_p,
        )
        self.tg_offloader_add_part = bind(
            "tg_offloader_add_part",
            check,
            ctypes.c_void_p,
            ctypes.c_char_p,
            ctypes.c_uint32,
            ctypes.c_uint64,
            ctypes.c_uint64,
            ctypes.c_void_p,
        )
        self.tg_offloader_remove_storage = bind(
            "tg_offloader_remove_storage", check, ctypes.c_void_p, ctypes.c_uint32
        )
        self.tg_offloader_add_unit = bind(
            "tg_offloader_add_unit",
            check,
            ctypes.c_void_p,
            ctypes.c_char_p,
            ctypes.c_void_p,
            ctypes.c_size_t,
            ctypes.c_void_p,
            ctypes.c_size_t,
            ctypes.c_void_p,
        )
        self.tg_offloader_add_unit_on_demand = bind(
            "tg_offloader_add_unit_on_demand",
            check,
            ctypes.c_void_p,
            ctypes.c_char_p,
            ctypes.c_void_p,
            ctypes.c_size_t,
            ctypes.c_void_p,
        )
        self.tg_offloader_remove_unit = bind(
            "tg_offloader_remove_unit", check, ctypes.c_void_p, ctypes.c_uint32
        )
        self.tg_offloader_set_order = bind(
            "tg_offloader_set_order",
            check,
            ctypes.c_void_p,
            ctypes.c_void_p,
            ctypes.c_void_p,
            ctypes.c_size_t,
        )
        self.tg_offloader_end_pass = bind("tg_offloader_end_pass", check, ctypes.c_void_p)
        self.tg_offloader_hold = bind("tg_offloader_hold", check, ctypes.c_void_p, ctypes.c_char_p)
        self.tg_offloader_remove_hold = bind(
            "tg_offloader_remove_hold", check, ctypes.c_void_p, ctypes.c_char_p
        )
        self.tg_offloader_set_budget = bind(
            "tg_offloader_set_budget", check, ctypes.c_void_p, ctypes.c_uint64
        )
        self.tg_offloader_plan = bind(
            "tg_offloader_plan",
            check,
            ctypes.c_void_p,
            ctypes.c_void_p,
            ctypes.c_void_p,
            ctypes.c_size_t,
        )
        self.tg_offloader_prefetch = bind(
            "tg_offloader_prefetch", check, ctypes.c_void_p, ctypes.c_uint32
        )
        self.tg_offloader_read = bind(
            "tg_offloader_read",
            check,
            ctypes.c_void_p,
            ctypes.c_uint32,
            ctypes.c_void_p,
            ctypes.c_uint64,
        )
        self.tg_offloader_write = bind(
            "tg_offloader_write",
            check,
            ctypes.c_void_p,
            ctypes.c_uint32,
            ctypes.c_void_p,
            ctypes.c_uint64,
        )
        self.tg_offloader_read_rows = bind(
            "tg_offloader_read_rows",
            check,
            ctypes.c_void_p,
            ctypes.c_uint32,
            ctypes.c_uint64,
            ctypes.c_void_p,
            ctypes.c_size_t,
            ctypes.c_void_p,
        )
        self.tg_offloader_discard = bind(
            "tg_offloader_discard", check, ctypes.c_void_p, ctypes.c_uint32
        )
        self.tg_offloader_send_home = bind(
            "tg_offloader_send_home", check, ctypes.c_void_p, ctypes.c_uint32
        )
        self.tg_offloader_flush_storage = bind(
            "tg_offloader_flush_storage", check, ctypes.c_void_p, ctypes.c_uint32
        )
        self.tg_offloader_reload = bind(
            "tg_offloader_reload", check, ctypes.c_void_p, ctypes.c_uint32
        )
        self.tg_offloader_take_writes = bind(
            "tg_offloader_take_writes",
            check,
            ctypes.c_void_p,
            ctypes.c_void_p,
            ctypes.c_size_t,
            ctypes.c_void_p,
        )
        self.tg_offloader_flush = bind("tg_offloader_flush", check, ctypes.c_void_p)
        self.tg_offloader_park = bind("tg_offloader_park", check, ctypes.c_void_p)
        self.tg_offloader_stats = bind(
            "tg_offloader_stats", check, ctypes.c_void_p, ctypes.c_void_p
        )
        self.tg_offloader_verdict = bind(
            "tg_offloader_verdict", check, ctypes.c_void_p, ctypes.c_uint64, ctypes.c_void_p
        )
        self.tg_lease_open = bind(
            "tg_lease_open",
            check,
            ctypes.c_void_p,
            ctypes.c_uint32,
            ctypes.c_void_p,
            ctypes.c_int32,
            ctypes.c_void_p,
        )
        self.tg_lease_open_on_host = bind(
            "tg_lease_open_on_host",
            check,
            ctypes.c_void_p,
            ctypes.c_uint32,
            ctypes.c_int32,
            ctypes.c_void_p,
        )
        self.tg_lease_address = bind(
            "tg_lease_address", check, ctypes.c_void_p, ctypes.c_uint32, ctypes.c_void_p
        )
        self.tg_lease_close = bind("tg_lease_close", check, ctypes.c_void_p)
        self.tg_swap_open = bind(
            "tg_swap_open", check, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p
        )
        self.tg_swap_close = bind("tg_swap_close", check, ctypes.c_void_p)
        self.tg_swap_next_pass = bind("tg_swap_next_pass", check, ctypes.c_void_p, ctypes.c_void_p)
        self.tg_swap_trim = bind("tg_swap_trim", check, ctypes.c_void_p)
        self.tg_swap_stats = bind("tg_swap_stats", check, ctypes.c_void_p, ctypes.c_void_p)
        self.tg_slot_open = bind(
            "tg_slot_open",
            check,
            ctypes.c_void_p,
            ctypes.c_char_p,
            ctypes.c_uint64,
            ctypes.c_char_p,
            ctypes.c_uint64,
            ctypes.c_void_p,
        )
        self.tg_slot_close = bind("tg_slot_close", check, ctypes.c_void_p)
        self.tg_slot_load = bind("tg_slot_load", check, ctypes.c_void_p, ctypes.c_void_p)
        self.tg_slot_store = bind("tg_slot_store", check, ctypes.c_void_p, ctypes.c_void_p)
        self.tg_slot_wait = bind("tg_slot_wait", check, ctypes.c_void_p, ctypes.c_void_p)
        self.tg_slot_query = bind("tg_slot_query", check, ctypes.c_void_p, ctypes.c_void_p)
        self.tg_slot_address = bind("tg_slot_address", check, ctypes.c_void_p, ctypes.c_void_p)
        self.tg_slot_take_writes = bind(
            "tg_slot_take_writes", check, ctypes.c_void_p, ctypes.c_void_p
        )
        self.tg_adamw_open = bind("tg_adamw_open", check, ctypes.c_int32, ctypes.c_void_p)
        self.tg_adamw_close = bind("tg_adamw_close", check, ctypes.c_void_p)
        self.tg_adamw_step = bind("tg_adamw_step", check, ctypes.c_void_p, ctypes.c_void_p)
        self.tg_adamw_sum_squares = bind(
            "tg_adamw_sum_squares",
            check,
            ctypes.c_void_p,
            ctypes.c_void_p,
            ctypes.c_uint64,
            ctypes.c_void_p,
        )
        self.tg_adamw_step_on_stream = bind(
            "tg_adamw_step_on_stream",
            check,
            ctypes.c_void_p,
            ctypes.c_void_p,
            ctypes.c_void_p,
            ctypes.c_void_p,
        )
        self.tg_adamw_sum_squares_on_stream = bind(
            "tg_adamw_sum_squares_on_stream",
            check,
            ctypes.c_void_p,
            ctypes.c_void_p,
            ctypes.c_void_p,
            ctypes.c_void_p,
            ctypes.c_uint64,
            ctypes.c_void_p,
        )
        self.tg_adamw_partial_sums = bind("tg_adamw_partial_sums", ctypes.c_uint64, ctypes.c_uint64)
        self.tg_adamw_step_many = bind(
            "tg_adamw_step_many",
            check,
            ctypes.c_void_p,
            ctypes.c_void_p,
            ctypes.c_void_p,
            ctypes.c_void_p,
            ctypes.c_size_t,
        )
        self.tg_adamw_sum_squares_many = bind(
            "tg_adamw_sum_squares_many",
            check,
            ctypes.c_void_p,
            ctypes.c_void_p,
            ctypes.c_void_p,
            ctypes.c_void_p,
            ctypes.c_void_p,
            ctypes.c_size_t,
            ctypes.c_void_p,
        )
        self.tg_learning_rate_factor = bind(
            "tg_learning_rate_factor",
            ctypes.c_double,
            ctypes.c_int64,
            ctypes.c_int64,
            ctypes.c_int64,
            ctypes.c_int64,
            ctypes.c_double,
        )
        self.tg_recurrent_depth = bind(
            "tg_recurrent_depth",
            ctypes.c_int64,
            ctypes.c_int64,
            ctypes.c_int64,
            ctypes.c_int64,
            ctypes.c_int64,
        )
        self.tg_parameter_decays = bind(
            "tg_parameter_decays", check, ctypes.c_void_p, ctypes.c_void_p
        )
        self.tg_measure_throughput = bind("tg_measure_throughput", check, ctypes.c_void_p)
