// EmbeddedRuntime's streams. Its memory is in c_memory.cc.

#include "tidegate/embed/internal/embedded_runtime.h"

#include <algorithm>
#include <bit>

#include "absl/strings/str_cat.h"

namespace tidegate::internal {
namespace {

std::atomic<uint64_t> versions = 0;

}  // namespace

EmbeddedRuntime::EmbeddedRuntime(std::unique_ptr<Runtime> runtime, Import foreign_streams)
    : runtime_(std::move(runtime)),
      foreign_streams_(foreign_streams),
      raw_pool_(runtime_->pool()),
      arena_table_(runtime_->arena()),
      version_(++versions) {}

absl::StatusOr<int> EmbeddedRuntime::DeviceOf(int32_t device) const {
  if (device == -1) return runtime_->device();
  const int count = runtime_->backend().device_count();
  if (device >= 0 && device < count) return device;
  return absl::InvalidArgumentError(
      absl::StrCat("there is no device ", device, ": the backend has ", count));
}

absl::StatusOr<Pool> EmbeddedRuntime::PoolOf(int32_t device) {
  TG_ASSIGN_OR_RETURN(const int index, DeviceOf(device));
  return runtime_->pool(index);
}

absl::StatusOr<tg_stream> EmbeddedRuntime::NewStream(int device, std::string_view name) {
  // The pool is created first, so that nothing can fail once the stream exists.
  TG_RETURN_IF_ERROR(runtime_->pool(device).status());
  TG_ASSIGN_OR_RETURN(const Stream stream, sync().NewStream(name, device));
  TG_RETURN_IF_ERROR(AddRecord(stream.native(), {.stream = stream, .lazy = true}).status());
  return stream.native();
}

absl::Status EmbeddedRuntime::ImportStream(StreamHandle handle, Import mode) {
  TG_ASSIGN_OR_RETURN(const StreamRecord record, ImportAndRecord(handle, mode));
  const bool same_mode = record.mode_is_fixed || record.lazy == (mode == Import::kLazy);
  if (same_mode && record.stream.device() == handle.device) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "the stream is already known as ", record.lazy ? "lazy" : "eager", " on device ",
      record.stream.device(), ". Import it before its first use, or retire it first."));
}

absl::StatusOr<EmbeddedRuntime::StreamRecord> EmbeddedRuntime::ImportAndRecord(StreamHandle handle,
                                                                               Import mode) {
  TG_ASSIGN_OR_RETURN(const Stream stream, sync().ImportStream(handle, mode));
  {
    const SpinLockHolder lock(lock_);
    const auto found = streams_.find(handle.native);
    if (found != streams_.end() && found->second.stream == stream) return found->second;
  }
  TG_ASSIGN_OR_RETURN(const StreamInfo info, runtime_->backend().DescribeStream(handle));
  return AddRecord(handle.native,
                   {.stream = stream,
                    .lazy = info.device_default || (mode == Import::kLazy && !info.thread_relative),
                    .mode_is_fixed = info.device_default || info.thread_relative});
}

absl::StatusOr<EmbeddedRuntime::StreamRecord> EmbeddedRuntime::AddRecord(tg_stream native,
                                                                         StreamRecord record) {
  const Stream& stream = record.stream;
  TG_ASSIGN_OR_RETURN(Pool pool, runtime_->pool(stream.device()));
  const SpinLockHolder lock(lock_);
  record.pool = &raw_pool_;
  if (stream.device() != runtime_->device()) {
    std::unique_ptr<RawPool>& other = other_pools_[stream.device()];
    if (other == nullptr) other = std::make_unique<RawPool>(std::move(pool));
    record.pool = other.get();
  }
  if (native == nullptr)
    null_stream_ = record.lazy ? &null_streams_.emplace_front(record) : nullptr;
  return streams_[native] = record;
}

absl::InlinedVector<RawPool*, 8> EmbeddedRuntime::OtherPools() {
  absl::InlinedVector<RawPool*, 8> pools;
  const SpinLockHolder lock(lock_);
  for (const auto& [device, pool] : other_pools_) pools.push_back(pool.get());
  for (const std::unique_ptr<Tag>& tag : tags_) pools.push_back(&tag->raw);
  return pools;
}

Tag* EmbeddedRuntime::TagOrNull(int device, std::string_view name) {
  for (const std::unique_ptr<Tag>& tag : tags_) {
    if (tag->name == name && tag->raw.pool().device() == device) return tag.get();
  }
  return nullptr;
}

absl::StatusOr<Tag*> EmbeddedRuntime::FindTag(int32_t device, const char* name) {
  TG_RETURN_IF_ERROR(process_.Check());
  TG_RETURN_IF_ERROR(NotNull(name, "the tag"));
  TG_ASSIGN_OR_RETURN(const int index, DeviceOf(device));
  {
    const SpinLockHolder lock(lock_);
    if (Tag* const tag = TagOrNull(index, name)) return tag;
  }
  return absl::NotFoundError(absl::StrCat("device ", index, " has no tag \"", name,
                                          "\". Create it with tg_tag_create()."));
}

absl::Status EmbeddedRuntime::AddTag(int32_t device, const char* name) {
  if (absl::Status found = FindTag(device, name).status(); !absl::IsNotFound(found)) return found;
  if (*name == '\0') return absl::InvalidArgumentError("the tag is empty");
  TG_ASSIGN_OR_RETURN(const int index, DeviceOf(device));
  TG_ASSIGN_OR_RETURN(Pool pool, runtime_->NewPool(index));
  auto tag = std::make_unique<Tag>(name, std::move(pool));
  const SpinLockHolder lock(lock_);
  if (TagOrNull(index, name) == nullptr) tags_.push_back(std::move(tag));
  return absl::OkStatus();
}

absl::StatusOr<EmbeddedRuntime::StreamRecord> EmbeddedRuntime::LookUp(tg_stream native) {
  TG_RETURN_IF_ERROR(process_.Check());
  SpinLockHolder lock(lock_);
  const auto found = streams_.find(native);
  const bool imported = found != streams_.end();
  if (imported && found->second.lazy) return found->second;
  // An eager stream's handle may be another stream's by now, or stand for this thread's own.
  const int device = imported ? found->second.stream.device() : runtime_->device();
  lock.Unlock();
  return ImportAndRecord({native, device}, imported ? Import::kEager : foreign_streams_);
}

absl::StatusOr<const EmbeddedRuntime::StreamRecord*> EmbeddedRuntime::LookUpCached(
    tg_stream native) {
  if (const StreamRecord* const record = AtHand(native)) return record;
  StreamCache& cache = cache_;
  const uint64_t version = version_;
  auto* entry = std::ranges::find_if(cache, [&](const CachedStream& cached) {
    return cached.version == version && cached.native == native;
  });
  if (entry == cache.end()) {
    TG_ASSIGN_OR_RETURN(const StreamRecord record, LookUp(native));
    *--entry = {record.lazy ? version : 0, native, record};
  }
  std::rotate(cache.begin(), entry, entry + 1);
  return &cache[0].record;
}

absl::StatusOr<Stream> EmbeddedRuntime::Resolve(tg_stream native) {
  TG_RETURN_IF_ERROR(process_.Check());
  TG_ASSIGN_OR_RETURN(const StreamRecord* const record, LookUpCached(native));
  return record->stream;
}

absl::StatusOr<Stream> EmbeddedRuntime::Resolve(StreamHandle handle) {
  if (handle.device == runtime_->device()) return Resolve(handle.native);
  // This bypasses `streams_`, which is keyed by handle alone and so can hold the default stream of
  // only one device.
  return sync().ImportStream(handle, foreign_streams_);
}

absl::Status EmbeddedRuntime::Retire(tg_stream native) {
  TG_RETURN_IF_ERROR(process_.Check());
  SpinLockHolder lock(lock_);
  // It may be the handle of a stream that was destroyed, which the driver must not be shown.
  if (!streams_.contains(native)) {
    return absl::NotFoundError(
        "the runtime does not know the stream: it was never used, or is retired already");
  }
  lock.Unlock();
  TG_ASSIGN_OR_RETURN(const StreamRecord record, LookUp(native));
  // The record is removed first, because a new stream may get the same handle as soon as this one
  // is destroyed.
  lock.Lock();
  // The default stream has two handles.
  absl::erase_if(streams_, [&](const auto& entry) { return entry.second.stream == record.stream; });
  if (!streams_.contains(nullptr)) null_stream_ = nullptr;
  version_ = ++versions;
  lock.Unlock();
  const absl::Status retired = sync().Retire(record.stream);
  if (!retired.ok() && sync().Check(record.stream).ok()) AddRecord(native, record).IgnoreError();
  return retired;
}

absl::StatusOr<Fence> FenceOf(const tg_point* points, size_t count) {
  TG_ASSIGN_OR_RETURN(const auto given, SpanOf(points, count, "the array of points"));
  Fence fence;
  for (const tg_point point : given) fence.Add(std::bit_cast<Point>(point));
  return fence;
}

absl::Status VisitBlocks(const std::vector<BlockInfo>& blocks, tg_block_callback visit,
                         void* user) {
  if (visit == nullptr) return IsNull("the callback");
  for (const BlockInfo& info : blocks) {
    tg_block block = {sizeof(block), info.address, info.size.count(),
                      info.stream.value_or(StreamHandle()).native, TG_BLOCK_FREE};
    if (info.state == BlockInfo::State::kLive) block.state = TG_BLOCK_LIVE;
    if (info.state == BlockInfo::State::kPending) block.state = TG_BLOCK_PENDING;
    visit(user, &block);
  }
  return absl::OkStatus();
}

}  // namespace tidegate::internal
