#include "tidegate/offload/internal/residence.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/base/status.h"
#include "tidegate/offload/internal/host/home_access.h"

namespace tidegate::internal {
namespace {

absl::Status About(const Copies& copies, std::string_view verb, const absl::Status& status) {
  return status.ok() ? status
                     : WithContext(status, absl::StrCat("cannot ", verb, " ", Quote(copies.name)));
}

}  // namespace

Fence Copies::uses() const {
  Fence all = last_write;
  all.Add(reads);
  return all;
}

absl::Status Copies::CheckContents() const {
  if (on_device || at_home) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("cannot read ", Quote(name), ": it was never written, or was discarded"));
}

void Copies::NoteWrite() {
  on_device = true;
  at_home = false;
  storing = nullptr;
}

void Copies::Forget() {
  on_device = at_home = false;
  loading = storing = nullptr;
}

Residence::Residence(Runtime& runtime, Pool pool, std::shared_ptr<HomeAllocator> homes,
                     const OffloadOptions& options, const Stream& in, const Stream& out)
    : sync_(runtime.shared_sync()),
      pool_(std::move(pool)),
      host_accessible_(runtime.device_info().host_accessible),
      annotating_(runtime.backend().wants_annotations()),
      cache_files_(options.cache_files),
      in_(in),
      out_(out),
      homes_(std::move(homes)),
      loader_(*sync_, runtime.device(), homes_->staging(), Mover::Direction::kFromHome),
      storer_(*sync_, runtime.device(), homes_->staging(), Mover::Direction::kToHome) {}

Residence::~Residence() {
  sync_->Retire(in_).IgnoreError();
  sync_->Retire(out_).IgnoreError();
}

absl::Status Residence::Allocate(Copies& copies, bool may_wait) {
  TG_ASSIGN_OR_RETURN(copies.memory, pool_.Allocate(copies.footprint, in_,
                                                    {.label = copies.name,
                                                     .timeout = may_wait ? kDefaultMemoryTimeout
                                                                         : absl::ZeroDuration()}));
  copies.last_write = copies.memory.birth();
  unsealed_loads_ = true;
  stats_.on_device += copies.footprint;
  stats_.peak_on_device = std::max(stats_.peak_on_device, stats_.on_device);
  return absl::OkStatus();
}

void Residence::Consolidate(Bytes size) {
  const absl::StatusOr<Allocation> piece =
      pool_.Allocate(size, in_, {.label = "offloaded storages"});
  if (piece.ok()) pool_.Free(*piece).IgnoreError();
}

absl::Status Residence::Load(Copies& copies) {
  Fence after = copies.uses();
  after.Add(copies.stored);
  if (CopiesOnAStream(copies.home)) {
    TG_RETURN_IF_ERROR(sync_->Wait(in_, after));
    Annotate(copies, true, in_);
    TG_RETURN_IF_ERROR(
        sync_->backend().Copy(in_.handle(), copies.memory.data(), copies.home.memory, copies.size));
    copies.loaded = sync_->Mark(in_);
    unsealed_loads_ = true;
  } else {
    TG_RETURN_IF_ERROR(SealLoads());  // Or the mover would wait for the births of later loads too.
    TG_ASSIGN_OR_RETURN(copies.loading,
                        loader_.Start({copies.home, copies.bytes(), host_accessible_, copies.name,
                                       std::move(after), copies.storing}));
    copies.loaded = copies.loading->done;
  }
  copies.last_write.Add(copies.loaded);
  copies.on_device = true;
  stats_.loaded += copies.size;
  return absl::OkStatus();
}

absl::Status Residence::SealLoads() {
  if (unsealed_loads_) TG_RETURN_IF_ERROR(sync_->Record(in_).status());
  unsealed_loads_ = false;
  return absl::OkStatus();
}

absl::Status Residence::AwaitLoad(Copies& copies, absl::Duration timeout) {
  if (copies.loading == nullptr) return absl::OkStatus();
  if (!sync_->IsComplete(copies.loading->done)) {
    Clock& clock = *sync_->options().clock;
    const absl::Duration start = clock.Now();
    const absl::Status waited = sync_->HostWait(copies.loading->done, timeout);
    stats_.waited += clock.Now() - start;
    TG_RETURN_IF_ERROR(waited);
  }
  const absl::Status status = copies.loading->status;
  Reap(copies);
  return About(copies, "load", status);
}

void Residence::AddTransfers(const Copies& copies, bool to_write, Fence& fence) const {
  for (const Point point : copies.last_write) {
    if (point.stream() == in_.id() || point == copies.loaded) fence.Add(point);
  }
  if (to_write) fence.Add(copies.stored);
}

void Residence::Reap(Copies& copies) {
  if (copies.written_by_graph && copies.on_device) copies.at_home = false;
  if (copies.loading != nullptr && sync_->IsComplete(copies.loading->done)) {
    if (!copies.loading->status.ok()) copies.on_device = false;
    copies.loading = nullptr;
  }
  if (copies.storing == nullptr || !sync_->IsComplete(copies.storing->done)) return;
  if (!copies.storing->status.ok()) {
    // With no good copy left it is kept, so that every load gives its error.
    if (!copies.on_device || copies.loading != nullptr) return;
    copies.at_home = false;
  }
  copies.storing = nullptr;
}

absl::Status Residence::MakeHomeWritable(Copies& copies) {
  const bool moves = copies.home.writable && copies.home.callers && copies.mapped != nullptr &&
                     HomeAccess::NeedsPreparing(*copies.mapped);
  if (copies.home.writable && !moves) return absl::OkStatus();
  if (moves) {
    TG_RETURN_IF_ERROR(sync_->HostWait(copies.stored));
    TG_RETURN_IF_ERROR(HomeAccess::PrepareForWrite(*copies.mapped));
  }
  TG_ASSIGN_OR_RETURN(Home home,
                      moves ? homes_->HomeOf(copies.mapped) : homes_->NewHome(copies.size));
  std::shared_ptr<const void> owner = std::exchange(copies.home, std::move(home)).owner;
  // A load may still have to read the old home. If the release is refused, the owner is leaked.
  if (owner != nullptr && !sync_->IsComplete(copies.loaded))
    sync_->ReleaseWhenComplete(copies.loaded, [owner = std::move(owner)] {}).IgnoreError();
  return absl::OkStatus();
}

absl::Status Residence::Store(Copies& copies) {
  Reap(copies);
  if (!copies.on_device || copies.at_home) return absl::OkStatus();
  TG_RETURN_IF_ERROR(About(copies, "write back", MakeHomeWritable(copies)));
  Fence after = copies.last_write;
  after.Add({copies.stored, copies.loaded});
  if (CopiesOnAStream(copies.home)) {
    TG_RETURN_IF_ERROR(sync_->Wait(out_, after));
    Annotate(copies, false, out_);
    TG_RETURN_IF_ERROR(sync_->backend().Copy(out_.handle(), copies.home.memory,
                                             copies.memory.data(), copies.size));
    const absl::StatusOr<Point> recorded = sync_->Record(out_);
    copies.stored = recorded.ok() ? *recorded : sync_->Mark(out_);
    copies.storing = nullptr;
  } else {
    TG_ASSIGN_OR_RETURN(copies.storing,
                        storer_.Start({copies.home, copies.bytes(), host_accessible_, copies.name,
                                       std::move(after)}));
    copies.stored = copies.storing->done;
  }
  copies.reads.Add(copies.stored);
  copies.at_home = true;
  stats_.stored += copies.size;
  return absl::OkStatus();
}

absl::Status Residence::AwaitStore(Copies& copies) {
  TG_RETURN_IF_ERROR(sync_->HostWait(copies.stored));
  const absl::Status status = copies.storing != nullptr ? copies.storing->status : absl::OkStatus();
  Reap(copies);
  return About(copies, "write back", status);
}

absl::Status Residence::Drop(Copies& copies) {
  if (!copies.has_memory()) return absl::OkStatus();
  Reap(copies);
  if (cache_files_ && copies.home.checkpoint != nullptr && copies.on_device &&
      copies.loading == nullptr) {
    if (std::optional<Home> home = homes_->NewHomeInMemory(copies.size)) {
      copies.home = *std::move(home);
      copies.at_home = false;
    }
  }
  TG_RETURN_IF_ERROR(Store(copies));
  const Fence uses = copies.uses();
  // With these waits the next load can take the memory at once. Without one, the pool sets it
  // aside.
  for (const Point point : uses) {
    if (sync_->StateOf(point) == PointState::kQueued) sync_->Wait(in_, point).IgnoreError();
  }
  TG_RETURN_IF_ERROR(pool_.Free(copies.memory, uses));
  copies.memory = {};
  copies.written_by_graph = false;
  copies.on_device = false;
  copies.loading = nullptr;
  copies.last_write.Clear();
  copies.reads.Clear();
  stats_.on_device -= copies.footprint;
  return absl::OkStatus();
}

absl::Status Residence::Await(const absl::StatusOr<std::shared_ptr<const Transfer>>& transfer) {
  TG_RETURN_IF_ERROR(transfer.status());
  TG_RETURN_IF_ERROR(sync_->HostWait((*transfer)->done));
  return (*transfer)->status;
}

absl::Status Residence::Read(Copies& copies, std::span<std::byte> to) {
  Reap(copies);
  if (copies.at_home) {
    return About(
        copies, "read",
        Await(loader_.Start({copies.home, to, true, copies.name, copies.stored, copies.storing})));
  }
  const Home callers = {.memory = to.data()};
  return About(copies, "read",
               Await(storer_.Start(
                   {callers, copies.bytes(), host_accessible_, copies.name, copies.last_write})));
}

absl::Status Residence::Write(Copies& copies, std::span<const std::byte> from) {
  // A mover only reads it.
  const std::span<std::byte> source(const_cast<std::byte*>(from.data()), from.size());
  Fence after = copies.uses();
  after.Add({copies.stored, copies.loaded});
  const bool to_device = copies.has_memory();
  if (!to_device) TG_RETURN_IF_ERROR(About(copies, "write", MakeHomeWritable(copies)));
  const absl::Status status = Await(
      to_device
          ? loader_.Start(
                {{.memory = source.data()}, copies.bytes(), host_accessible_, copies.name, after})
          : storer_.Start({copies.home, source, true, copies.name, after}));
  // A write that failed half way leaves no contents rather than a mixture.
  copies.on_device = to_device && status.ok();
  copies.at_home = !to_device && status.ok();
  copies.loading = copies.storing = nullptr;
  return About(copies, "write", status);
}

void Residence::Annotate(const Copies& copies, bool written, const std::optional<Stream>& stream,
                         std::source_location where) const {
  if (!annotating_ || !copies.has_memory() || (stream && !sync_->Check(*stream).ok())) return;
  sync_->backend().Annotate(
      {written ? Annotation::What::kWrite : Annotation::What::kRead, copies.memory.data(),
       copies.size, stream ? std::optional(stream->handle()) : std::nullopt, copies.name, where});
}

OffloadStats Residence::stats() const {
  OffloadStats stats = stats_;
  homes_->AddTo(stats);
  return stats;
}

}  // namespace tidegate::internal
