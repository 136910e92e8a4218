#include "tidegate/offload/internal/scheduler/arbiter.h"

#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tidegate/offload/internal/scheduler/home_provision.h"

namespace tidegate::internal {

Arbiter::Arbiter(const Pool& pool, const DeviceInfo& device)
    : sharing(pool, device),
      warn_(pool.sync().options().warn),
      budget_(pool.budget()),
      evictor_(budget_.AddEvictor([this](Bytes wanted) { return EvictForRequest(wanted); })) {}

Arbiter::~Arbiter() { budget_.RemoveEvictor(evictor_); }

Bytes Arbiter::Evict(Bytes wanted, absl::Status& first_error) {
  Bytes freed;
  // Once a home could not be made, the storages without one are passed over.
  for (bool can_make_homes = true;;) {
    freed += residency.Evict({.wanted = wanted - freed,
                              .highest = EvictionQueue::Rank::kResident,
                              .skip_homeless = !can_make_homes},
                             first_error);
    if (freed >= wanted || residency.homeless.empty() || !can_make_homes) return freed;
    const absl::Status housed = HouseTheHomeless(mu, residency);
    first_error.Update(housed);
    can_make_homes = housed.ok();
  }
}

std::optional<Bytes> Arbiter::EvictForRequest(Bytes wanted) {
  MutexLock lock(mu);
  absl::Status error;
  const bool for_lease = queue.IsTrying(std::this_thread::get_id());
  if (!for_lease) sharing.NoteShortfall(wanted);
  const Bytes freed = Evict(wanted, error);
  if (IsHomeNotReady(error)) return freed > Bytes() ? std::optional(freed) : std::nullopt;
  if (for_lease) eviction_error.Update(error);
  // An evictor cannot return an error, and the allocation's own would not name the cause.
  if (!for_lease && freed == Bytes() && !error.ok() && !std::exchange(warned_, true)) {
    lock.Unlock();
    warn_(absl::StrCat("a storage could not make room for an allocation: ", error.message()));
  }
  return freed;
}

}  // namespace tidegate::internal
