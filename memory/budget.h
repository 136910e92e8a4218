// A hard limit on the bytes that one or more pools hold from the system.
//
// It counts what is mapped, not what is in use, so freed memory that work still holds counts too.
// A request that does not fit waits its turn while pending frees complete, then asks the evictors,
// and fails at once when neither can help. Thread-safe.

#ifndef TIDEGATE_MEMORY_BUDGET_H_
#define TIDEGATE_MEMORY_BUDGET_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "tidegate/base/bytes.h"
#include "tidegate/base/clock.h"

namespace tidegate {

namespace internal {
class Allocator;
class BudgetState;
}  // namespace internal

// How long a request waits for pending frees unless it says otherwise.
inline constexpr absl::Duration kDefaultMemoryTimeout = absl::Minutes(10);

class Budget {
 public:
  // An evictor frees about `wanted` bytes that its owner can do without, and returns how many it
  // freed. It is called again until that is enough or it returns zero. It runs on the thread that
  // is short of memory, outside every lock; a call that would block it returns kFailedPrecondition.
  // If it can free something only after work that is under way, it returns nullopt. The request
  // then waits, up to its timeout, and asks again.
  using Evictor = std::function<std::optional<Bytes>(Bytes wanted)>;
  enum class EvictorId : uint64_t {};

  // A budget is a handle: its copies share one limit. `clock` must outlive them.
  explicit Budget(Bytes limit = Bytes::Unlimited(), Clock& clock = Clock::Monotonic());

  Bytes limit() const;
  Bytes used() const;
  Bytes peak() const;
  // The part of used() that its pools and arenas could give back once all pending work is complete.
  // It visits all their free blocks.
  Bytes releasable() const;

  // Lowering the limit gives memory back until the usage is within it, waiting and evicting as an
  // allocation would. If that fails, the old limit stays.
  absl::Status SetLimit(Bytes limit, absl::Duration timeout = kDefaultMemoryTimeout);

  // Evictors are asked in the order in which they were added.
  EvictorId AddEvictor(Evictor evictor);
  // On return the evictor is not running on any other thread, and never will.
  void RemoveEvictor(EvictorId id);

 private:
  friend class internal::Allocator;

  std::shared_ptr<internal::BudgetState> state_;
};

}  // namespace tidegate

#endif  // TIDEGATE_MEMORY_BUDGET_H_
