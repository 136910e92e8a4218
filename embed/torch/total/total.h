// One limit on all of PyTorch's tensors on a device, in this process.
//
// It oversees the allocator, so each allocation is a buffer. Operators pin the buffers that they
// take, which brings those to the device, and all others may leave when room is needed. A tensor
// that is on the device is an ordinary one. Thread-safe, and never destroyed.

#ifndef TIDEGATE_EMBED_TORCH_TOTAL_TOTAL_H_
#define TIDEGATE_EMBED_TORCH_TOTAL_TOTAL_H_

#include <c10/core/Storage.h>
#include <c10/util/SmallVector.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "tidegate/torch/supply.h"
#include "tidegate/torch/total/buffer.h"
#include "tidegate/torch/total/forecast.h"
#include "tidegate/torch/total/holds.h"
#include "tidegate/torch/total/lock.h"
#include "tidegate/torch/total/room.h"
#include "tidegate/torch/total/swapper.h"

namespace tidegate::pytorch::total {

struct Operand {
  c10::StorageImpl* storage;
  Access access;
};

// Buffers that stay where they are for some work.
struct PinnedBuffer {
  std::shared_ptr<Buffer> buffer;
  Access access;
  // It has a block but not its contents, which the work is about to replace.
  bool unfilled = false;
  // The work uses its home, whose address has been lent.
  bool at_home = false;
};
using PinnedBuffers = c10::SmallVector<PinnedBuffer, 6>;

// An operator, as the forecast sees it.
struct Moment {
  // Tells operators apart. Zero leaves the forecast alone.
  uint64_t op = 0;
  // As for Forecast::Advance().
  bool counted = true;
};

class Total final : public Overseer {
 public:
  struct Figures {
    std::array<Ledger::Entry, kKindNames.size()> kinds;
    // What the pool has handed out that is no buffer.
    uint64_t untracked;
    // The least totals at which nothing would have moved, and at which each operator so far fits.
    uint64_t resident_total;
    uint64_t smallest_total;
    // The buffers that an operator needed before their load had begun.
    uint64_t misses;
    // Whether the backward pass has run parts of the forward pass again.
    uint64_t recomputes;
  };

  // Whether any device has ever had one in this process.
  static bool any() { return any_.load(std::memory_order_acquire); }
  // Whether this is a forked child of such a process, whose operators compute on the homes.
  static bool any_inherited();
  // Null unless it has had one. That goes on following tensors, for the sake of a later limit.
  static Total* Of(c10::Device device);
  // The device's own, which is made if need be.
  static Total& Open(c10::Device device, Supply& supply, tg_runtime* runtime);

  // Whether this is a forked child of the process that has it. Its lock may be held for good.
  bool is_inherited() const;

  void* Allocate(size_t size, tg_stream stream) override;
  void* Release(void* address) override;
  std::string Explain(size_t size) override;

  // --- Settings

  // Evicts down to the limit, and sets the pool's budget. If it throws, the old limit stays.
  // `outside` is the rest of the user's number, which memory outside the pool takes.
  void SetLimit(size_t limit, size_t plan_above, size_t outside);
  size_t outside() const { return outside_; }
  void SetSpace(std::shared_ptr<tg_swap> space, size_t cache_limit);
  // The limit lasts from the first Join() to the last Leave(). The pool then gets `budget_after`.
  void Join(size_t budget_after);
  void Leave();
  int members();
  // If no model is left, brings everything back.
  void Dissolve();
  Figures figures();

  // --- Work

  // Adds the operands' buffers to `pinned`, and brings those that need it to the device, for the
  // current stream. They stay pinned if it throws.
  void Pin(std::span<const Operand> operands, Moment moment, PinnedBuffers& pinned);
  // `results` are the storages that the work has made or changed the memory of.
  void Unpin(PinnedBuffers& pinned, std::span<c10::StorageImpl* const> results, Moment moment,
             bool succeeded);
  // Whether everything is on the device, with room for `more` bytes beside it.
  bool HasRoomFor(size_t more);
  // Whether operators matter to it that have no buffer. It needs no lock.
  bool is_counting() const { return room_.planning(); }
  // It needs no lock.
  size_t limit() const { return room_.limit(); }
  // These two enclose an operator, whose own tensors took `bytes`. They need no lock.
  void BeginOperator() { ++running_; }
  void EndOperator(size_t bytes);
  // Says that the optimizer has stepped, or that a pass with no optimizer is over.
  void EndStep();

  // --- For lending, weights, deferred work and collectives, which take the lock themselves

  // Null if its memory is no buffer.
  std::shared_ptr<Buffer> Find(c10::StorageImpl& storage);
  Lock& lock() { return lock_; }
  Swapper& swapper() { return swapper_; }
  Room& room() { return room_; }
  Holds& holds() { return holds_; }
  std::vector<std::shared_ptr<DeferredWork>>& deferred() { return deferred_; }

 private:
  Total(c10::Device device, Supply& supply, tg_runtime* runtime);

  static void OnDeathAway(void* context);
  void* Bury(Buffer& buffer);

  // Like Room::Claim(), but it also ends holds and waits for other threads.
  Block Claim(size_t size, tg_stream stream, Model* model);
  void Predict(std::span<PinnedBuffer> buffers, Moment moment);
  void Fetch(PinnedBuffer& pinned, tg_stream stream);
  void Arrive(const PinnedBuffer& pinned, c10::StorageImpl& storage, tg_stream stream);
  void OnTripped(Buffer& buffer);

  static inline std::atomic<bool> any_ = false;

  Lock lock_;
  Swapper swapper_;
  Forecast forecast_;
  Room room_;
  Holds holds_;
  std::vector<std::shared_ptr<DeferredWork>> deferred_;

  int members_ = 0;
  size_t budget_after_ = 0;
  std::atomic<size_t> outside_ = 0;
  // The operators that have begun and not ended, and how many of them are waiting for room.
  std::atomic<int> running_ = 0;
  int starved_ = 0;
  uint64_t misses_ = 0;
  std::atomic<size_t> largest_operator_ = 0;
  bool recomputes_ = false;
};

}  // namespace tidegate::pytorch::total

#endif  // TIDEGATE_EMBED_TORCH_TOTAL_TOTAL_H_
