#include "tidegate/torch/total/swapper.h"

#include <c10/core/Storage.h>

#include <algorithm>
#include <utility>

#include "tidegate/torch/errors.h"
#include "tidegate/torch/pager/storage_link.h"
#include "tidegate/torch/total/tripwire.h"

namespace tidegate::pytorch::total {
namespace {

using State = Buffer::State;

constexpr size_t kPageSize = 4096;
// The disk reads and writes whole pages in place. For less than this, staging is as good.
constexpr size_t kSmallestPadded = size_t{64} << 10;

// The context of the data pointer of a storage that is away.
struct Absence {
  const Swapper* owner;
  std::shared_ptr<Buffer> buffer;
};

c10::DataPtr& PointerOf(c10::StorageImpl& storage) { return storage._mutable_data_ptr_no_checks(); }

c10::Storage StorageOf(const Buffer& buffer) {
  return buffer.storage ? c10::Storage(buffer.storage->lock()) : c10::Storage();
}

}  // namespace

Swapper::Swapper(const Setup& setup, Lock& lock)
    : setup_(setup),
      allocators_deleter_(c10::GetAllocator(setup.device.type())->raw_deleter()),
      lock_(lock) {}

void Swapper::SetSpace(std::shared_ptr<tg_swap> space, size_t cache_limit) {
  space_ = std::move(space);
  cache_limit_ = cache_limit;
}

bool Swapper::IsPadded(size_t size) const { return device().is_cpu() && size >= kSmallestPadded; }

Block Swapper::TryAllocate(size_t size, tg_stream stream) const {
  const auto round_up = [](size_t n) { return (n + kPageSize - 1) / kPageSize * kPageSize; };
  const bool padded = IsPadded(size);
  void* const start = supply().TryAllocateBlock(padded ? round_up(size) + kPageSize : size, stream);
  const auto address = reinterpret_cast<uintptr_t>(start);
  return {start, static_cast<std::byte*>(start) + (padded ? round_up(address) - address : 0),
          stream};
}

std::shared_ptr<Buffer> Swapper::Add(const Block& block, size_t size, Kind kind) {
  auto buffer = std::make_shared<Buffer>();
  buffer->id = ++last_id_;
  buffer->size = size;
  buffer->kind = kind;
  buffer->block = block;
  buffer->streams = {block.stream};
  ledger_.Add(*buffer);
  Trace(*buffer);
  if (block) by_address_[block.data] = buffer;
  return buffer;
}

std::shared_ptr<Buffer> Swapper::AddInFile(c10::StorageImpl& storage, const std::string& name,
                                           size_t size, const char* path, uint64_t offset) {
  tg_slot* slot = nullptr;
  Check(tg_slot_open(space_.get(), name.c_str(), size, path, offset, &slot));
  std::shared_ptr<Buffer> buffer = Add({}, size, Kind::kWeights);
  buffer->space = space_;
  buffer->slot.reset(slot);
  buffer->in_checkpoint = true;
  storage.set_nbytes(size);
  PointAway(*buffer, storage);
  return Find(storage, /*attach=*/true);
}

std::shared_ptr<Buffer> Swapper::AddSmall(c10::StorageImpl& storage) {
  const c10::DataPtr& pointer = PointerOf(storage);
  tg_allocation_info info = {.struct_size = sizeof(info)};
  if (pointer.get_deleter() != allocators_deleter_ ||
      tg_pool_find(runtime(), pointer.get(), &info) != TG_OK)
    return nullptr;
  Add({pointer.get(), static_cast<std::byte*>(pointer.get()), supply().CurrentStream()},
      storage.nbytes(), Kind::kOther);
  return Find(storage, /*attach=*/true);
}

std::shared_ptr<Buffer> Swapper::Find(c10::StorageImpl& storage, bool attach) {
  const c10::DataPtr& pointer = PointerOf(storage);
  const bool away =
      pointer.get_deleter() == setup_.on_death_away && OwnsContext(pointer.get_context());
  const auto resident = away ? by_address_.end() : by_address_.find(pointer.get());
  if (!away && resident == by_address_.end()) return nullptr;
  const std::shared_ptr<Buffer>& buffer =
      away ? static_cast<Absence*>(pointer.get_context())->buffer : resident->second;
  if (buffer->storage && buffer->storage->_unsafe_get_target() == &storage) return buffer;
  // A storage over someone else's memory can have the same address.
  if (!away && (!attach || pointer.get_deleter() != allocators_deleter_)) return nullptr;
  buffer->storage = c10::weak_intrusive_ptr<c10::StorageImpl>(
      c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&storage));
  return buffer;
}

std::vector<std::shared_ptr<Buffer>> Swapper::Residents() const {
  std::vector<std::shared_ptr<Buffer>> buffers;
  buffers.reserve(by_address_.size());
  for (const auto& [address, buffer] : by_address_) buffers.push_back(buffer);
  return buffers;
}

std::vector<std::shared_ptr<Buffer>> Swapper::Absentees() const {
  std::vector<std::shared_ptr<Buffer>> buffers;
  buffers.reserve(away_.size());
  for (const auto& [key, buffer] : away_) buffers.push_back(buffer.lock());
  return buffers;
}

void Swapper::Classify(Buffer& buffer, Kind kind, std::shared_ptr<Model> model) {
  ledger_.Remove(buffer);
  // A gradient's store may begin before autograd has shown what it is.
  if (kind == Kind::kGradients && buffer.copies == 1 && !buffer.in_checkpoint) {
    uint64_t& stored = ledger_.of(buffer.kind).stored;
    const uint64_t moved = std::min<uint64_t>(stored, buffer.size);
    stored -= moved;
    ledger_.of(kind).stored += moved;
  }
  buffer.kind = kind;
  buffer.model = std::move(model);
  ledger_.Add(buffer);
  Trace(buffer);
}

void Swapper::Trace(const Buffer& buffer) const {
  if (buffer.block)
    tg_tracer_classify(runtime(), buffer.block.data, kKindNames[static_cast<size_t>(buffer.kind)]);
}

std::shared_ptr<Buffer> Swapper::TakeAddress(void* address) {
  const auto entry = by_address_.extract(address);
  return entry ? std::move(entry.mapped()) : nullptr;
}

std::shared_ptr<Buffer> Swapper::TakeContext(void* context) {
  const std::unique_ptr<Absence> absence(static_cast<Absence*>(context));
  away_.erase(absence->buffer.get());
  return absence->buffer;
}

c10::Device Swapper::DeviceOfContext(const void* context) {
  return static_cast<const Absence*>(context)->owner->device();
}

bool Swapper::OwnsContext(const void* context) const {
  return static_cast<const Absence*>(context)->owner == this;
}

void* Swapper::Retire(Buffer& buffer) {
  ledger_.Remove(buffer);
  buffer.state = State::kDead;
  const Block block = std::exchange(buffer.block, {});
  if (block && buffer.copies > 0)
    lock_.ReleasedFor([&] { return tg_slot_wait(buffer.slot.get(), OrHost(block.stream)); });
  return block.start;
}

tg_status Swapper::Copy(Buffer& buffer, bool to_home, tg_slot_copy copy) {
  copy.struct_size = sizeof(copy);
  if (device().is_cpu()) copy.after_count = 0;
  const tg_status status = (to_home ? tg_slot_store : tg_slot_load)(buffer.slot.get(), &copy);
  if (status != TG_OK) return status;
  ++buffer.copies;
  Ledger::Entry& entry = ledger_.of(buffer.kind);
  (to_home ? entry.stored : entry.loaded) += copy.size;
  return TG_OK;
}

bool Swapper::Store(Buffer& buffer) {
  tg_status status = TG_OK;
  if (buffer.slot == nullptr) {
    tg_slot* slot = nullptr;
    status = tg_slot_open(space_.get(), buffer.label(), buffer.size, nullptr, 0, &slot);
    buffer.space = space_;
    buffer.slot.reset(slot);
  }
  if (status == TG_OK) {
    status = Copy(buffer, /*to_home=*/true,
                  {.address = buffer.block.data,
                   .size = buffer.size,
                   .after = buffer.streams.data(),
                   .after_count = buffer.streams.size(),
                   .padded = IsPadded(buffer.size) ? 1 : 0});
  }
  if (status != TG_OK) {
    store_error_ = tg_last_error();
    return false;
  }
  buffer.state = State::kStoring;
  buffer.in_checkpoint = false;
  return true;
}

bool Swapper::IsIdle(const Buffer& buffer) {
  int32_t idle = 0;
  return buffer.state == State::kClean ||
         (buffer.state != State::kDirty && tg_slot_query(buffer.slot.get(), &idle) == TG_OK &&
          idle != 0);
}

bool Swapper::Await(Buffer& buffer, tg_stream stream) {
  const uint64_t copies = buffer.copies;
  if (copies == 0) return true;
  const tg_status status =
      lock_.ReleasedFor([&] { return tg_slot_wait(buffer.slot.get(), OrHost(stream)); });
  if (buffer.copies != copies) return false;
  if (buffer.state == State::kStoring) {
    buffer.state = status == TG_OK ? State::kClean : State::kDirty;
    if (status != TG_OK) store_error_ = tg_last_error();
  }
  return status == TG_OK;
}

bool Swapper::Drop(Buffer& buffer) {
  // It is released last, since that may end the buffer's life.
  c10::Storage storage;
  if (!buffer.is_away()) {
    storage = StorageOf(buffer);
    if (!storage || PointerOf(*storage.unsafeGetStorageImpl()).get() != buffer.block.data) {
      buffer.storage.reset();
      return false;
    }
    Wake(buffer, *storage.unsafeGetStorageImpl());
    PointerOf(*storage.unsafeGetStorageImpl()).release_context();
    PointAway(buffer, *storage.unsafeGetStorageImpl());
    by_address_.erase(buffer.block.data);
  }
  buffer.state = State::kAway;
  void* const start = buffer.block.start;
  // They may have read it after its store began.
  for (tg_stream stream : buffer.streams) {
    if (stream != buffer.block.stream) tg_pool_record_stream(runtime(), start, -1, stream);
  }
  SetBlock(buffer, {});
  supply().FreeBlock(start);
  return true;
}

void Swapper::LeaveHomeForGood(Buffer& buffer) const {
  if (buffer.slot == nullptr || buffer.pins > 0 || !buffer.block) return;
  // The lock is kept, so that nobody waits on the slot when it closes.
  for (tg_stream stream : buffer.streams) tg_slot_wait(buffer.slot.get(), OrHost(stream));
  buffer.slot.reset();
  buffer.space.reset();
  buffer.copies = 0;
  buffer.in_checkpoint = false;
  buffer.state = State::kDirty;
}

void Swapper::PointAway(Buffer& buffer, c10::StorageImpl& storage) {
  buffer.state = State::kAway;
  away_[&buffer] = buffer.weak_from_this();
  void* const address = device().is_cpu() ? HomeOf(buffer) : reinterpret_cast<void*>(kNowhere);
  storage.set_data_ptr_noswap(
      {address, new Absence{this, buffer.shared_from_this()}, setup_.on_death_away, device()});
  SetThrowsOnAccess(storage, !device().is_cpu() || buffer.deferred != nullptr);
}

void Swapper::SetBlock(Buffer& buffer, const Block& block) {
  ledger_.Remove(buffer);
  buffer.block = block;
  buffer.streams = {block.stream};
  ledger_.Add(buffer);
  Trace(buffer);
}

tg_status Swapper::TakeWrites(Buffer& buffer) {
  int32_t written = 0;
  const tg_status status = tg_slot_take_writes(buffer.slot.get(), &written);
  buffer.writes += written;
  return status;
}

void Swapper::Give(Buffer& buffer, const Block& block, bool load) {
  tg_status status = TakeWrites(buffer);
  if (load && status == TG_OK) {
    status = Copy(buffer, /*to_home=*/false,
                  {.address = block.data,
                   .size = buffer.size,
                   .after = &block.stream,
                   .after_count = 1,
                   .padded = IsPadded(buffer.size) ? 1 : 0});
  }
  if (status != TG_OK) supply().FreeBlock(block.start);
  Check(status);
  SetBlock(buffer, block);
  buffer.state = State::kLoading;
}

bool Swapper::ReloadIfWritten(Buffer& buffer) {
  const uint64_t writes = buffer.writes;
  Check(TakeWrites(buffer));
  if (buffer.writes == writes) return false;
  const Block block = buffer.block;
  SetBlock(buffer, {});
  buffer.state = State::kAway;
  Give(buffer, block, /*load=*/true);
  return true;
}

void Swapper::Install(Buffer& buffer, c10::StorageImpl& storage) {
  by_address_[buffer.block.data] = TakeContext(PointerOf(storage).release_context());
  storage.set_data_ptr_noswap(
      {buffer.block.data, buffer.block.data, allocators_deleter_, device()});
  buffer.state = State::kClean;
  // Storing it once spares every later load the disk.
  tg_swap_usage usage = {.struct_size = sizeof(usage)};
  if (buffer.in_checkpoint && cache_limit_ > 0 &&
      tg_swap_stats(buffer.space.get(), &usage) == TG_OK &&
      usage.in_memory + buffer.size < cache_limit_)
    buffer.state = State::kDirty;
}

void Swapper::NoteStream(Buffer& buffer, tg_stream stream) const {
  if (std::ranges::find(buffer.streams, stream) != buffer.streams.end()) return;
  // The program has ordered its streams for the block that it allocated, and knows of no other.
  if (buffer.copies > 0) Check(tg_pool_use(runtime(), buffer.block.start, stream));
  buffer.streams.push_back(stream);
}

void Swapper::CopyPart(Buffer& buffer, bool to_home, size_t offset, void* memory, size_t size) {
  tg_stream stream = supply().CurrentStream();
  if (offset == 0) Check(TakeWrites(buffer));
  Check(Copy(buffer, to_home,
             {.offset = offset,
              .address = memory,
              .size = size,
              .after = &stream,
              .after_count = 1,
              .padded = device().is_cpu() ? 1 : 0}));
}

void Swapper::LoadPiece(Buffer& buffer, size_t offset, void* memory, size_t size) {
  tg_stream stream = supply().CurrentStream();
  Check(Copy(
      buffer, /*to_home=*/false,
      {.offset = offset, .address = memory, .size = size, .after = &stream, .after_count = 1}));
}

void Swapper::Rest(Buffer& buffer) {
  const c10::Storage storage = StorageOf(buffer);
  if (!storage || buffer.state == State::kDead) return;
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  if (!buffer.is_away()) {
    if (PointerOf(impl).get() != buffer.block.data) return;
    if (!std::exchange(buffer.armed, true)) Arm(impl);
  }
  SetThrowsOnAccess(impl, buffer.deferred != nullptr || (buffer.is_away() && !device().is_cpu()));
}

bool Swapper::Wake(Buffer& buffer, c10::StorageImpl& storage) {
  SetThrowsOnAccess(storage, false);
  if (!std::exchange(buffer.armed, false)) return false;
  const bool tripped = !IsArmed(storage);
  if (!tripped) Disarm(storage);
  buffer.writes += tripped ? 1 : 0;
  return tripped;
}

bool Swapper::IsTripped(const Buffer& buffer) {
  return buffer.armed && buffer.storage && !IsArmed(*buffer.storage->_unsafe_get_target());
}

std::byte* Swapper::HomeOf(const Buffer& buffer) {
  void* address = nullptr;
  tg_slot_address(buffer.slot.get(), &address);
  return static_cast<std::byte*>(address);
}

}  // namespace tidegate::pytorch::total
