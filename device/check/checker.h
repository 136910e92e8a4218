// A race checker that wraps any backend.
//
// The checker builds a happens-before relation from the records, waits and successful queries that
// pass through it, so it finds a missing wait whether or not the timing exposed it. It shares no
// code with SyncManager, and so checks that too. It cannot see calls that go straight to the
// driver.
//
// Each call that it watches takes one lock. It forgets work that it has seen complete. Thread-safe.

#ifndef TIDEGATE_DEVICE_CHECK_CHECKER_H_
#define TIDEGATE_DEVICE_CHECK_CHECKER_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <source_location>
#include <string_view>

#include "tidegate/base/bytes.h"
#include "tidegate/device/check/race.h"
#include "tidegate/device/forwarding_backend.h"

namespace tidegate {

void PrintRace(const Race& race);

struct CheckOptions {
  // Called on the thread that made the later access, so possibly on several threads at once. It
  // must not call back into the library. The default prints to standard error; with null, races are
  // only counted.
  std::function<void(const Race&)> on_race = PrintRace;
};

class Checker : public ForwardingBackend {
 public:
  // REQUIRES: `inner` is not null.
  static std::shared_ptr<Checker> Create(std::shared_ptr<Backend> inner, CheckOptions options = {});

  // How many races have been reported.
  virtual uint64_t races() const = 0;
  // How many streams, events and byte ranges the checker remembers. Its memory use is proportional
  // to this.
  virtual uint64_t tracked() const = 0;

 protected:
  using ForwardingBackend::ForwardingBackend;
};

// These declare that the work just submitted to `stream` reads or writes the bytes; with no stream,
// that the calling thread does. Views, copies and fills need no declaration. With no checker they
// do nothing. The label defaults to the allocation's.
void DeclareRead(Backend& backend, std::optional<StreamHandle> stream, const void* address,
                 Bytes size, std::string_view label = {},
                 std::source_location where = std::source_location::current());
void DeclareWrite(Backend& backend, std::optional<StreamHandle> stream, const void* address,
                  Bytes size, std::string_view label = {},
                  std::source_location where = std::source_location::current());

}  // namespace tidegate

#endif  // TIDEGATE_DEVICE_CHECK_CHECKER_H_
