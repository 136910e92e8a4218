// Tidegate's C interface. It is C99, and stays compatible in source and in binary.
//
// Errors    A function that can fail returns a status, and tg_last_error() says why. A handle or
//           address that it was to give is then null. No exception passes through any of them.
// Handles   A handle is an opaque number with a pointer type. One that is null, closed or of
//           another kind is an error, not a crash. Do not close one that another thread is using.
// Structs   Zero one, set `struct_size` to its sizeof, and then set what you need: zero is always
//           the default. A null pointer to options means all defaults. A shorter struct from an
//           older header works; a longer one from a newer header is TG_UNSUPPORTED.
// Streams   A stream is its native handle: on CUDA, the cudaStream_t. One that the runtime has not
//           been told of is taken to be on its device, and is imported as `foreign_streams` says.
// Threads   Every function may be called on any thread, but not by work that runs on a stream.
//           Callbacks run on the polling thread or in tg_poll(), and may make calls that do not
//           block.
// Timeouts  They are in seconds. A negative one never ends.
// Terms     docs/glossary.md defines point, mark, granule, storage, home, unit, lease and the rest.

#ifndef TIDEGATE_TIDEGATE_H_
#define TIDEGATE_TIDEGATE_H_

// NOLINTBEGIN(modernize-*,readability-identifier-naming,performance-enum-size): this is C.

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// --- Basics

typedef int32_t tg_status;
enum {
  TG_OK = 0,
  TG_CANCELLED = 1,
  TG_INVALID_ARGUMENT = 3,
  // A wait passed its timeout. It may be tried again.
  TG_TIMEOUT = 4,
  TG_NOT_FOUND = 5,
  // The request does not fit a budget or the device.
  TG_OUT_OF_MEMORY = 8,
  TG_FAILED_PRECONDITION = 9,
  // A device or stream has failed, and stays failed.
  TG_DEVICE_FAILED = 10,
  TG_OUT_OF_RANGE = 11,
  TG_UNSUPPORTED = 12,
  TG_INTERNAL = 13,
  // There is no driver, or the system refused, as it does when a disk is full.
  TG_UNAVAILABLE = 14,
  TG_DATA_LOSS = 15
};

// The library's version, such as "0.1.0".
const char* tg_version(void);
// The message of the calling thread's last error. It is valid until that thread's next error.
const char* tg_last_error(void);
// Reads "96MiB", "1.5GB", "2g" or a plain count.
tg_status tg_parse_size(const char* text, uint64_t* bytes);

typedef void* tg_stream;
// Names the work that was submitted to one stream up to some moment. 0 is always complete. Give a
// point only to the runtime that issued it: another runtime would mistake it for one of its own.
typedef uint64_t tg_point;
typedef void (*tg_callback)(void* user);
typedef void (*tg_message_callback)(void* user, const char* message);

// --- A backend of your own

typedef struct tg_device_info {
  size_t struct_size;
  uint64_t memory;
  // The unit in which memory is taken: a power of two, at least 256.
  uint64_t granule;
  // Whether the processor can read and write the device's memory.
  int32_t host_accessible;
  // Set by tg_runtime_device(): the device's number in its backend.
  int32_t index;
  // Such as "host" or "cuda:0".
  char name[64];
} tg_device_info;

// Each function gets `context` first, and may be called on any thread. All submissions to one
// stream must be ordered as if by one mutex. TG_DEVICE_FAILED means that the device has failed for
// good, and nobody can know how much of its work ran. After any other error the call must have had
// no effect.
typedef struct tg_backend {
  size_t struct_size;
  void* context;
  // 0 means 1.
  int64_t device_count;

  // These five are enough for the ordering service over imported streams.
  tg_status (*create_event)(void* context, int32_t device, void** event);
  tg_status (*destroy_event)(void* context, int32_t device, void* event);
  tg_status (*record_event)(void* context, int32_t device, void* event, tg_stream stream);
  tg_status (*query_event)(void* context, int32_t device, void* event, int32_t* complete);
  // `device` is the stream's.
  tg_status (*wait_event)(void* context, int32_t device, tg_stream stream, void* event);

  // The remaining functions may be null. A call that needs a missing one returns TG_UNSUPPORTED.

  // `info` arrives filled with defaults, which this may change: no memory limit, a granule of 2 MiB
  // and no access from the host.
  tg_status (*describe_device)(void* context, int32_t device, tg_device_info* info);
  // Gives a number that no other stream ever has. Without this function, a stream must be retired
  // before its handle is reused.
  tg_status (*identify_stream)(void* context, int32_t device, tg_stream stream, uint64_t* id);
  tg_status (*create_stream)(void* context, int32_t device, const char* name, tg_stream* stream);
  // Work that is queued must still run.
  tg_status (*destroy_stream)(void* context, int32_t device, tg_stream stream);
  // The address must be aligned to 256 bytes. Return TG_OUT_OF_MEMORY if the device is full.
  tg_status (*allocate)(void* context, int32_t device, uint64_t size, void** address);
  tg_status (*deallocate)(void* context, int32_t device, void* address, uint64_t size);
  // Without these, host memory stays pageable.
  tg_status (*pin)(void* context, void* address, uint64_t size);
  tg_status (*unpin)(void* context, void* address, uint64_t size);
  tg_status (*copy)(void* context, int32_t device, tg_stream stream, void* to, const void* from,
                    uint64_t size);
  tg_status (*fill)(void* context, int32_t device, tg_stream stream, void* to, uint8_t value,
                    uint64_t size);
  // Calls `function(user)` once, in the stream's order. On a device that the processor can reach,
  // Tidegate's own kernels run through it.
  tg_status (*run_on_stream)(void* context, int32_t device, tg_stream stream, tg_callback function,
                             void* user);
  // Explains the calling thread's last error.
  const char* (*last_error)(void* context);
  // The last call that the backend gets. It is made if and only if tg_runtime_open() succeeded and
  // nothing was leaked.
  void (*close)(void* context);
} tg_backend;

// --- The runtime: a backend, the ordering service, a pool for each device and the pinned arena.
// Neither the pools nor the arena take memory before they are used.

typedef struct tg_runtime tg_runtime;
typedef struct tg_tracer tg_tracer;

enum { TG_POLLING_DEFAULT = 0, TG_POLLING_LOW_LATENCY = 1, TG_POLLING_MANUAL = 2 };

enum {
  // Every mark records an event at once, and so does every free. The stream may be
  // destroyed once all memory that was allocated or used on it has been freed.
  TG_IMPORT_EAGER = 0,
  // Marks record no event. The stream's owner promises to call tg_stream_retire() before destroying
  // it. Whichever mode is asked for, CUDA's default stream (the null or legacy handle) is lazy, and
  // a per-thread default stream is eager.
  TG_IMPORT_LAZY = 1
};

typedef struct tg_runtime_options {
  size_t struct_size;
  // "auto", which is the default, "host", "cuda" or "cuda:N". Leave it null if `backend` is set.
  const char* device;
  // Limits on each device's pool and on the arena. 0 means none.
  uint64_t budget;
  uint64_t host_budget;
  // The unit in which device memory is mapped. Leave it 0 if `backend` is set.
  uint64_t granule;
  // A TG_POLLING_* value.
  int32_t polling;
  // The TG_IMPORT_* mode for streams that are used without tg_stream_import().
  int32_t foreign_streams;
  // A backend of your own, or null. The table is copied.
  const tg_backend* backend;
  // Nonzero switches the race checker on.
  int64_t check;
  // These may be called on any thread, and must not call Tidegate. By default both kinds of message
  // go to standard error.
  tg_message_callback on_race;
  tg_message_callback on_warning;
  void* user;
  // If not null, this tracer records the runtime.
  tg_tracer* tracer;
  // The pools round sizes up to this power of two, which is 256 by default.
  uint64_t alignment;
  // The unit in which the pools grow and shrink, if that is to be larger than the granule.
  uint64_t pool_granule;
  // Nonzero keeps blocks of up to an eighth of that unit together, so that a few long-lived small
  // blocks do not each keep a unit mapped. This costs up to two more units for each stream.
  int64_t separate_small_blocks;
} tg_runtime_options;

typedef struct tg_memory_stats {
  size_t struct_size;
  // In bytes: `live` is the requested size of the live allocations, `pending` is freed but still in
  // use on a stream, and `reserved` is held from the system, which is what a budget counts.
  uint64_t live;
  uint64_t pending;
  uint64_t reserved;
  uint64_t peak_live;
  uint64_t peak_reserved;
  uint64_t allocations;
  // `allocated` is `live` with each size rounded up to the alignment. `peak_active` is the peak of
  // `allocated` plus `pending`.
  uint64_t allocated;
  uint64_t peak_allocated;
  uint64_t peak_active;
  uint64_t live_blocks;
  uint64_t peak_live_blocks;
  // All that was ever added to `live`, `allocated` and `reserved`.
  uint64_t total_requested;
  uint64_t total_allocated;
  uint64_t total_reserved;
  // How often memory was taken from the system, and given back.
  uint64_t grown;
  uint64_t shrunk;
  // The limit on `reserved`, or 0 if there is none.
  uint64_t budget;
} tg_memory_stats;

typedef struct tg_sync_stats {
  size_t struct_size;
  uint64_t events_recorded;
  uint64_t queries;
  uint64_t waits_issued;
  uint64_t waits_skipped;
  uint64_t releases_pending;
  uint64_t releases_leaked;
  // The number of races that the race checker has found.
  uint64_t races;
} tg_sync_stats;

tg_status tg_runtime_open(const tg_runtime_options* options, tg_runtime** runtime);
// Retires the streams, waits up to 30 s for their work and runs its release callbacks. Memory that
// was not freed is leaked, with a warning. The call is refused in a callback, or while an
// offloader, graph or private pool is open. After any other error the runtime is closed all the
// same, and what was in flight is leaked.
tg_status tg_runtime_close(tg_runtime* runtime);
tg_status tg_runtime_device(tg_runtime* runtime, tg_device_info* info);
tg_status tg_runtime_stats(tg_runtime* runtime, tg_sync_stats* stats);
// Does one round of the polling thread's work. With TG_POLLING_MANUAL there is no such thread.
tg_status tg_poll(tg_runtime* runtime);

// --- Tracing. A tracer may serve several runtimes, and be closed before or after them.

// Recording stops when the records take `limit` bytes of host memory; 0 means 256 MiB.
tg_status tg_tracer_open(uint64_t limit, tg_tracer** tracer);
tg_status tg_tracer_close(tg_tracer* tracer);
// These write all that has been recorded so far: as a timeline for Perfetto, or as a snapshot for
// PyTorch's memory viewer. If the limit was reached, they say so on standard error.
tg_status tg_tracer_write_trace(tg_tracer* tracer, const char* path);
tg_status tg_tracer_write_snapshot(tg_tracer* tracer, const char* path);
// Says what the live block that contains `address` is, such as "gradients". That becomes its label
// for the whole of its life, and the timeline counts the bytes of each kind. Without a tracer it
// does nothing.
tg_status tg_tracer_classify(tg_runtime* runtime, const void* address, const char* kind);

// --- Streams. A `device` of -1 is the runtime's own.

tg_status tg_stream_create(tg_runtime* runtime, int32_t device, const char* name,
                           tg_stream* stream);
// Tells the runtime about a stream that you created. `mode` is a TG_IMPORT_* value. Importing a
// known stream with another mode or device is an error. One handle stands for one stream, so a
// runtime has the null stream of only one device.
tg_status tg_stream_import(tg_runtime* runtime, int32_t device, tg_stream stream, int32_t mode);
// Stops tracking the stream, without waiting for its work. A stream from tg_stream_create() is
// destroyed. Any other stream must still exist when this is called.
tg_status tg_stream_retire(tg_runtime* runtime, tg_stream stream);

// These submit work to the stream, and do not keep its memory alive: the caller must. A copy may be
// between any two ranges that do not overlap.
tg_status tg_copy(tg_runtime* runtime, tg_stream stream, void* to, const void* from, uint64_t size);
tg_status tg_fill(tg_runtime* runtime, tg_stream stream, void* to, uint8_t value, uint64_t size);
tg_status tg_run_on_stream(tg_runtime* runtime, tg_stream stream, tg_callback function, void* user);

// --- Ordering

// Both give a point for the work submitted so far. A mark is free, but its event is recorded later
// and may cover later work too. Use tg_record() for a point that another stream will wait for.
tg_status tg_mark(tg_runtime* runtime, tg_stream stream, tg_point* point);
tg_status tg_record(tg_runtime* runtime, tg_stream stream, tg_point* point);
// Makes the stream's future work follow the point, unless it already does.
tg_status tg_wait(tg_runtime* runtime, tg_stream stream, tg_point point);
tg_status tg_query(tg_runtime* runtime, tg_point point, int32_t* complete);
tg_status tg_host_wait(tg_runtime* runtime, tg_point point, double timeout);
tg_status tg_synchronize(tg_runtime* runtime, tg_stream stream, double timeout);

// Each calls `release(user)` once: when all of the points are complete, or when work submitted to
// `stream` follows them all. It is never called after an error, or if one of their streams fails.
tg_status tg_release_when_complete(tg_runtime* runtime, const tg_point* points, size_t count,
                                   tg_callback release, void* user);
tg_status tg_release_when_ordered(tg_runtime* runtime, const tg_point* points, size_t count,
                                  tg_stream stream, tg_callback release, void* user);

// --- CUDA graphs. Begin before the capture, with every stream that will join it, and end after it.
// Call tg_graph_use() before the first launch on a stream. Memory that is allocated, freed or given
// to tg_pool_use() in between stays until the graph is closed and its launches have ended. What a
// stream both allocates and frees in between is reused by its later allocations in the capture.

typedef struct tg_graph tg_graph;

tg_status tg_graph_begin(tg_runtime* runtime, const tg_stream* streams, size_t count,
                         tg_graph** graph);
// The new graph reuses what the open graph `other` has freed, and both hold the memory until both
// are closed. Order their launches yourself.
tg_status tg_graph_begin_sharing(tg_graph* other, const tg_stream* streams, size_t count,
                                 tg_graph** graph);
tg_status tg_graph_end(tg_graph* graph);
tg_status tg_graph_use(tg_graph* graph, tg_stream stream);
tg_status tg_graph_close(tg_graph* graph);

// --- The pool. Memory is aligned to 256 bytes. A size of 0 gives null, and freeing null does
// nothing.

// Allocates on the stream's device, for work submitted to `stream` from now on. The stream's
// earlier work may still be using the memory.
tg_status tg_pool_allocate(tg_runtime* runtime, uint64_t size, tg_stream stream, void** address);
// Call this before using the memory on another stream. The free then covers that stream too.
tg_status tg_pool_use(tg_runtime* runtime, void* address, tg_stream stream);
// The same for a caller that orders the streams itself, as PyTorch's record_stream() does: the
// stream is not made to wait. It may be another device's, even that device's default stream.
tg_status tg_pool_record_stream(tg_runtime* runtime, void* address, int32_t device,
                                tg_stream stream);
// Frees the memory in stream order, without blocking. Any reuse follows the work submitted so far
// to `stream`, to the stream of the allocation, and to those given to tg_pool_use() and
// tg_pool_record_stream(). `stream` must still exist.
tg_status tg_pool_free(tg_runtime* runtime, void* address, tg_stream stream);

// For callers that have no stream. The first allocates memory on the runtime's device that no
// earlier work uses. The second is tg_pool_free() without a `stream` of its own. Memory from either
// allocation call may go to either free call.
tg_status tg_pool_allocate_sync(tg_runtime* runtime, uint64_t size, void** address);
tg_status tg_pool_free_sync(tg_runtime* runtime, void* address);

// Lowering the budget waits and evicts until the pool is within it. 0 means no limit.
tg_status tg_pool_set_budget(tg_runtime* runtime, int32_t device, uint64_t budget);
// From now on the blocks of up to this size, which is at most half of a granule, are the ones that
// are kept together, as `separate_small_blocks` describes. The call initialises the device.
tg_status tg_pool_set_small_limit(tg_runtime* runtime, int32_t device, uint64_t largest);
// Gives free memory whose work is complete back to the system. `released` may be null.
tg_status tg_pool_trim(tg_runtime* runtime, int32_t device, uint64_t* released);
tg_status tg_pool_stats(tg_runtime* runtime, int32_t device, tg_memory_stats* stats);
// What the pool and its tags hold of their budget, and how much of that they could give back once
// all pending work is complete. It visits all their free blocks. Either pointer may be null.
tg_status tg_pool_budget_usage(tg_runtime* runtime, int32_t device, uint64_t* used,
                               uint64_t* releasable);
// For a framework whose programs may use a block on another stream without declaring it, as
// PyTorch's and CuPy's may. From now on free memory stays with its stream until a shortage or a
// trim, and then follows the work of all lazy streams that have allocated. Later tags inherit this.
tg_status tg_pool_expect_undeclared_uses(tg_runtime* runtime, int32_t device);
tg_status tg_pool_reset_peaks(tg_runtime* runtime, int32_t device);
// Lets kernels on the device `peer` use all of the pool's present and future memory.
tg_status tg_pool_enable_peer_access(tg_runtime* runtime, int32_t device, int32_t peer);
// Gives the address range that contains all of the pool's memory. The size is 0 if the device
// cannot map virtual memory. Like the first allocation, this call initialises the device.
tg_status tg_pool_range(tg_runtime* runtime, int32_t device, void** start, uint64_t* size);

typedef struct tg_allocation_info {
  size_t struct_size;
  // The size that was requested.
  uint64_t size;
  // It is above the pool's `allocations` as read before this allocation, and no more than they are
  // afterwards. Allocations on different streams can have the same number.
  uint64_t number;
} tg_allocation_info;

// TG_INVALID_ARGUMENT unless the address starts a live allocation.
tg_status tg_pool_find(tg_runtime* runtime, const void* address, tg_allocation_info* info);

enum { TG_BLOCK_LIVE = 0, TG_BLOCK_PENDING = 1, TG_BLOCK_FREE = 2 };

typedef struct tg_block {
  size_t struct_size;
  void* address;
  // Rounded up to the alignment.
  uint64_t size;
  // The stream whose free list the block belongs to, or null if there is none.
  tg_stream stream;
  // A TG_BLOCK_* value.
  int64_t state;
} tg_block;

typedef void (*tg_block_callback)(void* user, const tg_block* block);

// Calls `visit` for each stretch of the pool's memory, by address, as it was when the call began.
tg_status tg_pool_blocks(tg_runtime* runtime, int32_t device, tg_block_callback visit, void* user);

// --- Private pools: part of the pool on the runtime's device, kept for work that the runtime
// cannot track, such as graphs that a framework captures and launches by itself. You promise that
// all work on a private pool's memory runs in the order of these calls. Free that memory with
// tg_pool_free_sync(). The private pool reuses it at once, and nothing else can until
// tg_private_pool_release(). No stream is touched.

typedef struct tg_private_pool tg_private_pool;

// `stream` only names the work to the race checker and the tracer.
tg_status tg_private_pool_open(tg_runtime* runtime, tg_stream stream, tg_private_pool** pool);
// Waits up to `timeout` for pending frees.
tg_status tg_private_pool_allocate(tg_private_pool* pool, uint64_t size, double timeout,
                                   void** address);
// Allocates a given range again, to restore an earlier state. The range must have been freed in
// this private pool since its last release.
tg_status tg_private_pool_allocate_at(tg_private_pool* pool, void* address, uint64_t size);
// Visits the blocks that the private pool has allocated since its last release, live or not.
tg_status tg_private_pool_blocks(tg_private_pool* pool, tg_block_callback visit, void* user);
// Both give the free memory back to the device's pool. All work on that memory must be complete,
// and no graph that uses it may be launched again. Closing is TG_FAILED_PRECONDITION while an
// allocation is live.
tg_status tg_private_pool_release(tg_private_pool* pool);
tg_status tg_private_pool_close(tg_private_pool* pool);

// --- Tags: named memory that can be paused. It then gives its physical pages back, and returns at
// the same addresses, so pointers and captured graphs stay valid. A tag is a pool of its own on one
// device, under that device's budget, and lasts as long as the runtime. Its allocations go to
// tg_pool_use(), tg_pool_record_stream(), tg_pool_find() and the two free calls as any others do.
// The pool's other functions leave them out. A tag that was not created is TG_NOT_FOUND.

// Creating a tag again does nothing.
tg_status tg_tag_create(tg_runtime* runtime, int32_t device, const char* tag);
// These are tg_pool_allocate(), tg_pool_allocate_sync() and tg_private_pool_open() for a tag.
// Allocating and tg_pool_use() are TG_FAILED_PRECONDITION while the tag is paused. Freeing works.
tg_status tg_tag_allocate(tg_runtime* runtime, const char* tag, uint64_t size, tg_stream stream,
                          void** address);
tg_status tg_tag_allocate_sync(tg_runtime* runtime, const char* tag, uint64_t size, void** address);
tg_status tg_tag_private_pool_open(tg_runtime* runtime, const char* tag, tg_stream stream,
                                   tg_private_pool** pool);

enum {
  // The contents are saved in pageable host memory.
  TG_CONTENTS_KEEP = 0,
  // The memory holds arbitrary bytes when it is resumed.
  TG_CONTENTS_DROP = 1
};

// Waits up to `timeout` for the work that freeing the tag's memory would cover, for the launches of
// the graphs that hold it, and for the points, which must cover any other work on it. Then it
// unmaps the memory, which nothing may touch until tg_tag_resume(). `contents` is a TG_CONTENTS_*
// value. It does nothing to a paused tag. TG_UNSUPPORTED if the device cannot map virtual memory.
tg_status tg_tag_pause(tg_runtime* runtime, int32_t device, const char* tag, int32_t contents,
                       const tg_point* points, size_t count, double timeout);
// Waits up to `timeout` for room, as an allocation does. On return any stream may use the memory.
// After an error the tag is still paused, and has lost nothing.
tg_status tg_tag_resume(tg_runtime* runtime, int32_t device, const char* tag, double timeout);

typedef struct tg_tag_info {
  size_t struct_size;
  int64_t paused;
  // The bytes of its contents that the host holds.
  uint64_t saved;
  // Its address range, as tg_pool_range() gives the pool's.
  void* start;
  uint64_t size;
} tg_tag_info;

// Like the first allocation, this call initialises the device.
tg_status tg_tag_describe(tg_runtime* runtime, int32_t device, const char* tag, tg_tag_info* info);
// These are as for the pool. A paused tag has no `reserved` bytes, and trimming it drops the saved
// contents of what has been freed.
tg_status tg_tag_trim(tg_runtime* runtime, int32_t device, const char* tag, uint64_t* released);
tg_status tg_tag_stats(tg_runtime* runtime, int32_t device, const char* tag,
                       tg_memory_stats* stats);
tg_status tg_tag_blocks(tg_runtime* runtime, int32_t device, const char* tag,
                        tg_block_callback visit, void* user);

// --- The pinned arena

// `alignment` is a power of two; 0 means 64.
tg_status tg_arena_allocate(tg_runtime* runtime, uint64_t size, uint64_t alignment, void** address);
// Makes tg_arena_free() cover all work that has been submitted to `stream` at the time of the free.
tg_status tg_arena_use(tg_runtime* runtime, void* address, tg_stream stream);
// The memory is reused once that work and the points are complete. The call does not wait.
tg_status tg_arena_free(tg_runtime* runtime, void* address, const tg_point* points, size_t count);
tg_status tg_arena_trim(tg_runtime* runtime, uint64_t* released);
tg_status tg_arena_stats(tg_runtime* runtime, tg_memory_stats* stats);

// --- The race checker. These say that the work just submitted to the stream, or the calling
// thread, reads or writes the bytes. Copies, fills and leases need no declaration. `label` may be
// null.

enum { TG_READ = 0, TG_WRITE = 1 };

tg_status tg_declare(tg_runtime* runtime, tg_stream stream, int32_t access, const void* address,
                     uint64_t size, const char* label);
tg_status tg_declare_on_host(tg_runtime* runtime, int32_t access, const void* address,
                             uint64_t size, const char* label);

// --- Checkpoints in the safetensors and GGUF formats. Only their headers are read.

typedef struct tg_checkpoint tg_checkpoint;

// Its pointers are valid until the checkpoint is closed.
typedef struct tg_checkpoint_entry {
  size_t struct_size;
  const char* name;
  // As safetensors spells it: "BF16", "F8_E4M3". A GGUF tensor that is quantised in blocks has
  // ggml's name of the type, such as "Q4_K".
  const char* dtype;
  // In elements, with the outermost dimension first, for GGUF too.
  const int64_t* shape;
  uint64_t dimensions;
  // Where the tensor's bytes are.
  const char* path;
  uint64_t offset;
  uint64_t size;
} tg_checkpoint_entry;

// `path` is a .safetensors file, a .safetensors.index.json, a GGUF file or any part of a split one,
// or a folder that holds one of these.
tg_status tg_checkpoint_open(const char* path, tg_checkpoint** checkpoint);
tg_status tg_checkpoint_close(tg_checkpoint* checkpoint);
tg_status tg_checkpoint_count(tg_checkpoint* checkpoint, uint64_t* count);
// The tensors are sorted by name.
tg_status tg_checkpoint_tensor(tg_checkpoint* checkpoint, uint64_t index,
                               tg_checkpoint_entry* entry);

// --- Mapped homes: bytes on a disk or in memory, which ordinary code can read and write at an
// address that never changes. They need no runtime, and may be closed in any order. A forked child
// sees them as they were at the fork, and its writes stay its own.

typedef struct tg_homes tg_homes;
typedef struct tg_home tg_home;

typedef struct tg_home_info {
  size_t struct_size;
  uint64_t size;
  // The home starts as part of a file, which is never written, or as a copy of `contents`, or as
  // zeros if both pointers are null.
  const char* path;
  uint64_t offset;
  const void* contents;
  // Nonzero keeps the home in RAM even if that exceeds the memory limit. Neither this nor
  // `untracked` can be used with `path`.
  int32_t in_memory;
  // Nonzero turns off the detection of writes. That makes them cheaper, but the home cannot then be
  // a storage's home.
  int32_t untracked;
} tg_home_info;

// The machine's RAM or the container's limit, whichever is lower, and how much more of it this
// process can allocate now. Either pointer may be null.
tg_status tg_host_memory(uint64_t* limit, uint64_t* available);

// Opens an empty file with no name where a spill file would be, for reading and writing. The caller
// closes the descriptor. `spill_dir` may be null.
tg_status tg_spill_file_open(const char* spill_dir, int32_t* descriptor);

// Opens a set of homes, which are kept in memory up to the limit and then in a spill file.
// `spill_dir` may be null. A limit above the host's means three quarters of the available memory.
tg_status tg_homes_open(uint64_t memory_limit, const char* spill_dir, tg_homes** homes);
// The same, for a set whose memory also counts against the limit of `outer`.
tg_status tg_homes_open_within(tg_homes* outer, uint64_t memory_limit, const char* spill_dir,
                               tg_homes** homes);
tg_status tg_homes_close(tg_homes* homes);
tg_status tg_homes_usage(tg_homes* homes, uint64_t* in_memory, uint64_t* spilled);

tg_status tg_home_open(tg_homes* homes, const tg_home_info* info, tg_home** home);
tg_status tg_home_close(tg_home* home);
// The address is valid until both the home and any offloader that uses it are closed.
tg_status tg_home_address(tg_home* home, void** address);
// A home with a `path` outlasts a file that is deleted or has another renamed over it. This fails
// if the address lies in a home whose file has been written to or truncated instead, so that
// reading it would give foreign bytes or SIGBUS. Any other address passes.
tg_status tg_home_check(const void* address);
// Where `ulimit -Hn` is too low to keep every file open, some are read by name. Call this before
// deleting, renaming or replacing a file, to keep it open if a home or a storage is read from it.
// After an error, leave the file as it is.
tg_status tg_file_keep_open(const char* path);
// Takes the pages of an untracked home out of the process's memory, and keeps the contents.
tg_status tg_home_trim(tg_home* home);
// Announces that a large part of a home on disk is about to be written. Until the next
// tg_offloader_take_writes(), writes go straight to the spill file and need no memory, and the
// whole home counts as written. Flush the device's changes to the home first.
tg_status tg_home_expect_writes(tg_home* home);

// --- Dividing a tree of modules into the units of an offloader

enum {
  TG_CALLED_BY_FORWARD = 0,
  // A container that is never called: its parent calls its children.
  TG_NEVER_CALLED = 1,
  TG_CALLED_BY_ENCODE_AND_DECODE = 2
};

typedef struct tg_module {
  // The index of the parent, which must come earlier in the array, or -1 for a root.
  int64_t parent;
  // One of the three values above.
  int64_t entry_points;
  // The module's own storages, without its children's, as indices into `sizes`. Tied weights have
  // the same index.
  const uint32_t* storages;
  uint64_t storage_count;
} tg_module;

// Sets `leaders[i]` to the index of the topmost module in module i's unit, or to -1 if that unit is
// empty. With a `split_above` of 0, each leaf is a unit. Otherwise a subtree is one unit unless it
// is larger than that, or its root is not TG_CALLED_BY_FORWARD. A module that is split gets a unit
// for its own storages.
tg_status tg_find_units(const tg_module* modules, size_t count, const uint64_t* sizes,
                        size_t size_count, uint64_t split_above, int64_t* leaders);

// --- Offloading your own weights. A storage is bytes that move as one, and a unit is the storages
// that some work needs at once. Both are numbered from 0, in the order in which they were added,
// and the number of one that was removed is refused.

typedef struct tg_offloader tg_offloader;
typedef struct tg_lease tg_lease;
typedef uint32_t tg_storage;
typedef uint32_t tg_unit;

typedef struct tg_offload_options {
  size_t struct_size;
  // The part of the budget that the plan leaves for your own allocations.
  uint64_t reserved;
  // A dirty storage with no writable home goes to the first of these three that has room. By
  // default the limits are half of the host's memory on a GPU, 0, and unlimited. Up to half of the
  // pinned limit is used for staging buffers, so with files it must be at least 16 KiB.
  uint64_t pinned_limit;
  uint64_t pageable_limit;
  uint64_t spill_limit;
  const char* spill_dir;
  // Nonzero also caches storages from files in pinned or pageable memory, as far as they fit.
  int64_t cache_files;
  // Nonzero gives the offloader a pool of its own with this budget, in place of the runtime's. That
  // pool and the pinned memory then go back to the system when the offloader is closed.
  uint64_t budget;
  // The unit in which that pool grows, if it is to be larger than the runtime's `granule`.
  uint64_t granule;
  // If not null, the offloader's pinned and pageable memory also count against the limit of these
  // homes, and their spill file is used in place of `spill_dir`. The handle may be closed
  // afterwards.
  tg_homes* homes;
  // How many seconds a lease waits for other threads to close theirs, if those leave it no room. 0
  // means ten minutes, and a negative number not at all.
  double lease_timeout;
} tg_offload_options;

typedef struct tg_storage_info {
  size_t struct_size;
  const char* name;
  uint64_t size;
  // The storage's home is part of a file, which is never written, or your memory, which must
  // outlive the offloader. With no home, the storage has no contents until it is written.
  const char* path;
  uint64_t offset;
  const void* memory;
  // Set `writable` if changes are to be written back to `memory`, and `pinned` if `memory` is
  // pinned.
  int32_t writable;
  int32_t pinned;
  // Or the home is a mapped home, which gives the size too. One that maps a file cannot be written
  // under a lease.
  tg_home* home;
  // Nonzero lets the disk read a storage with a `path` straight into memory that the processor can
  // reach. Its address is then aligned only as far as `offset` is, and it may take one more page.
  int64_t in_place;
} tg_storage_info;

typedef struct tg_plan {
  size_t struct_size;
  uint64_t resident_bytes;
  uint64_t streaming_area;
  uint64_t prefetch_depth;
  uint64_t moved_per_pass;
  // The least budget that works, that overlaps loads with compute, and at which nothing moves.
  uint64_t smallest_budget;
  uint64_t overlap_budget;
  uint64_t resident_budget;
} tg_plan;

typedef struct tg_plan_unit {
  const tg_storage* reads;
  uint64_t read_count;
  const tg_storage* writes;
  uint64_t write_count;
} tg_plan_unit;

typedef struct tg_plan_request {
  size_t struct_size;
  // The size of each storage.
  const uint64_t* sizes;
  uint64_t storage_count;
  const tg_plan_unit* units;
  uint64_t unit_count;
  // One pass, as for tg_offloader_set_order(). With none, each unit is used in turn.
  const tg_unit* order;
  const size_t* steps;
  uint64_t order_count;
  // Units that stay resident whatever the order.
  const tg_unit* held;
  uint64_t held_count;
  // By default there is no limit, and memory is mapped in granules of 2 MiB.
  uint64_t budget;
  uint64_t granule;
} tg_plan_request;

// Makes a plan with no runtime and no offloader, and sets `resident[i]` for the first `count`
// storages. A budget that is too small is no error: compare it with `smallest_budget`.
tg_status tg_make_plan(const tg_plan_request* request, tg_plan* plan, uint8_t* resident,
                       size_t count);

typedef struct tg_offload_stats {
  size_t struct_size;
  uint64_t loaded;
  uint64_t stored;
  uint64_t on_device;
  uint64_t peak_on_device;
  uint64_t pinned;
  uint64_t pageable;
  uint64_t spilled;
  // The number of storages that a lease needed before their load had begun, and the time for which
  // opening leases has blocked.
  uint64_t misses;
  double waited_seconds;
  // The bytes that the offloader's pool holds from the system, and their peak.
  uint64_t reserved;
  uint64_t peak_reserved;
} tg_offload_stats;

typedef struct tg_verdict {
  size_t struct_size;
  // The share of the time after the first pass in which compute waited for transfers. It is
  // negative until there has been such a pass.
  double wait_share;
  double first_pass_wait_seconds;
  // The budget that would remove the wait, or 0 if there is none to name.
  uint64_t budget;
  // The verdict in words. The text is valid until the calling thread's next tg_offloader_verdict().
  const char* text;
} tg_verdict;

tg_status tg_offloader_open(tg_runtime* runtime, const tg_offload_options* options,
                            tg_offloader** offloader);
// Writes changes back to your memory and waits for all transfers. A failure there gives only a
// warning: flush first to get a status. The call is refused in a callback, or while a lease is
// open.
tg_status tg_offloader_close(tg_offloader* offloader);
tg_status tg_offloader_add_storage(tg_offloader* offloader, const tg_storage_info* info,
                                   tg_storage* storage);
// Makes a storage of device memory, whose contents are ready after the stream's work so far. With a
// null `release` it is a block from tg_pool_allocate(), which the offloader then frees, and may
// evict. Otherwise it is outside the budget until it is sent home, and `release` is called once all
// work on it is done. After an error the memory is still yours.
tg_status tg_offloader_adopt(tg_offloader* offloader, const char* name, void* address,
                             uint64_t size, tg_stream stream, tg_callback release, void* user,
                             tg_storage* storage);
// Names some of a storage's bytes. A unit that lists the part brings only those to the device, and
// a write through either shows in both.
tg_status tg_offloader_add_part(tg_offloader* offloader, const char* name, tg_storage whole,
                                uint64_t offset, uint64_t size, tg_storage* part);
// Frees the storage's device memory and its home, after the work on them. Remove its units and
// parts first. The call blocks only for a part, or to write changes back to your memory or to a
// mapped home.
tg_status tg_offloader_remove_storage(tg_offloader* offloader, tg_storage storage);
tg_status tg_offloader_add_unit(tg_offloader* offloader, const char* name, const tg_storage* reads,
                                size_t read_count, const tg_storage* writes, size_t write_count,
                                tg_unit* unit);
// Adds a unit whose use depends on the data, such as an expert. It is in no learned order, and is
// loaded only for a lease or a prefetch. What the plan leaves of the budget caches the most used.
tg_status tg_offloader_add_unit_on_demand(tg_offloader* offloader, const char* name,
                                          const tg_storage* reads, size_t read_count,
                                          tg_unit* unit);
// Also takes the unit out of the order, and ends its hold. The unit must not be leased.
tg_status tg_offloader_remove_unit(tg_offloader* offloader, tg_unit unit);
// Declares the order of a pass. `steps`, unless null, says for how many steps each lease stays
// open.
tg_status tg_offloader_set_order(tg_offloader* offloader, const tg_unit* units, const size_t* steps,
                                 size_t count);
// Ends a pass. With no declared order, the offloader learns one from the passes.
tg_status tg_offloader_end_pass(tg_offloader* offloader);
// Keeps the units of this name on the device, at addresses that change only with parking. Only
// such units can be used in a graph.
tg_status tg_offloader_hold(tg_offloader* offloader, const char* unit_name);
// Lets those units move again. The call is refused while a graph has their addresses.
tg_status tg_offloader_remove_hold(tg_offloader* offloader, const char* unit_name);
// Changes the budget of the offloader's pool: its own, or else the runtime's. Lowering it evicts,
// and if that is not enough the old budget stays.
tg_status tg_offloader_set_budget(tg_offloader* offloader, uint64_t budget);
// Gives the current plan, and sets `resident[i]` for the first `count` storages. If the budget is
// too small, the message of TG_OUT_OF_MEMORY names the smallest that works.
tg_status tg_offloader_plan(tg_offloader* offloader, tg_plan* plan, uint8_t* resident,
                            size_t count);
tg_status tg_offloader_prefetch(tg_offloader* offloader, tg_unit unit);
// These two block, and take all of a storage's bytes.
tg_status tg_offloader_read(tg_offloader* offloader, tg_storage storage, void* to, uint64_t size);
tg_status tg_offloader_write(tg_offloader* offloader, tg_storage storage, const void* from,
                             uint64_t size);
// Reads `count` rows of a table, one after another into `to`, without bringing the table to the
// device. It blocks, and takes none of the budget. No lease may be open to write the storage.
tg_status tg_offloader_read_rows(tg_offloader* offloader, tg_storage storage, uint64_t row_size,
                                 const uint64_t* rows, size_t count, void* to);
// Drops the storage's contents, which are then neither written back nor loaded again.
tg_status tg_offloader_discard(tg_offloader* offloader, tg_storage storage);
// Starts the storage's write-back if it is dirty, and frees its device memory after that. The call
// waits for neither.
tg_status tg_offloader_send_home(tg_offloader* offloader, tg_storage storage);
// For host code that works directly in a storage's `memory`. The first waits until that memory is
// up to date and not in use. The second says that you have changed it.
tg_status tg_offloader_flush_storage(tg_offloader* offloader, tg_storage storage);
tg_status tg_offloader_reload(tg_offloader* offloader, tg_storage storage);
// Finds out which of these storages have been written through their mapped homes, and makes those
// writes their contents. A null `storages` means all. It also takes the homes' pages out of the
// process's memory. `written` gets the number of storages that were written.
tg_status tg_offloader_take_writes(tg_offloader* offloader, const tg_storage* storages,
                                   size_t count, size_t* written);
// Both write all changes home and wait. Parking also empties the device, until the next lease.
tg_status tg_offloader_flush(tg_offloader* offloader);
tg_status tg_offloader_park(tg_offloader* offloader);
tg_status tg_offloader_stats(tg_offloader* offloader, tg_offload_stats* stats);
// The suggested budget includes `others` bytes for your own allocations. 0 means the amount that
// the plan leaves for them.
tg_status tg_offloader_verdict(tg_offloader* offloader, uint64_t others, tg_verdict* verdict);

// Opens a lease for work on a stream, or on the host's own threads. TG_WRITE lets that work change
// all of the unit's storages, not only its `writes`. Close the lease once the work is submitted. If
// other threads' leases leave no room, the call waits its turn, unless that would be a deadlock.
tg_status tg_lease_open(tg_offloader* offloader, tg_unit unit, tg_stream stream, int32_t access,
                        tg_lease** lease);
tg_status tg_lease_open_on_host(tg_offloader* offloader, tg_unit unit, int32_t access,
                                tg_lease** lease);
// Null for a storage that is empty or not in the unit.
tg_status tg_lease_address(tg_lease* lease, tg_storage storage, void** address);
tg_status tg_lease_close(tg_lease* lease);

// --- Swapping memory that you own, for an allocator that decides by itself what leaves the device
// and when. A slot is the home of one buffer. A null `stream` pointer means the calling thread.

typedef struct tg_swap tg_swap;
typedef struct tg_slot tg_slot;

typedef struct tg_slot_copy {
  size_t struct_size;
  // Where the bytes are in the slot, and on the device.
  uint64_t offset;
  void* address;
  uint64_t size;
  // The copy follows the work submitted to these so far, and the slot's earlier copies.
  const tg_stream* after;
  uint64_t after_count;
  // Nonzero says that the rest of the memory's last page is unused. The disk can then read and
  // write memory that starts on a page with no staging.
  int64_t padded;
} tg_slot_copy;

typedef struct tg_swap_usage {
  size_t struct_size;
  // What the homes and the staging take.
  uint64_t in_memory;
  uint64_t spilled;
  // The passes after the first: how many, how long they took, and how much of that tg_slot_wait()
  // held compute up.
  double passes;
  double seconds;
  double waited_seconds;
  double first_pass_wait_seconds;
} tg_swap_usage;

// Homes are in memory up to the limit of `homes`, pinned on a GPU, and then in its spill file. That
// handle may be closed afterwards.
tg_status tg_swap_open(tg_runtime* runtime, tg_homes* homes, tg_swap** swap);
// The call is refused while a slot is open.
tg_status tg_swap_close(tg_swap* swap);
// Ends a pass, if one has begun, and begins the next.
tg_status tg_swap_next_pass(tg_swap* swap, const tg_stream* stream);
// Frees the homes of closed slots, which are otherwise kept for reuse.
tg_status tg_swap_trim(tg_swap* swap);
tg_status tg_swap_stats(tg_swap* swap, tg_swap_usage* usage);

// The slot starts as part of a file, which is never written, or with a null `path` has no contents.
// Either way, the first store must be of all of it.
tg_status tg_slot_open(tg_swap* swap, const char* name, uint64_t size, const char* path,
                       uint64_t offset, tg_slot** slot);
tg_status tg_slot_close(tg_slot* slot);
// Both return once the copy has begun. Keep its memory alive until after tg_slot_wait(). A full
// disk shows in tg_slot_store() itself.
tg_status tg_slot_load(tg_slot* slot, const tg_slot_copy* copy);
tg_status tg_slot_store(tg_slot* slot, const tg_slot_copy* copy);
// Makes the stream's future work follow the slot's copies. The caller itself waits for those with
// files and pageable memory, and gets their error until the next copy begins.
tg_status tg_slot_wait(tg_slot* slot, const tg_stream* stream);
// Says whether that, for a stream, would return without blocking the caller.
tg_status tg_slot_query(tg_slot* slot, int32_t* ready);
// Where the device is the host, ordinary code can read and write the slot at this address, which
// only a store of all of it changes. It is null on a GPU, and while the slot has no contents.
tg_status tg_slot_address(tg_slot* slot, void** address);
// Makes what was written there the contents, and takes the pages out of the process's memory.
tg_status tg_slot_take_writes(tg_slot* slot, int32_t* written);

// --- AdamW, with PyTorch's arithmetic and the same bits on the host and on a GPU

typedef struct tg_adamw tg_adamw;

// Unlike in other structs, a zero here is taken literally: there are no defaults.
typedef struct tg_adamw_update {
  size_t struct_size;
  // The arrays may be any contiguous slice of a tensor. `bf16_weights`, unless null, gets the new
  // weights too.
  uint64_t count;
  float* weights;
  const float* gradient;
  float* first_moment;
  float* second_moment;
  uint16_t* bf16_weights;
  double learning_rate;
  double beta1;
  double beta2;
  double epsilon;
  double weight_decay;
  // The number of this update, counting from 1.
  int64_t step;
  // The global norm of all gradients, and the norm to clip them to. With a `max_gradient_norm` of
  // 0, nothing is clipped. A norm that is not finite is TG_OUT_OF_RANGE.
  double gradient_norm;
  double max_gradient_norm;
} tg_adamw_update;

// `threads` is for work on the host; 0 means one for each core.
tg_status tg_adamw_open(int32_t threads, tg_adamw** adamw);
tg_status tg_adamw_close(tg_adamw* adamw);
// These two work on host memory, and return when they are done.
tg_status tg_adamw_step(tg_adamw* adamw, const tg_adamw_update* update);
tg_status tg_adamw_sum_squares(tg_adamw* adamw, const float* values, uint64_t count, double* sum);
// On device memory, in the stream's order. The second writes tg_adamw_partial_sums() doubles, which
// are to be added up in order.
tg_status tg_adamw_step_on_stream(tg_adamw* adamw, tg_runtime* runtime, tg_stream stream,
                                  const tg_adamw_update* update);
tg_status tg_adamw_sum_squares_on_stream(tg_adamw* adamw, tg_runtime* runtime, tg_stream stream,
                                         const float* values, uint64_t count, double* partial_sums);
uint64_t tg_adamw_partial_sums(uint64_t count);
// The same two for `count` tensors, of which one launch takes dozens. Each tensor's partial sums
// follow those of the one before. If an update is refused, none is made.
tg_status tg_adamw_step_many(tg_adamw* adamw, tg_runtime* runtime, tg_stream stream,
                             const tg_adamw_update* const* updates, size_t count);
tg_status tg_adamw_sum_squares_many(tg_adamw* adamw, tg_runtime* runtime, tg_stream stream,
                                    const float* const* values, const uint64_t* counts,
                                    size_t count, double* partial_sums);

// The first gives the learning rate's factor under a warm-up and a cosine decay; a `decay_steps` of
// 0 means `max_steps`. The second gives a recurrent model's depth, which rises linearly from
// `start` and reaches `target` at step `ramp`. In both, `step` counts from 0.
double tg_learning_rate_factor(int64_t step, int64_t max_steps, int64_t warmup_steps,
                               int64_t decay_steps, double min_ratio);
int64_t tg_recurrent_depth(int64_t step, int64_t target, int64_t start, int64_t ramp);

enum { TG_OWNER_OTHER = 0, TG_OWNER_NORM = 1, TG_OWNER_EMBEDDING = 2 };

typedef struct tg_parameter_info {
  size_t struct_size;
  const char* name;
  const int64_t* shape;
  uint64_t dimensions;
  // The kind of layer that has the parameter, as a TG_OWNER_* value. If it is tied, the first
  // layer.
  int32_t owner;
  int32_t no_weight_decay;
} tg_parameter_info;

// Says whether weight decay applies to the parameter. It does not apply to norms and embeddings,
// names that end in "bias", tensors of fewer than two dimensions, or with `no_weight_decay`.
tg_status tg_parameter_decays(const tg_parameter_info* parameter, int32_t* decays);

// --- Timing ways of running a training step against each other, on the same batches

typedef struct tg_batch_summary {
  int32_t rows;
  int32_t length;
  // The number of tokens, without the padding.
  int64_t tokens;
  // A checksum of the batch's contents. All variants must use the same function.
  uint32_t checksum;
} tg_batch_summary;

typedef struct tg_counter {
  const char* name;
  double value;
} tg_counter;

// One variant at one batch size. Each callback gets a fresh struct. Any memory that a callback
// stores a pointer to must stay valid until the next callback.
typedef struct tg_trial {
  size_t struct_size;
  void* user;
  const char* variant;
  int64_t batch_size;
  // Set by `step`, with a summary for each micro-batch.
  const tg_batch_summary* batches;
  uint64_t batch_count;
  const tg_counter* counters;
  uint64_t counter_count;
  double loader_seconds;
  // Set by `stop`, if the variant has device memory.
  uint64_t peak_allocated;
  uint64_t peak_reserved;
  // The message, set by a callback that returns a status other than TG_OK.
  const char* error;
} tg_trial;

// Unlike in other structs, a zero here is taken literally: there are no defaults.
typedef struct tg_throughput_options {
  size_t struct_size;
  // A folder that is empty or does not exist yet. It gets report.json.
  const char* output;
  // The variants' names. Speed-ups are relative to the one named "eager".
  const char* const* variants;
  uint64_t variant_count;
  const int32_t* batch_sizes;
  uint64_t batch_size_count;
  int32_t warmup;
  int32_t steps;
  // For the report. Tidegate adds its own version.
  const char* device;
  const char* const* version_names;
  const char* const* versions;
  uint64_t version_count;
  // Sets up a trial, and must begin from the same weights, seed and batch each time. It is not
  // timed.
  tg_status (*start)(tg_trial* trial);
  // Asks for the next batch, runs a step on it, and returns when the device is done.
  tg_status (*step)(tg_trial* trial);
  // Follows every `start`, also one that failed, and frees the variant's memory. It may be null.
  void (*stop)(tg_trial* trial);
  void* user;
} tg_throughput_options;

// Runs each variant at each batch size, on the calling thread, where the callbacks may block.
// TG_OUT_OF_MEMORY from one is a result, and the run goes on. Any other error ends it and is
// written to the report, as is a step in which two variants saw different batches.
tg_status tg_measure_throughput(const tg_throughput_options* options);

#ifdef __cplusplus
}
#endif

// NOLINTEND(modernize-*,readability-identifier-naming,performance-enum-size)

#endif  // TIDEGATE_TIDEGATE_H_
