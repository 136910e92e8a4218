#include "tidegate/offload/internal/scheduler/transfer_engine.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/base/status.h"
#include "tidegate/offload/internal/host/home_access.h"

namespace tidegate::internal {
namespace {

// The bytes of a home from `offset` on. A transfer is kept alive by fences, not by the owner.
Home Slice(Home home, Bytes offset) {
  home.owner = nullptr;
  if (home.memory != nullptr) {
    home.memory += offset.count();
  } else {
    home.offset += offset.count();
  }
  return home;
}

void SetState(StorageRecord& storage, StorageState state) {
  storage.state = state;
  storage.device.load = nullptr;
}

// All of the storage's bytes have new contents, so earlier write-backs of them no longer matter.
void ForgetWriteBacks(StorageRecord& storage) {
  storage.home_uses.write_back = nullptr;
  if (storage.is_part()) return;
  for (StorageRecord* part : storage.aliases) part->home_uses.write_back = nullptr;
}

}  // namespace

absl::Status About(const StorageRecord& storage, std::string_view verb,
                   const absl::Status& status) {
  return status.ok() ? status
                     : WithContext(status, absl::StrCat("cannot ", verb, " ", Quote(storage.name)));
}

absl::Status AwaitTransfer(SyncManager& sync, const TransferEngine::Started& transfer) {
  TG_RETURN_IF_ERROR(transfer.status());
  TG_RETURN_IF_ERROR(sync.HostWait((*transfer)->done));
  return (*transfer)->status;
}

TransferEngine::TransferEngine(Setup setup)
    : setup_(std::move(setup)),
      annotating_(sync().backend().wants_annotations()),
      loader_(sync(), setup_.pool.device(), homes()->staging(), IoWorker::Direction::kFromHome),
      storer_(sync(), setup_.pool.device(), homes()->staging(), IoWorker::Direction::kToHome) {}

TransferEngine::~TransferEngine() {
  sync().Retire(setup_.load_stream).IgnoreError();
  sync().Retire(setup_.store_stream).IgnoreError();
}

absl::StatusOr<Allocation> TransferEngine::Allocate(Bytes size, std::string_view label,
                                                    bool opportunistic) {
  return setup_.pool.Allocate(size, load_stream(),
                              {.label = label, .opportunistic = opportunistic});
}

bool TransferEngine::Consolidate(Bytes size, bool opportunistic) {
  const absl::StatusOr<Allocation> piece = Allocate(size, "offloaded storages", opportunistic);
  if (piece.ok()) Free(*piece);
  return piece.ok();
}

void TransferEngine::Attach(StorageRecord& storage, const Allocation& block) {
  storage.device.block = block;
  storage.device.data = block.data() + storage.skew.count();
  storage.device.last_write.Add(block.birth());
  unsealed_loads_ = true;
  CountIn(storage);
}

void TransferEngine::Adopt(StorageRecord& storage, DeviceCopy copy) {
  storage.device = std::move(copy);
  storage.state = StorageState::kDirty;
  CountIn(storage);
}

void TransferEngine::CountIn(const StorageRecord& storage) {
  pool_bytes_ += storage.device.block.size();
  stats_.on_device += storage.footprint;
  stats_.peak_on_device = std::max(stats_.peak_on_device, stats_.on_device);
}

absl::Status TransferEngine::Drop(StorageRecord& storage) {
  DeviceCopy& device = storage.device;
  if (!device.exists()) return absl::OkStatus();
  TG_RETURN_IF_ERROR(Store(storage));
  const Fence uses = device.uses();
  if (device.block.data() == nullptr) {
    Release(std::move(device.foreign), uses);
  } else {
    // After these waits the next load can take the block at once. The pool would set it aside.
    for (const Point point : uses) {
      if (sync().StateOf(point) == PointState::kQueued)
        sync().Wait(load_stream(), point).IgnoreError();
    }
    TG_RETURN_IF_ERROR(setup_.pool.Free(device.block, uses));
  }
  pool_bytes_ -= device.block.size();
  stats_.on_device -= storage.footprint;
  device = {};
  if (storage.state != StorageState::kEmpty) storage.state = StorageState::kAtHome;
  return absl::OkStatus();
}

void TransferEngine::Release(std::shared_ptr<const void> owner, const Fence& uses) const {
  // If the service refuses the callback it leaks `owner`, which is safer than freeing it early.
  if (owner != nullptr)
    sync().ReleaseWhenComplete(uses, [owner = std::move(owner)] {}).IgnoreError();
}

bool TransferEngine::NeedsHome(const StorageRecord& storage) {
  const StorageRecord& whole = *storage.whole;
  return !whole.home.writable || whole.home_stale ||
         (whole.mapped != nullptr && whole.home.callers &&
          HomeAccess::NeedsPreparing(*whole.mapped));
}

void TransferEngine::SetHome(StorageRecord& storage, Home home) {
  homes()->Retire(std::exchange(storage.home, std::move(home)).owner, HomeUsesOf(storage));
  storage.home_stale = false;
}

Fence TransferEngine::HomeWritesOf(const StorageRecord& storage) {
  Fence writes = storage.home_uses.writes;
  for (const StorageRecord* alias : storage.aliases) writes.Add(alias->home_uses.writes);
  return writes;
}

Fence TransferEngine::HomeUsesOf(const StorageRecord& storage) {
  Fence uses = HomeWritesOf(storage);
  uses.Add(storage.home_uses.reads);
  for (const StorageRecord* alias : storage.aliases) uses.Add(alias->home_uses.reads);
  return uses;
}

bool TransferEngine::CanUseStream(const Home& home, const Fence& after) const {
  return home.memory != nullptr && (home.pinned || setup_.host_accessible) &&
         std::ranges::none_of(
             after, [this](Point point) { return sync().StateOf(point) == PointState::kOnHost; });
}

Transfer TransferEngine::WithHomeOf(const StorageRecord& storage, Fence after) {
  return {.home = Slice(storage.whole->home, storage.offset),
          .label = storage.name,
          .after = std::move(after),
          .owns_last_page = storage.offset + storage.size == storage.whole->size};
}

Transfer TransferEngine::WithBothCopiesOf(const StorageRecord& storage, Fence after) const {
  Transfer transfer = WithHomeOf(storage, std::move(after));
  transfer.memory = storage.device_bytes();
  transfer.accessible = setup_.host_accessible;
  transfer.block = {storage.device.block.data(), storage.device.block.size().count()};
  return transfer;
}

void TransferEngine::AddSources(StorageRecord& storage, Transfer& transfer) {
  const auto add = [&](StorageRecord& writer) {
    Reap(writer);
    if (writer.home_uses.write_back != nullptr)
      transfer.sources.push_back(writer.home_uses.write_back);
  };
  add(storage);
  for (StorageRecord* alias : storage.aliases) add(*alias);
}

absl::Status TransferEngine::Load(StorageRecord& storage) {
  DeviceCopy& device = storage.device;
  const Home& home = storage.whole->home;
  Fence after = device.uses();
  after.Add(HomeWritesOf(storage));
  const auto may_be_lost = [](const StorageRecord* writer) {
    return writer->home_uses.write_back != nullptr;
  };
  Point done;
  if (CanUseStream(home, after) && !may_be_lost(&storage) &&
      std::ranges::none_of(storage.aliases, may_be_lost)) {
    TG_RETURN_IF_ERROR(sync().Wait(load_stream(), after));
    Annotate(storage, true, load_stream());
    TG_RETURN_IF_ERROR(sync().backend().Copy(load_stream().handle(), device.data,
                                             home.memory + storage.offset.count(), storage.size));
    done = sync().Mark(load_stream());
    unsealed_loads_ = true;
    storage.state = StorageState::kClean;
  } else {
    TG_RETURN_IF_ERROR(SealLoads());  // Or the worker would wait for later blocks' births too.
    Transfer transfer = WithBothCopiesOf(storage, std::move(after));
    AddSources(storage, transfer);
    TG_ASSIGN_OR_RETURN(device.load, loader_.Start(std::move(transfer)));
    done = device.load->done;
    storage.state = StorageState::kLoading;
  }
  device.last_write.Add(done);
  storage.home_uses.reads.Add(done);
  stats_.loaded += storage.size;
  return absl::OkStatus();
}

absl::Status TransferEngine::SealLoads() {
  if (!unsealed_loads_) return absl::OkStatus();
  TG_ASSIGN_OR_RETURN(const Point sealed, sync().Record(load_stream()));
  unsealed_loads_ = false;
  return wddm().Flush(sealed);
}

absl::Status TransferEngine::Store(StorageRecord& storage) {
  Reap(storage);
  if (storage.state != StorageState::kDirty) return absl::OkStatus();
  const Home& home = storage.whole->home;
  if (!home.writable) return About(storage, "write back", absl::InternalError("it has no home"));
  Fence after = HomeUsesOf(storage);
  after.Add(storage.device.last_write);
  Point done;
  if (CanUseStream(home, after)) {
    const Stream& stream = setup_.store_stream;
    TG_RETURN_IF_ERROR(sync().Wait(stream, after));
    Annotate(storage, false, stream);
    TG_RETURN_IF_ERROR(sync().backend().Copy(stream.handle(), home.memory + storage.offset.count(),
                                             storage.device.data, storage.size));
    const absl::StatusOr<Point> recorded = sync().Record(stream);
    done = recorded.ok() ? *recorded : sync().Mark(stream);
    wddm().Flush(done).IgnoreError();
    storage.home_uses.write_back = nullptr;
  } else {
    TG_ASSIGN_OR_RETURN(storage.home_uses.write_back,
                        storer_.Start(WithBothCopiesOf(storage, std::move(after))));
    done = storage.home_uses.write_back->done;
  }
  storage.device.reads.Add(done);
  storage.home_uses.writes.Add(done);
  storage.state = StorageState::kClean;
  stats_.stored += storage.size;
  return absl::OkStatus();
}

void TransferEngine::Reap(StorageRecord& storage) {
  if (const auto& load = storage.device.load; load != nullptr && sync().IsComplete(load->done))
    SetState(storage, load->status.ok() ? StorageState::kClean : StorageState::kAtHome);
  const bool clean = storage.state == StorageState::kClean;
  std::shared_ptr<const Transfer>& write_back = storage.home_uses.write_back;
  if (write_back != nullptr && sync().IsComplete(write_back->done)) {
    if (!write_back->status.ok() && clean) storage.state = StorageState::kDirty;
    if (write_back->status.ok() || clean) write_back = nullptr;
  }
  if (clean && storage.device.written_by_graph) storage.state = StorageState::kDirty;
}

TransferEngine::Started TransferEngine::StartRead(StorageRecord& storage, std::span<std::byte> to) {
  Reap(storage);
  return storage.state == StorageState::kDirty ? ReadDeviceCopy(storage, {}, to)
                                               : ReadHome(storage, {}, to);
}

TransferEngine::Started TransferEngine::StartReadAt(StorageRecord& storage, Bytes offset,
                                                    std::span<std::byte> to) {
  Reap(storage);
  if (storage.state == StorageState::kDirty ||
      (storage.state == StorageState::kClean && setup_.host_accessible))
    return ReadDeviceCopy(storage, offset, to);
  stats_.loaded += Bytes(to.size());
  return ReadHome(storage, offset, to);
}

TransferEngine::Started TransferEngine::ReadDeviceCopy(StorageRecord& storage, Bytes offset,
                                                       std::span<std::byte> to) {
  TG_ASSIGN_OR_RETURN(auto read,
                      storer_.Start({{.memory = to.data()},
                                     storage.device_bytes().subspan(offset.count(), to.size()),
                                     setup_.host_accessible,
                                     storage.name,
                                     storage.device.last_write}));
  storage.device.reads.Add(read->done);
  return read;
}

TransferEngine::Started TransferEngine::ReadHome(StorageRecord& storage, Bytes offset,
                                                 std::span<std::byte> to) {
  Transfer transfer = WithHomeOf(storage, HomeWritesOf(storage));
  transfer.home = Slice(transfer.home, offset);
  transfer.memory = to;
  transfer.accessible = true;
  AddSources(storage, transfer);
  TG_ASSIGN_OR_RETURN(auto read, loader_.Start(std::move(transfer)));
  storage.home_uses.reads.Add(read->done);
  return read;
}

TransferEngine::Started TransferEngine::StartWrite(StorageRecord& storage,
                                                   std::span<const std::byte> from) {
  // A worker only reads it.
  const std::span<std::byte> source(const_cast<std::byte*>(from.data()), from.size());
  if (storage.device.exists()) {
    TG_ASSIGN_OR_RETURN(auto write, loader_.Start({{.memory = source.data()},
                                                   storage.device_bytes(),
                                                   setup_.host_accessible,
                                                   storage.name,
                                                   storage.device.uses()}));
    storage.device.last_write.Add(write->done);
    NoteWrite(storage);
    return write;
  }
  Transfer transfer = WithHomeOf(storage, HomeUsesOf(storage));
  transfer.memory = source;
  transfer.accessible = true;
  TG_ASSIGN_OR_RETURN(auto write, storer_.Start(std::move(transfer)));
  NoteHomeWritten(storage);
  storage.home_uses.writes.Add(write->done);
  storage.home_uses.write_back = write;
  return write;
}

TransferEngine::Started TransferEngine::StartCopy(IoWorker::Direction direction, const Home& home,
                                                  Bytes offset, std::span<std::byte> memory) {
  IoWorker& worker = direction == IoWorker::Direction::kToHome ? storer_ : loader_;
  return worker.Start({Slice(home, offset), memory, true, "contents for a new home"});
}

void TransferEngine::NoteWrite(StorageRecord& storage) {
  NoteHomeWritten(storage);
  storage.state = StorageState::kDirty;
}

void TransferEngine::NoteHomeWritten(StorageRecord& storage) {
  ForgetWriteBacks(storage);
  Invalidate(storage);
  for (StorageRecord* alias : storage.aliases) Invalidate(*alias);
}

void TransferEngine::Invalidate(StorageRecord& storage) {
  SetState(storage, StorageState::kAtHome);
}

void TransferEngine::NoteGraphsGone(StorageRecord& storage) {
  Reap(storage);
  storage.device.written_by_graph = false;
}

void TransferEngine::Discard(StorageRecord& storage) {
  ForgetWriteBacks(storage);
  SetState(storage, StorageState::kEmpty);
  if (storage.is_part()) return;
  for (StorageRecord* part : storage.aliases) SetState(*part, StorageState::kEmpty);
}

void TransferEngine::DiscardUnlessVisible(StorageRecord& storage) {
  if (!storage.is_part() && !(storage.home.callers && storage.home.writable)) Discard(storage);
}

void TransferEngine::AddTransfers(const StorageRecord& storage, bool to_write, Fence& fence) const {
  for (const Point point : storage.device.last_write) {
    if (point.stream() == load_stream().id() || sync().StateOf(point) == PointState::kOnHost)
      fence.Add(point);
  }
  if (to_write) fence.Add(storage.home_uses.writes);
}

void TransferEngine::Annotate(const StorageRecord& storage, bool written,
                              const std::optional<Stream>& stream,
                              std::source_location where) const {
  if (!annotating_ || !storage.device.exists() || (stream && !sync().Check(*stream).ok())) return;
  sync().backend().Annotate(
      {written ? Annotation::What::kWrite : Annotation::What::kRead, storage.device.data,
       storage.size, stream ? std::optional(stream->handle()) : std::nullopt, storage.name, where});
}

}  // namespace tidegate::internal
