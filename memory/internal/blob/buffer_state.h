// The state that all handles of one Blob or HostBuffer share: the memory, its open views, and the
// fences of its last write and of the reads since. Thread-safe.

#ifndef TIDEGATE_MEMORY_INTERNAL_BLOB_BUFFER_STATE_H_
#define TIDEGATE_MEMORY_INTERNAL_BLOB_BUFFER_STATE_H_

#include <atomic>
#include <cstddef>
#include <memory>
#include <optional>
#include <string>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/base/internal/process.h"
#include "tidegate/memory/allocation.h"
#include "tidegate/memory/buffer.h"
#include "tidegate/memory/view.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate::internal {

class BufferState {
 public:
  // Describes memory that the caller owns, for Blob::Wrap() and HostBuffer::Wrap().
  struct External {
    std::byte* data = nullptr;
    // Unset for host memory.
    std::optional<int> device;
    bool host_accessible = true;
    Point ready;
    SyncManager::Release deleter;
  };

  // The memory is taken from `allocator` on first use. It is allocated on the stream of that use if
  // that is on the same device, and otherwise on `default_stream`.
  BufferState(std::shared_ptr<Allocator> allocator, const Stream& default_stream, Bytes size,
              std::string label);
  BufferState(std::shared_ptr<SyncManager> sync, External external, Bytes size, std::string label);
  BufferState(const BufferState&) = delete;
  BufferState& operator=(const BufferState&) = delete;
  ~BufferState();

  static absl::StatusOr<std::shared_ptr<BufferState>> Wrap(std::shared_ptr<SyncManager> sync,
                                                           External external, Bytes size,
                                                           std::string label);

  static const std::shared_ptr<BufferState>& Of(const Buffer& buffer) { return buffer.state_; }

  // Begins a use, after making it wait for the earlier work that it conflicts with. An empty buffer
  // gives an empty view.
  static absl::StatusOr<OpenUse> Open(const Buffer& buffer, const Use& use);
  // Ends a use whose work is covered by `done`.
  void End(const Use& use, const Fence& done);

  // Tells a checker of the use: when it opens, and again once its work has been submitted.
  void Annotate(const Use& use) const;
  void Annotate(const Use& use, Bytes offset, Bytes size) const;

  // Allocates at once, as is done for memory from an arena.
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
  void SetAllocation(const Allocation& allocation);
  // Notes that the use is open, and returns what it must wait for.
  absl::StatusOr<Fence> Begin(const Use& use);
  void RemoveOpenUse(const Use& use) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Makes a pause of the pool wait for the work, unless it follows from the allocation's stream.
  void TellPool(const Use& use, const Fence& work) const;
  std::string Name() const;

  const ProcessStamp process_;
  const std::shared_ptr<SyncManager> sync_;
  const Bytes size_;
  const std::string label_;
  const std::optional<int> device_;
  const bool host_accessible_;
  const bool annotating_ = sync_->backend().wants_annotations();

  // Null for external memory.
  const std::shared_ptr<Allocator> allocator_;
  const Stream default_stream_;
  SyncManager::Release deleter_;

  // Set while one thread allocates. It is not a mutex, because allocating can wait and can run
  // evictors, which may call back in.
  std::atomic_flag allocating_;
  // These two are written once, before address_.
  Allocation allocation_;
  Stream allocated_on_;
  std::atomic<std::byte*> address_ = nullptr;

  mutable Mutex mu_;
  // Until the first write, this is the allocation's birth.
  Fence last_write_ ABSL_GUARDED_BY(mu_);
  Fence reads_ ABSL_GUARDED_BY(mu_);
  absl::InlinedVector<Use, 1> open_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_BLOB_BUFFER_STATE_H_
