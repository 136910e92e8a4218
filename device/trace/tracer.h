// Records when work ran on each stream and what became of each block of memory, and writes that as
// a timeline for Perfetto or as a snapshot for PyTorch's memory viewer.
//
// A tracer wraps any backend, and may outlive it or watch several. It reads the clock from host
// functions that it puts on the stream before and after each piece of work, so tracing slows short
// work down. Each call that it watches takes one lock. Copies of a tracer share their records.
// Thread-safe.

#ifndef TIDEGATE_DEVICE_TRACE_TRACER_H_
#define TIDEGATE_DEVICE_TRACE_TRACER_H_

#include <memory>
#include <string>

#include "absl/status/status.h"
#include "tidegate/base/bytes.h"
#include "tidegate/base/warning.h"
#include "tidegate/device/backend.h"

namespace tidegate {
namespace internal::trace {
class Recording;
}  // namespace internal::trace

struct TraceOptions {
  // Recording stops when the records take this much host memory.
  Bytes limit = 256_MiB;
  // Receives a warning when a file is written after the limit was reached. It may be null.
  WarningSink warn = WarnOnStandardError;
};

class Tracer {
 public:
  explicit Tracer(TraceOptions options = {});

  // Returns a backend that records each call and passes it to `inner`. REQUIRES: `inner` is not
  // null.
  std::shared_ptr<Backend> Wrap(std::shared_ptr<Backend> inner) const;

  // Each writes all that has happened so far, without waiting for any stream. An existing file is
  // replaced atomically. Both fail in the child of a fork.
  absl::Status WriteTrace(const std::string& path) const;
  absl::Status WriteSnapshot(const std::string& path) const;

 private:
  std::shared_ptr<internal::trace::Recording> recording_;
  TraceOptions options_;
};

}  // namespace tidegate

#endif  // TIDEGATE_DEVICE_TRACE_TRACER_H_
