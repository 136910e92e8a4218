// The bytes that a buffer's handles share, and the record of the work on them. Thread-safe.

#ifndef TIDEGATE_MEMORY_INTERNAL_STORAGE_H_
#define TIDEGATE_MEMORY_INTERNAL_STORAGE_H_

#include <atomic>
#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/internal/process.h"
#include "tidegate/memory/allocation.h"
#include "tidegate/memory/buffer.h"
#include "tidegate/memory/view.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate::internal {

class Storage {
 public:
  // Someone else's memory.
  struct Foreign {
    std::byte* data = nullptr;
    // Unset for host memory.
    std::optional<int> device;
    bool host_accessible = true;
    Point ready;
    SyncManager::Release deleter;
  };

  // From `allocator`: on first use, and on `home` unless that use is on the same device.
  Storage(std::shared_ptr<Allocator> allocator, const Stream& home, Bytes size, std::string label);
  Storage(std::shared_ptr<SyncManager> sync, Foreign foreign, Bytes size, std::string label);
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  ~Storage();

  static absl::StatusOr<std::shared_ptr<Storage>> Wrap(std::shared_ptr<SyncManager> sync,
                                                       Foreign foreign, Bytes size,
                                                       std::string label);

  static const std::shared_ptr<Storage>& Of(const Buffer& buffer) { return buffer.storage_; }

  // An empty buffer gives an empty view.
  static absl::StatusOr<OpenUse> Open(const Buffer& buffer, const Use& use);
  // Ends a use whose work is covered by `done`.
  void End(const Use& use, const Fence& done);

  // Tells a checker of the use: when it opens, and again once its work has been submitted.
  void Annotate(const Use& use) const;
  void Annotate(const Use& use, Bytes offset, Bytes size) const;

  // For memory from an arena, which is allocated up front.
  absl::Status AllocateForHost(Bytes alignment);
  // Lets work other than copies on `stream` reach the memory.
  absl::Status EnableAccess(const Stream& stream) const;

  SyncManager& sync() const { return *sync_; }
  Bytes size() const { return size_; }
  const std::string& label() const { return label_; }
  std::byte* address() const { return address_.load(std::memory_order_acquire); }
  Fence ready() const;

 private:
  absl::Status AllocateOnce(const Use& use);
  void Keep(const Allocation& allocation);
  // Notes that the use is open, and returns what it must wait for.
  absl::StatusOr<Fence> Begin(const Use& use);
  // REQUIRES: mu_.
  void Forget(const Use& use);
  std::string Name() const;

  const ProcessStamp process_;
  const std::shared_ptr<SyncManager> sync_;
  const Bytes size_;
  const std::string label_;
  const std::optional<int> device_;
  const bool host_accessible_;
  const bool annotating_ = sync_->backend().wants_annotations();

  // Null for foreign memory.
  const std::shared_ptr<Allocator> allocator_;
  const Stream home_;
  SyncManager::Release deleter_;

  // Not a mutex, because allocating can wait and can run evictors, which may call back in.
  std::atomic_flag allocating_;
  Allocation allocation_;  // Written once, before address_.
  std::atomic<std::byte*> address_ = nullptr;

  mutable std::mutex mu_;
  // Starts as the birth. Guarded by mu_.
  Fence last_write_;
  Fence reads_;                       // Guarded by mu_.
  absl::InlinedVector<Use, 1> open_;  // Guarded by mu_.
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_STORAGE_H_
