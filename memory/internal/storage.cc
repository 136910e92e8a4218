#include "tidegate/memory/internal/storage.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/blocking.h"
#include "tidegate/base/status.h"
#include "tidegate/memory/internal/allocator.h"

namespace tidegate::internal {
namespace {

bool SameActor(const Use& a, const Use& b) {
  return a.stream == b.stream && (a.stream || a.opener == b.opener);
}

const char* Verb(Access access) { return access == Access::kRead ? "read" : "write"; }

}  // namespace

Storage::Storage(std::shared_ptr<Allocator> allocator, const Stream& home, Bytes size,
                 std::string label)
    : sync_(allocator->sync()),
      size_(size),
      label_(std::move(label)),
      device_(allocator->backing().traits().device),
      host_accessible_(allocator->backing().traits().host_accessible),
      allocator_(std::move(allocator)),
      home_(home) {}

Storage::Storage(std::shared_ptr<SyncManager> sync, Foreign foreign, Bytes size, std::string label)
    : sync_(std::move(sync)),
      size_(size),
      label_(std::move(label)),
      device_(foreign.device),
      host_accessible_(foreign.host_accessible),
      deleter_(std::move(foreign.deleter)),
      address_(foreign.data),
      last_write_(foreign.ready) {
  if (annotating_ && deleter_ && process_.valid()) {
    sync_->backend().Annotate(
        {Annotation::What::kBorrow, foreign.data, size_, std::nullopt, label_});
  }
}

absl::StatusOr<std::shared_ptr<Storage>> Storage::Wrap(std::shared_ptr<SyncManager> sync,
                                                       Foreign foreign, Bytes size,
                                                       std::string label) {
  if (foreign.data == nullptr && size > Bytes()) {
    return absl::InvalidArgumentError(absl::StrCat("cannot wrap ", size, " at a null address"));
  }
  return std::make_shared<Storage>(std::move(sync), std::move(foreign), size, std::move(label));
}

Storage::~Storage() {
  Fence uses = last_write_;
  uses.Add(reads_);
  // Neither call fails for points that the service issued. If one did, it would leak.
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

absl::StatusOr<OpenUse> Storage::Open(const Buffer& buffer, const Use& use) {
  if (buffer.empty()) return OpenUse();
  Storage& storage = *Of(buffer);
  SyncManager& sync = storage.sync();
  TG_RETURN_IF_ERROR(storage.process_.Check());
  if (use.stream) {
    TG_RETURN_IF_ERROR(sync.Check(*use.stream));
    if (!use.is_copy) TG_RETURN_IF_ERROR(storage.EnableAccess(*use.stream));
  } else if (!storage.host_accessible_) {
    return absl::FailedPreconditionError(absl::StrCat("the processor cannot ", Verb(use.access),
                                                      " ", storage.Name(), ". Copy it instead."));
  }
  TG_RETURN_IF_ERROR(storage.AllocateOnce(use));

  TG_ASSIGN_OR_RETURN(const Fence earlier, storage.Begin(use));
  absl::Status waited = use.stream ? sync.Wait(*use.stream, earlier) : sync.HostWait(earlier);
  if (!waited.ok()) {
    const std::scoped_lock lock(storage.mu_);
    storage.Forget(use);
    return waited;
  }
  if (use.stream && sync.IsCapturing(*use.stream)) {
    // The view may well close after the capture has ended.
    const std::scoped_lock lock(storage.mu_);
    (use.access == Access::kWrite ? storage.last_write_ : storage.reads_)
        .Add(sync.Mark(*use.stream));
  }
  storage.Annotate(use);
  return OpenUse(Of(buffer), use, {storage.address(), storage.size().count()});
}

absl::StatusOr<Fence> Storage::Begin(const Use& use) {
  const std::scoped_lock lock(mu_);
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

void Storage::End(const Use& use, const Fence& done) {
  if (!process_.valid()) return;
  const std::scoped_lock lock(mu_);
  Forget(use);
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

void Storage::Forget(const Use& use) {
  open_.erase(std::ranges::find_if(open_, [&use](const Use& open) {
    return SameActor(open, use) && open.access == use.access;
  }));
}

absl::Status Storage::AllocateOnce(const Use& use) {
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
  // On the stream that needs it, which then has no birth to wait for.
  const Stream& stream = use.stream && use.stream->device() == device_ ? *use.stream : home_;
  TG_ASSIGN_OR_RETURN(const Allocation allocation,
                      allocator_->Allocate(size_, stream, {.label = label_, .where = use.where}));
  Keep(allocation);
  return absl::OkStatus();
}

absl::Status Storage::AllocateForHost(Bytes alignment) {
  TG_ASSIGN_OR_RETURN(const Allocation allocation,
                      allocator_->AllocateForHost(size_, alignment, {.label = label_}));
  Keep(allocation);
  return absl::OkStatus();
}

void Storage::Keep(const Allocation& allocation) {
  allocation_ = allocation;
  const std::scoped_lock lock(mu_);
  last_write_ = allocation.birth();
  address_.store(allocation.data(), std::memory_order_release);
}

absl::Status Storage::EnableAccess(const Stream& stream) const {
  if (!device_ || *device_ == stream.device()) return absl::OkStatus();
  return WithContext(sync_->backend().EnablePeerAccess(stream.device(), *device_),
                     absl::StrCat("device ", stream.device(), " cannot use ", Name(),
                                  " in place, so it must be copied"));
}

Fence Storage::ready() const {
  if (!process_.valid()) return {};
  const std::scoped_lock lock(mu_);
  return last_write_;
}

void Storage::Annotate(const Use& use) const {
  // A copy announces its own exact range.
  if (!use.is_copy) Annotate(use, Bytes(), size_);
}

void Storage::Annotate(const Use& use, Bytes offset, Bytes size) const {
  if (!annotating_ || !process_.valid()) return;
  // A view may outlive its stream, whose last event has then covered the work.
  if (use.stream && !sync_->Check(*use.stream).ok()) return;
  sync_->backend().Annotate(
      {use.access == Access::kRead ? Annotation::What::kRead : Annotation::What::kWrite,
       address() + offset.count(), size,
       use.stream ? std::optional(use.stream->handle()) : std::nullopt, label_, use.where});
}

std::string Storage::Name() const {
  return label_.empty() ? absl::StrCat("a buffer of ", size_) : absl::StrCat("\"", label_, "\"");
}

}  // namespace tidegate::internal
