#include "tidegate/memory/internal/blob/buffer_state.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/blocking.h"
#include "tidegate/base/status.h"
#include "tidegate/memory/internal/pool/allocator.h"

namespace tidegate::internal {
namespace {

bool SameActor(const Use& a, const Use& b) {
  return a.stream == b.stream && (a.stream || a.opener == b.opener);
}

const char* Verb(Access access) { return access == Access::kRead ? "read" : "write"; }

}  // namespace

BufferState::BufferState(std::shared_ptr<Allocator> allocator, const Stream& default_stream,
                         Bytes size, std::string label)
    : sync_(allocator->sync()),
      size_(size),
      label_(std::move(label)),
      device_(allocator->backing().traits().device),
      host_accessible_(allocator->backing().traits().host_accessible),
      allocator_(std::move(allocator)),
      default_stream_(default_stream) {}

BufferState::BufferState(std::shared_ptr<SyncManager> sync, External external, Bytes size,
                         std::string label)
    : sync_(std::move(sync)),
      size_(size),
      label_(std::move(label)),
      device_(external.device),
      host_accessible_(external.host_accessible),
      deleter_(std::move(external.deleter)),
      address_(external.data),
      last_write_(external.ready) {
  if (annotating_ && deleter_ && process_.valid()) {
    sync_->backend().Annotate(
        {Annotation::What::kBorrow, external.data, size_, std::nullopt, label_});
  }
}

absl::StatusOr<std::shared_ptr<BufferState>> BufferState::Wrap(std::shared_ptr<SyncManager> sync,
                                                               External external, Bytes size,
                                                               std::string label) {
  if (external.data == nullptr && size > Bytes()) {
    return absl::InvalidArgumentError(absl::StrCat("cannot wrap ", size, " at a null address"));
  }
  return std::make_shared<BufferState>(std::move(sync), std::move(external), size,
                                       std::move(label));
}

BufferState::~BufferState() {
  Fence uses = last_write_;
  uses.Add(reads_);
  // Neither call below fails for points that the service issued. If one did, the memory would leak.
  if (allocator_ != nullptr) {
    allocator_->Free(allocation_, uses, std::source_location::current()).IgnoreError();
    return;
  }
  if (!deleter_) return;
  if (annotating_) {
    deleter_ = [&backend = sync_->backend(), address = address(), size = size_, label = label_,
                deleter = std::move(deleter_)]() mutable {
      backend.Annotate({Annotation::What::kRelease, address, size, std::nullopt, label,
                        std::source_location::current()});
      std::move(deleter)();
    };
  }
  sync_->ReleaseWhenComplete(uses, std::move(deleter_)).IgnoreError();
}

absl::StatusOr<OpenUse> BufferState::Open(const Buffer& buffer, const Use& use) {
  if (buffer.empty()) return OpenUse();
  BufferState& state = *Of(buffer);
  SyncManager& sync = state.sync();
  TG_RETURN_IF_ERROR(state.process_.Check());
  if (use.stream) {
    TG_RETURN_IF_ERROR(sync.Check(*use.stream));
    if (!use.is_copy) TG_RETURN_IF_ERROR(state.EnableAccess(*use.stream));
  } else if (!state.host_accessible_) {
    return absl::FailedPreconditionError(absl::StrCat("the processor cannot ", Verb(use.access),
                                                      " ", state.Name(), ". Copy it instead."));
  }
  if (state.allocator_ != nullptr && state.allocator_->mapper().frozen()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "cannot ", Verb(use.access), " ", state.Name(), ": its pool is paused. Resume it first."));
  }
  TG_RETURN_IF_ERROR(state.AllocateOnce(use));

  TG_ASSIGN_OR_RETURN(const Fence earlier, state.Begin(use));
  absl::Status waited = use.stream ? sync.Wait(*use.stream, earlier) : sync.HostWait(earlier);
  if (!waited.ok()) {
    const MutexLock lock(state.mu_);
    state.RemoveOpenUse(use);
    return waited;
  }
  if (use.stream && sync.IsCapturing(*use.stream)) {
    // The use is marked now as well, because the view may close after the capture has ended.
    const Point captured = sync.Mark(*use.stream);
    state.TellPool(use, captured);
    const MutexLock lock(state.mu_);
    (use.access == Access::kWrite ? state.last_write_ : state.reads_).Add(captured);
  }
  state.Annotate(use);
  return OpenUse(Of(buffer), use, {state.address(), state.size().count()});
}

absl::StatusOr<Fence> BufferState::Begin(const Use& use) {
  const MutexLock lock(mu_);
  for (const Use& open : open_) {
    if (SameActor(open, use) || std::max(open.access, use.access) == Access::kRead) continue;
    return absl::FailedPreconditionError(absl::StrCat(
        "cannot ", Verb(use.access), " ", Name(), " while a view to ", Verb(open.access),
        " it is open ", open.stream ? "on another stream" : "on the host", ", from ",
        open.where.file_name(), ":", open.where.line(), ". Close that view first."));
  }
  open_.push_back(use);
  Fence earlier = last_write_;
  if (use.access == Access::kWrite) earlier.Add(reads_);
  return earlier;
}

void BufferState::End(const Use& use, const Fence& done) {
  if (!process_.valid()) return;
  TellPool(use, done);
  const MutexLock lock(mu_);
  RemoveOpenUse(use);
  // A write waited for all earlier work on other streams, so its own point covers that.
  const auto superseded = [&](Point point) {
    if (sync_->IsComplete(point)) return true;
    return use.access == Access::kWrite && use.stream && point.stream() != use.stream->id() &&
           sync_->IsOrdered(point, *use.stream);
  };
  reads_.RemoveIf(superseded);
  last_write_.RemoveIf(superseded);
  (use.access == Access::kWrite ? last_write_ : reads_).Add(done);
}

void BufferState::TellPool(const Use& use, const Fence& work) const {
  if (allocator_ == nullptr || !device_) return;
  const auto is_own = [this](Point point) { return point.stream() == allocated_on_.id(); };
  if (use.stream == allocated_on_ && std::ranges::all_of(work, is_own)) return;
  allocator_->mapper().pauser().NoteWork(work);
}

void BufferState::RemoveOpenUse(const Use& use) {
  open_.erase(std::ranges::find_if(open_, [&use](const Use& open) {
    return SameActor(open, use) && open.access == use.access;
  }));
}

absl::Status BufferState::AllocateOnce(const Use& use) {
  if (address() != nullptr) return absl::OkStatus();
  while (allocating_.test_and_set()) {
    if (CallbackScope::active()) {
      return absl::FailedPreconditionError(
          absl::StrCat(Name(), " is being allocated, and a callback or evictor may not wait"));
    }
    allocating_.wait(true);
  }
  const absl::Cleanup done = [this] {
    allocating_.clear();
    allocating_.notify_all();
  };
  if (address() != nullptr) return absl::OkStatus();
  // Allocate on the stream that will use the memory, so that it need not wait for the block's
  // birth.
  const Stream& stream =
      use.stream && use.stream->device() == device_ ? *use.stream : default_stream_;
  TG_ASSIGN_OR_RETURN(const Allocation allocation,
                      allocator_->Allocate(size_, stream, {.label = label_, .where = use.where}));
  allocated_on_ = stream;
  SetAllocation(allocation);
  return absl::OkStatus();
}

absl::Status BufferState::AllocateForHost(Bytes alignment) {
  TG_ASSIGN_OR_RETURN(const Allocation allocation,
                      allocator_->AllocateForHost(size_, alignment, {.label = label_}));
  SetAllocation(allocation);
  return absl::OkStatus();
}

void BufferState::SetAllocation(const Allocation& allocation) {
  allocation_ = allocation;
  const MutexLock lock(mu_);
  last_write_ = allocation.birth();
  address_.store(allocation.data(), std::memory_order_release);
}

absl::Status BufferState::EnableAccess(const Stream& stream) const {
  if (!device_ || *device_ == stream.device()) return absl::OkStatus();
  return WithContext(sync_->backend().EnablePeerAccess(stream.device(), *device_),
                     absl::StrCat("device ", stream.device(), " cannot use ", Name(),
                                  " in place, so it must be copied"));
}

Fence BufferState::ready() const {
  if (!process_.valid()) return {};
  const MutexLock lock(mu_);
  return last_write_;
}

void BufferState::Annotate(const Use& use) const {
  // A copy announces its own exact range.
  if (!use.is_copy) Annotate(use, Bytes(), size_);
}

void BufferState::Annotate(const Use& use, Bytes offset, Bytes size) const {
  if (!annotating_ || !process_.valid()) return;
  // A view may outlive its stream, whose last event has then covered the work.
  if (use.stream && !sync_->Check(*use.stream).ok()) return;
  sync_->backend().Annotate(
      {use.access == Access::kRead ? Annotation::What::kRead : Annotation::What::kWrite,
       address() + offset.count(), size,
       use.stream ? std::optional(use.stream->handle()) : std::nullopt, label_, use.where});
}

std::string BufferState::Name() const {
  return label_.empty() ? absl::StrCat("a buffer of ", size_) : absl::StrCat("\"", label_, "\"");
}

}  // namespace tidegate::internal
