// How the stand-in reports ordering and memory accesses, so that a race checker can follow them.
//
// Work is reported when it is submitted, not when it runs. Every call holds the driver's mutex.

#ifndef TIDEGATE_TESTS_FAKE_CUDA_OBSERVER_H_
#define TIDEGATE_TESTS_FAKE_CUDA_OBSERVER_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace tidegate::fake_cuda {

struct Access {
  uintptr_t address = 0;
  size_t size = 0;
  bool writes = false;
};

// The device memory and pinned memory that one operation reads and writes.
struct Footprint {
  std::string label;
  std::vector<Access> accesses;
};

// A sequence of work that runs in order: a stream, or a branch of a graph. Never reused.
using Lane = uint64_t;

// The observer's own record of all that some point of a lane follows. Null follows nothing.
using Mark = std::shared_ptr<const void>;

// The base class ignores everything.
class Observer {
 public:
  virtual ~Observer() = default;

  virtual void Begin(Lane /*lane*/, std::string_view /*name*/) {}
  // The lane takes no more work.
  virtual void End(Lane /*lane*/) {}

  virtual void Submit(Lane /*lane*/, const Footprint& /*footprint*/) {}
  virtual Mark MarkEnd(Lane /*lane*/) { return nullptr; }
  // The lane's later work waits for the mark.
  virtual void Follow(Lane /*lane*/, const Mark& /*mark*/) {}
  // The host has learnt, by a query or a wait, that the mark is complete.
  virtual void Complete(const Mark& /*mark*/) {}

  // `call` frees, unmaps or unregisters the range.
  virtual void Release(std::string_view /*call*/, uintptr_t /*address*/, size_t /*size*/) {}
};

}  // namespace tidegate::fake_cuda

#endif  // TIDEGATE_TESTS_FAKE_CUDA_OBSERVER_H_
