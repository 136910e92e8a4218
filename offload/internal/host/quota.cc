#include "tidegate/offload/internal/host/quota.h"

#include <algorithm>

namespace tidegate::internal {

Quota::Charge::~Charge() {
  for (Quota* quota = quota_.get(); quota != nullptr; quota = quota->parent_.get())
    quota->used_ -= size_.count();
}

Bytes Quota::room() const {
  const Bytes own = Excess(limit_, used());
  return parent_ == nullptr ? own : std::min(own, parent_->room());
}

std::optional<Quota::Charge> Quota::TryCharge(Bytes size) {
  if (!TryAdd(size)) return std::nullopt;
  return Charge(shared_from_this(), size);
}

Quota::Charge Quota::ForceCharge(Bytes size) {
  for (Quota* quota = this; quota != nullptr; quota = quota->parent_.get())
    quota->used_ += size.count();
  return Charge(shared_from_this(), size);
}

bool Quota::TryAdd(Bytes size) {
  uint64_t before = used_;
  do {
    if (Bytes(before) + size > limit_) return false;
  } while (!used_.compare_exchange_weak(before, before + size.count()));
  if (parent_ == nullptr || parent_->TryAdd(size)) return true;
  used_ -= size.count();
  return false;
}

}  // namespace tidegate::internal
