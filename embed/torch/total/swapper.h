// Moves buffers between the device and their homes, and keeps their storages pointing at them.
//
// It decides nothing. Every call needs the total's lock, and those that wait release it meanwhile.

#ifndef TIDEGATE_EMBED_TORCH_TOTAL_SWAPPER_H_
#define TIDEGATE_EMBED_TORCH_TOTAL_SWAPPER_H_

#include <c10/core/StorageImpl.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "tidegate/torch/supply.h"
#include "tidegate/torch/total/buffer.h"
#include "tidegate/torch/total/lock.h"

namespace tidegate::pytorch::total {

class Swapper {
 public:
  struct Setup {
    c10::Device device;
    Supply* supply;
    tg_runtime* runtime;
    // The deleter of a storage that is away. Its context is for TakeContext().
    c10::DeleterFnPtr on_death_away;
  };

  Swapper(const Setup& setup, Lock& lock);

  c10::Device device() const { return setup_.device; }
  Supply& supply() const { return *setup_.supply; }
  tg_runtime* runtime() const { return setup_.runtime; }
  Ledger& ledger() { return ledger_; }
  const std::shared_ptr<tg_swap>& space() const { return space_; }
  // New homes come from this space, in whose memory up to `cache_limit` checkpoints are cached.
  void SetSpace(std::shared_ptr<tg_swap> space, size_t cache_limit);
  // What the C interface takes for the stream: on the CPU, the calling thread.
  const tg_stream* OrHost(const tg_stream& stream) const {
    return device().is_cpu() ? nullptr : &stream;
  }

  // --- Buffers

  // Empty if the pool has no room.
  Block TryAllocate(size_t size, tg_stream stream) const;
  std::shared_ptr<Buffer> Add(const Block& block, size_t size, Kind kind);
  // Gives an empty storage a part of a checkpoint for its contents.
  std::shared_ptr<Buffer> AddInFile(c10::StorageImpl& storage, const std::string& name, size_t size,
                                    const char* path, uint64_t offset);
  // Makes a buffer of a storage that is too small to move, so that it is counted. Null if its
  // memory is not from the pool.
  std::shared_ptr<Buffer> AddSmall(c10::StorageImpl& storage);
  // Null if the storage's memory is no buffer, or if it is not yet known as this storage's and
  // `attach` is false.
  std::shared_ptr<Buffer> Find(c10::StorageImpl& storage, bool attach);
  // Those that are not away.
  std::vector<std::shared_ptr<Buffer>> Residents() const;
  std::vector<std::shared_ptr<Buffer>> Absentees() const;
  void Classify(Buffer& buffer, Kind kind, std::shared_ptr<Model> model);

  // These give the buffer of a storage that has died. The first returns null if there is none.
  std::shared_ptr<Buffer> TakeAddress(void* address);
  std::shared_ptr<Buffer> TakeContext(void* context);
  static c10::Device DeviceOfContext(const void* context);
  // It needs no lock.
  bool OwnsContext(const void* context) const;
  // Waits for its copies, and returns its block for the caller to free.
  void* Retire(Buffer& buffer);

  // --- Leaving the device

  // Begins to store a dirty buffer. If that fails it stays dirty, and store_error() says why.
  bool Store(Buffer& buffer);
  const std::string& store_error() const { return store_error_; }
  // Whether Await() would return without blocking the host.
  static bool IsIdle(const Buffer& buffer);
  // Makes the stream follow the buffer's copy, and takes in the result. Returns false if the copy
  // failed, or if another began meanwhile.
  bool Await(Buffer& buffer, tg_stream stream);
  // Frees the block of a clean or loaded buffer, which its streams have awaited. Returns false if
  // its storage is gone or has other memory.
  bool Drop(Buffer& buffer);

  // Frees the home of a buffer that is on the device.
  void LeaveHomeForGood(Buffer& buffer) const;

  // --- Coming back

  // With `load`, begins to fill the block. If that fails, the block is freed.
  void Give(Buffer& buffer, const Block& block, bool load);
  // Makes what has been written at its home the contents. Returns the C interface's status.
  static tg_status TakeWrites(Buffer& buffer);
  // Loads it again if its home has been written meanwhile, and returns whether it had.
  bool ReloadIfWritten(Buffer& buffer);
  // Points the storage at the block, whose load has been awaited.
  void Install(Buffer& buffer, c10::StorageImpl& storage);
  void NoteStream(Buffer& buffer, tg_stream stream) const;
  // Copies between a part of its home and other memory of the device, which is padded to a page.
  void CopyPart(Buffer& buffer, bool to_home, size_t offset, void* memory, size_t size);
  // Begins to copy some of its home's bytes to memory of the device, for the current stream.
  void LoadPiece(Buffer& buffer, size_t offset, void* memory, size_t size);

  // --- The storage between operators

  // Sets the tripwire if the buffer is on the device, and decides whether its address throws.
  void Rest(Buffer& buffer);
  // Undoes that. Returns whether the wire was tripped.
  static bool Wake(Buffer& buffer, c10::StorageImpl& storage);
  static bool IsTripped(const Buffer& buffer);
  // Null on a GPU.
  static std::byte* HomeOf(const Buffer& buffer);

 private:
  tg_status Copy(Buffer& buffer, bool to_home, tg_slot_copy copy);
  void PointAway(Buffer& buffer, c10::StorageImpl& storage);
  void SetBlock(Buffer& buffer, const Block& block);
  void Trace(const Buffer& buffer) const;
  bool IsPadded(size_t size) const;

  const Setup setup_;
  const c10::DeleterFnPtr allocators_deleter_;
  Lock& lock_;
  std::shared_ptr<tg_swap> space_;
  size_t cache_limit_ = 0;
  Ledger ledger_;
  uint64_t last_id_ = 0;
  std::string store_error_;
  // The buffers whose storages point at their blocks, by that address.
  std::unordered_map<const void*, std::shared_ptr<Buffer>> by_address_;
  // The others, which their storages own.
  std::unordered_map<const Buffer*, std::weak_ptr<Buffer>> away_;
};

}  // namespace tidegate::pytorch::total

#endif  // TIDEGATE_EMBED_TORCH_TOTAL_SWAPPER_H_
