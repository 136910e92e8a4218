// Counts bytes against a limit. Unlike a Budget it never waits and never evicts.
//
// Quotas nest: a charge counts against the parent too. So each client of a HostStore has figures
// and a limit of its own, within the store's one limit. Thread-safe, and it takes no lock.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_HOST_QUOTA_H_
#define TIDEGATE_OFFLOAD_INTERNAL_HOST_QUOTA_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "tidegate/base/bytes.h"

namespace tidegate::internal {

class Quota : public std::enable_shared_from_this<Quota> {
 public:
  // Bytes that stay counted until this is destroyed.
  class Charge {
   public:
    Charge(Charge&&) noexcept = default;
    Charge& operator=(Charge&&) = delete;
    ~Charge();

   private:
    friend class Quota;

    Charge(std::shared_ptr<Quota> quota, Bytes size) : quota_(std::move(quota)), size_(size) {}

    std::shared_ptr<Quota> quota_;
    Bytes size_;
  };

  // REQUIRES: a shared_ptr owns it.
  explicit Quota(Bytes limit, std::shared_ptr<Quota> parent = nullptr)
      : limit_(limit), parent_(std::move(parent)) {}

  Bytes limit() const { return limit_; }
  Bytes used() const { return Bytes(used_); }
  // The most that TryCharge() would grant now.
  Bytes room() const;

  std::optional<Charge> TryCharge(Bytes size);
  // Succeeds even if that exceeds a limit.
  Charge ForceCharge(Bytes size);

 private:
  bool TryAdd(Bytes size);

  const Bytes limit_;
  const std::shared_ptr<Quota> parent_;
  std::atomic<uint64_t> used_ = 0;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_HOST_QUOTA_H_
