// EmbeddedRuntime's streams. Its memory is in c_memory.cc.

#include "tidegate/embed/internal/embedded_runtime.h"

#include <bit>
#include <mutex>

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
  // First, so that nothing can fail once the stream exists.
  TG_RETURN_IF_ERROR(runtime_->pool(device).status());
  TG_ASSIGN_OR_RETURN(const Stream stream, sync().NewStream(name, device));
  TG_RETURN_IF_ERROR(Remember(stream.native(), {.stream = stream, .lazy = true}).status());
  return stream.native();
}

absl::Status EmbeddedRuntime::ImportStream(StreamHandle handle, Import mode) {
  TG_ASSIGN_OR_RETURN(const Known known, ImportKnown(handle, mode));
  const bool same_mode = known.mode_is_fixed || known.lazy == (mode == Import::kLazy);
  if (same_mode && known.stream.device() == handle.device) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("the stream is already known as ", known.lazy ? "lazy" : "eager", " on device ",
                   known.stream.device(), ". Import it before its first use, or retire it first."));
}

absl::StatusOr<EmbeddedRuntime::Known> EmbeddedRuntime::ImportKnown(StreamHandle handle,
                                                                    Import mode) {
  TG_ASSIGN_OR_RETURN(const Stream stream, sync().ImportStream(handle, mode));
  {
    const std::scoped_lock lock(lock_);
    const auto found = streams_.find(handle.native);
    if (found != streams_.end() && found->second.stream == stream) return found->second;
  }
  TG_ASSIGN_OR_RETURN(const StreamInfo info, runtime_->backend().DescribeStream(handle));
  return Remember(handle.native,
                  {.stream = stream,
                   .lazy = info.device_default || (mode == Import::kLazy && !info.thread_relative),
                   .mode_is_fixed = info.device_default || info.thread_relative});
}

absl::StatusOr<EmbeddedRuntime::Known> EmbeddedRuntime::Remember(tg_stream native, Known known) {
  const Stream& stream = known.stream;
  TG_ASSIGN_OR_RETURN(Pool pool, runtime_->pool(stream.device()));
  const std::scoped_lock lock(lock_);
  known.pool = &raw_pool_;
  if (stream.device() != runtime_->device()) {
    std::unique_ptr<RawPool>& other = other_pools_[stream.device()];
    if (other == nullptr) other = std::make_unique<RawPool>(std::move(pool));
    known.pool = other.get();
  }
  if (native == nullptr) null_stream_ = known.lazy ? &null_streams_.emplace_front(known) : nullptr;
  return streams_[native] = known;
}

absl::InlinedVector<RawPool*, 8> EmbeddedRuntime::RawPools() {
  absl::InlinedVector<RawPool*, 8> pools = {&raw_pool_};
  const std::scoped_lock lock(lock_);
  for (const auto& [device, pool] : other_pools_) pools.push_back(pool.get());
  return pools;
}

absl::StatusOr<EmbeddedRuntime::Known> EmbeddedRuntime::Identify(tg_stream native) {
  TG_RETURN_IF_ERROR(process_.Check());
  std::unique_lock lock(lock_);
  const auto found = streams_.find(native);
  const bool known = found != streams_.end();
  if (known && found->second.lazy) return found->second;
  // An eager stream's handle may be another stream's by now, or stand for this thread's own.
  const int device = known ? found->second.stream.device() : runtime_->device();
  lock.unlock();
  return ImportKnown({native, device}, known ? Import::kEager : foreign_streams_);
}

absl::StatusOr<Stream> EmbeddedRuntime::Resolve(tg_stream native) {
  TG_ASSIGN_OR_RETURN(const Known known, Identify(native));
  return known.stream;
}

absl::StatusOr<Stream> EmbeddedRuntime::Resolve(StreamHandle handle) {
  if (handle.device == runtime_->device()) return Resolve(handle.native);
  // The table has room for the default stream of only one device.
  return sync().ImportStream(handle, foreign_streams_);
}

absl::Status EmbeddedRuntime::Retire(tg_stream native) {
  TG_RETURN_IF_ERROR(process_.Check());
  std::unique_lock lock(lock_);
  // It may be the handle of a stream that was destroyed, which the driver must not be shown.
  if (!streams_.contains(native)) {
    return absl::NotFoundError(
        "the runtime does not know the stream: it was never used, or is retired already");
  }
  lock.unlock();
  TG_ASSIGN_OR_RETURN(const Known known, Identify(native));
  // First, because a new stream may get the handle as soon as this one is destroyed.
  lock.lock();
  // The default stream has two handles.
  absl::erase_if(streams_, [&](const auto& entry) { return entry.second.stream == known.stream; });
  if (!streams_.contains(nullptr)) null_stream_ = nullptr;
  version_ = ++versions;
  lock.unlock();
  const absl::Status retired = sync().Retire(known.stream);
  if (!retired.ok() && sync().Check(known.stream).ok()) Remember(native, known).IgnoreError();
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
