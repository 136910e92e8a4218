// The permission to submit work on a unit's storages, and the only way to their device addresses.
//
// Like a view, it is closed once the work is submitted, not once it has run. Leases count, so they
// may nest and repeat. One thread at a time may use a lease. Work that runs on a stream must be
// given addresses, and must not close the lease.

#ifndef TIDEGATE_OFFLOAD_LEASE_H_
#define TIDEGATE_OFFLOAD_LEASE_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <source_location>
#include <span>
#include <thread>
#include <utility>

#include "tidegate/offload/plan.h"
#include "tidegate/sync/stream.h"

namespace tidegate {

// kWrite lets the work change all of the unit's storages, not only its `writes`.
enum class LeaseAccess : uint8_t { kRead, kWrite };

namespace internal {

class Scheduler;
struct UnitRecord;

struct LeaseTerms {
  // Unset for the host.
  std::optional<Stream> stream;
  LeaseAccess access = LeaseAccess::kRead;
  std::source_location where;
  UnitRecord* unit = nullptr;
  std::thread::id opener;
  // The order learner's number for it, unless the order is declared.
  std::optional<uint64_t> serial;
};

}  // namespace internal

class Lease {
 public:
  Lease() = default;
  Lease(Lease&&) noexcept = default;
  Lease& operator=(Lease other) noexcept {
    std::swap(scheduler_, other.scheduler_);
    std::swap(terms_, other.terms_);
    return *this;
  }
  ~Lease() { Close(); }

  // Empty if the lease is closed or does not cover the storage in that way. They are valid until
  // the lease closes, and aligned to 256 bytes unless they were adopted or are read in place.
  std::span<const std::byte> bytes(StorageId storage) const;
  std::span<std::byte> mutable_bytes(StorageId storage) const;

  // Closing again does nothing.
  void Close();

 private:
  friend class Offloader;

  std::shared_ptr<internal::Scheduler> scheduler_;
  internal::LeaseTerms terms_;
};

}  // namespace tidegate

#endif  // TIDEGATE_OFFLOAD_LEASE_H_
