// The C interface's tags: memory that can be paused.

#include <optional>
#include <span>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tidegate/embed/internal/embedded_runtime.h"
#include "tidegate/embed/internal/memory_reports.h"

using namespace tidegate;            // NOLINT(google-build-using-namespace)
using namespace tidegate::internal;  // NOLINT(google-build-using-namespace)

namespace {

// Puts the tag's name before an error's message.
absl::Status Named(const absl::Status& status, const Tag& tag) {
  return status.ok() ? status : WithContext(status, absl::StrCat("tag \"", tag.name, "\""));
}

template <typename Body>
tg_status OnTag(tg_runtime* handle, int32_t device, const char* name, Body body) {
  return Guard(On(handle, [&](EmbeddedRuntime& runtime) -> absl::Status {
    TG_ASSIGN_OR_RETURN(Tag* const tag, runtime.FindTag(device, name));
    return Named(body(tag->raw.pool()), *tag);
  }));
}

absl::StatusOr<void*> Allocate(EmbeddedRuntime& runtime, const char* name, Bytes size,
                               const std::optional<Stream>& stream) {
  TG_ASSIGN_OR_RETURN(Tag* const tag, runtime.FindTag(stream ? stream->device() : -1, name));
  Pool& pool = tag->raw.pool();
  const AllocateOptions options = {.label = tag->name};
  const absl::StatusOr<Allocation> allocation =
      stream ? pool.Allocate(size, *stream, options) : pool.AllocateSync(size, options);
  TG_RETURN_IF_ERROR(Named(allocation.status(), *tag));
  tag->raw.table().Add(*allocation);
  return allocation->data();
}

}  // namespace

tg_status tg_tag_create(tg_runtime* runtime, int32_t device, const char* tag) {
  return Guard(On(runtime, [=](EmbeddedRuntime& r) { return r.AddTag(device, tag); }));
}

tg_status tg_tag_allocate(tg_runtime* runtime, const char* tag, uint64_t size, tg_stream stream,
                          void** address) {
  return Guard(address, OnStream(runtime, stream, [=](EmbeddedRuntime& r, const Stream& on) {
                 return Allocate(r, tag, Bytes(size), on);
               }));
}

tg_status tg_tag_allocate_sync(tg_runtime* runtime, const char* tag, uint64_t size,
                               void** address) {
  return Guard(address, On(runtime, [=](EmbeddedRuntime& r) {
                 return Allocate(r, tag, Bytes(size), std::nullopt);
               }));
}

tg_status tg_tag_pause(tg_runtime* runtime, int32_t device, const char* tag, int32_t contents,
                       const tg_point* points, size_t count, double timeout) {
  return OnTag(runtime, device, tag, [=](Pool& pool) {
    TG_RETURN_IF_ERROR(CheckConstant(contents, TG_CONTENTS_DROP, "contents"));
    PauseOptions options = {.keep = contents == TG_CONTENTS_KEEP};
    TG_ASSIGN_OR_RETURN(options.uses, FenceOf(points, count));
    TG_ASSIGN_OR_RETURN(options.timeout, TimeoutOf(timeout));
    return pool.Pause(options);
  });
}

tg_status tg_tag_resume(tg_runtime* runtime, int32_t device, const char* tag, double timeout) {
  return OnTag(runtime, device, tag, [=](Pool& pool) {
    TG_ASSIGN_OR_RETURN(const absl::Duration duration, TimeoutOf(timeout));
    return pool.Resume(duration);
  });
}

tg_status tg_tag_describe(tg_runtime* runtime, int32_t device, const char* tag, tg_tag_info* info) {
  return OnTag(runtime, device, tag, [=](Pool& pool) {
    TG_ASSIGN_OR_RETURN(const std::span<std::byte> range, pool.Range());
    return WriteStruct(tg_tag_info{.paused = pool.paused() ? 1 : 0,
                                   .saved = pool.saved().count(),
                                   .start = range.data(),
                                   .size = range.size()},
                       info, "tg_tag_info");
  });
}

tg_status tg_tag_trim(tg_runtime* runtime, int32_t device, const char* tag, uint64_t* released) {
  return OnTag(runtime, device, tag,
               [=](Pool& pool) { return WriteTrimmed(pool.Trim(), released); });
}

tg_status tg_tag_stats(tg_runtime* runtime, int32_t device, const char* tag,
                       tg_memory_stats* stats) {
  return OnTag(runtime, device, tag,
               [=](Pool& pool) { return WriteStats(pool.stats(), pool.budget().limit(), stats); });
}

tg_status tg_tag_blocks(tg_runtime* runtime, int32_t device, const char* tag,
                        tg_block_callback visit, void* user) {
  return OnTag(runtime, device, tag,
               [=](Pool& pool) { return VisitBlocks(pool.Blocks(), visit, user); });
}
